"""The pages as a Quarto web site, with its side bar and its search."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from publishing import films, quarto
from publishing.links import Links, relative
from publishing.pages import CHAPTER, Page, core_path
from publishing.sources import SCRIPT, Course

PDF = "notes.pdf"


def _address(here: Page, to: Page, anchor: str) -> str:
    return relative(f"{to.name}.qmd", here) + f"#{anchor}" * bool(anchor)


def _picture(course: Course, here: Page, path: str, description: str) -> str:
    if path.endswith(".gif"):
        return films.player(relative(path, here), course.files[path], description)
    return f"![{description}]({relative(path, here)})"


def _signposts(course: Course, pages: Sequence[Page], links: Links) -> dict[str, str]:
    """What some pages gain at their end: a chapter its sections, the core path its next step."""
    ends = {}
    path = [links.sections[number] for number in core_path(course) if number in links.sections]
    for page, then in pairwise(path):
        step = f"Next on the core path: [{then.title}]({_address(page, then, '')})"
        ends[page.name] = f"::: signpost\n{step}\n:::"
    for page in pages:
        if CHAPTER.fullmatch(page.source) and not page.is_part:
            ends[page.name] = "## Sections\n\nThose in bold are on the core path.\n"
            for part in (p for p in pages if p.source == page.source and p.is_part):
                bold = "**" * (part in path)
                ends[page.name] += f"\n- {bold}[{part.title}]({_address(page, part, '')}){bold}"
    return ends


def _sidebar(course: Course, pages: Sequence[Page]) -> list[Any]:
    left = {page.name: page for page in pages}

    def take(pattern: str) -> list[dict[str, str]]:
        """The entries of the pages that come from these files, and that are not yet listed."""
        chosen = [left.pop(p.name) for p in list(left.values()) if re.fullmatch(pattern, p.source)]
        return [{"href": f"{page.name}.qmd", "text": label(page)} for page in chosen]

    def label(page: Page) -> str:
        if SCRIPT.fullmatch(page.source):
            return Path(page.source).stem
        return {"index": "Home", "notes/index": "Before you start"}.get(page.name, page.title)

    def group(title: str, entries: list[Any]) -> list[Any]:
        return [{"section": title, "contents": entries}] if entries else []

    bar: list[Any] = take("README.md") + take("notes/README.md")
    for chapter in filter(CHAPTER.fullmatch, course.files):
        opening, *parts = take(chapter)
        bar.append({"section": opening["text"], "href": opening["href"], "contents": parts})
    bar += take(r"notes/\w+\.md")
    for folder in dict.fromkeys(script.split("/")[0] for script in course.scripts):
        title = f"Scripts of {folder.replace('_', ' ').title()}"
        bar += group(title, take(rf"{folder}/\w+\.\w+"))
    bar += group("Problem sets", take("notes/problems/.*") + take(".*/project/.*"))
    bar += group("Manual", take("docs/.*") + take(".*"))
    return [*bar, {"href": PDF, "text": "The notes as a PDF"}]


def render(course: Course, pages: Sequence[Page], folder: Path, repository: str | None) -> Path:
    """Return the folder of the finished site. It lacks only the PDF."""
    links = Links(course, pages)
    ends = _signposts(course, pages, links)
    files = {PDF: b""}
    for path, data in course.files.items():
        if path.endswith(".gif"):
            files |= films.frame_files(path, data)
        elif path.endswith((".png", ".ipynb")) or SCRIPT.fullmatch(path):
            files[path] = data
    resources = [*files, "assets/latinmodern-math.*"]
    for page in pages:
        body = links.rewritten(page, partial(_address, page), partial(_picture, course, page))
        heading = {"title": page.title} | ({"subtitle": page.subtitle} if page.subtitle else {})
        files[f"{page.name}.qmd"] = quarto.document(heading, f"{body}\n\n{ends.get(page.name, '')}")

    bar = _sidebar(course, pages)
    if repository:
        bar.append({"href": repository, "text": "Get the code"})
    site = {
        "title": "CIS6270",
        "favicon": "assets/icon.svg",
        "page-navigation": True,
        "search": {"location": "sidebar", "type": "textbox"},
        "sidebar": {"style": "docked", "collapse-level": 1, "contents": bar},
    }
    html = {
        "theme": ["default", "assets/theme.scss"],  # Quarto's other themes fetch their fonts
        "css": "assets/site.css",
        "grid": {"body-width": "900px", "sidebar-width": "270px", "margin-width": "190px"},
        "toc": True,
        "toc-depth": 2,
        "html-math-method": "mathml",  # which a browser sets by itself
        "highlight-style": "github",
        "include-after-body": "assets/films.html",
        "filters": ["assets/common.lua", "assets/site.lua"],
    }
    project = {"type": "website", "render": ["**/*.qmd"], "resources": resources}
    quarto.render(folder, files, {"project": project, "website": site, "format": {"html": html}})
    return folder / "_site"
