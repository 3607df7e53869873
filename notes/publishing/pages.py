"""The course's Markdown files as pages: one for each file, or for each section of a chapter."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from publishing.sources import Course

CHAPTER = re.compile(r"notes/chapter_\d+\.md")
CODE = r"^ *(?P<fence>`{3,})[^`\n]*\n.*?^ *(?P=fence)$|`[^`]+`"
HEADING = re.compile(rf"{CODE}|^(?P<level>#+) (?P<words>[^\n]*)", re.MULTILINE | re.DOTALL)


@dataclass
class Page:
    name: str  # its path in the site, without a suffix
    source: str  # the course's file that it comes from, and from which its links start
    title: str
    body: str  # Markdown, whose top headings are ##
    subtitle: str = ""

    @property
    def section(self) -> str:
        """Its number in the notes, such as "3.4", if it has one."""
        number = re.match(r"\d+\.\d+", self.title)
        return number[0] if number and CHAPTER.fullmatch(self.source) else ""

    @property
    def is_part(self) -> bool:
        """Whether it was cut out of a chapter."""
        return bool(CHAPTER.fullmatch(self.source)) and f"{self.name}.md" != self.source

    def anchors(self) -> list[str]:
        headings = [found["words"] for found in HEADING.finditer(self.body) if found["level"]]
        return [anchor(words) for words in (self.title, *headings)]


def anchor(heading: str) -> str:
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def shift_headings(text: str, by: int) -> str:
    def shifted(found: re.Match) -> str:
        level = found["level"]
        return f"{'#' * (len(level) + by)} {found['words']}" if level else found[0]

    return HEADING.sub(shifted, text)


def titled(text: str) -> tuple[str, str]:
    """The words of a text's first line, which is a heading, and the rest."""
    first, _, rest = text.strip().partition("\n")
    return first.lstrip("# "), rest.strip()


def without_comments(text: str) -> str:
    """The notes' tags are for the tests. In code, a comment is an example and stays."""
    comment = re.compile(rf"{CODE}|(?P<comment><!--.*?-->)", re.MULTILINE | re.DOTALL)
    return comment.sub(lambda found: "" if found["comment"] else found[0], text)


def _of_chapter(source: str, text: str) -> Iterator[Page]:
    opening, *sections = re.split(r"^(?=## )", text, flags=re.MULTILINE)
    name = source.removesuffix(".md")
    yield Page(name, source, *titled(opening))
    for title, body in map(titled, sections):
        number = re.match(r"(\d+)\.(\d+)", title)
        part = f"notes/section_{number[1]}_{number[2]}" if number else f"{name}_{anchor(title)}"
        yield Page(part, source, title, shift_headings(body, -1))


def of_documents(course: Course) -> Iterator[Page]:
    for source in course.files:
        if not source.endswith(".md"):
            continue
        text = without_comments(course.text(source))
        if CHAPTER.fullmatch(source):
            yield from _of_chapter(source, text)
        else:
            folder, file = posixpath.split(source)
            name = "index" if file == "README.md" else file.removesuffix(".md").lower()
            yield Page(posixpath.join(folder, name), source, *titled(text))


def core_path(course: Course) -> list[str]:
    """The numbers of its sections, from the table that opens the notes."""
    rows = re.findall(r"^\| (\d+\.[\d., ]+) \|", course.text("notes/README.md"), re.MULTILINE)
    return [number for row in rows for number in row.split(", ")]
