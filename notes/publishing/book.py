"""The notes and the problem sets as one PDF, set by the Typst that comes with Quarto."""

from collections.abc import Sequence
from pathlib import Path

from publishing import films, quarto
from publishing.links import Links
from publishing.pages import CHAPTER, Page, shift_headings
from publishing.sources import Course


def _label(page: Page) -> str:
    return page.name.replace("/", "-")


def in_order(pages: Sequence[Page]) -> list[Page]:
    """The opening, the chapters, the notation, the problems."""

    def place(page: Page) -> tuple[bool, bool, bool]:
        later = page.name != "notes/index"
        return later, not CHAPTER.fullmatch(page.source), "/problems/" in page.source

    return sorted((page for page in pages if page.source.startswith("notes/")), key=place)


def render(course: Course, pages: Sequence[Page], folder: Path) -> bytes:
    links, chosen = Links(course, pages), in_order(pages)
    files: dict[str, bytes] = {}

    def address(to: Page, _anchor: str) -> str | None:
        return f"#{_label(to)}" if to in chosen else None

    def picture(path: str, description: str) -> str:
        name = f"{path}.png" if path.endswith(".gif") else path
        files[name] = films.still(course.files[path]) if name != path else course.files[path]
        return f"![{description}]({name})"

    parts = []
    for page in chosen:
        title = "Before you start" if page is chosen[0] else page.title
        parts.append(f"#{'#' * page.is_part} {title} {{#{_label(page)}}}")
        parts.append(shift_headings(links.rewritten(page, address, picture), page.is_part))
    heading = {"title": chosen[0].title, "subtitle": "The notes and problem sets of CIS6270"}
    files["notes.qmd"] = quarto.document(heading, "\n\n".join(parts))
    typst = {"template": "assets/book.typ", "filters": ["assets/common.lua", "assets/book.lua"]}
    quarto.render(folder, files, {"project": {"type": "default"}, "format": {"typst": typst}})
    return (folder / "notes.pdf").read_bytes()
