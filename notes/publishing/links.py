"""Pointing a page's links, which were written for files, at pages."""

import posixpath
import re
from collections.abc import Callable, Sequence

from publishing.pages import CODE, Page
from publishing.sources import Course

# Code, mathematics and headings are matched only so that they are passed over.
PARTS = re.compile(
    rf"{CODE}|\$\$.*?\$\$|\$[^$]+\$|^#[^\n]*"
    r"|(?P<image>!?)\[(?P<words>[^\[\]]*)\]\((?P<target>[^()\s]+)\)"
    r"|\b(?P<word>Sections?)\s+(?P<section>\d+\.\d+)",
    re.MULTILINE | re.DOTALL,
)
Address = Callable[[Page, str], str | None]  # of a page and an anchor in it; None for no link
Picture = Callable[[str, str], str]  # Markdown for the picture at a path, given its description


class Links:
    def __init__(self, course: Course, pages: Sequence[Page]) -> None:
        self.course = course
        self.sections = {page.section: page for page in pages if page.section}
        self.places: dict[tuple[str, str], Page] = {}  # by the course's file, and an anchor
        for page in pages:
            for anchor in ("", *page.anchors()):
                self.places.setdefault((page.source, anchor), page)

    def rewritten(self, page: Page, address: Address, picture: Picture) -> str:
        """The page's body. Each mention of a section becomes a link too."""

        def link(words: str, to: Page | None, anchor: str = "") -> str:
            where = to and address(to, "" if anchor == to.anchors()[0] else anchor)
            return f"[{words}]({where})" if where else words

        def rewrite(found: re.Match) -> str:
            if found["section"]:
                to = self.sections.get(found["section"])
                return link(f"{found['word']} {found['section']}", None if to is page else to)
            if not found["target"] or re.match(r"\w+:", found["target"]):
                return found[0]
            file, _, anchor = found["target"].partition("#")
            path = posixpath.join(posixpath.dirname(page.source), file) if file else page.source
            path = posixpath.normpath(path)
            if found["image"] and path in self.course.files:
                return picture(path, found["words"])
            if (path, anchor) in self.places:
                return link(found["words"], self.places[path, anchor], anchor)
            if path not in self.course.files and self.course.withholds(path):
                return found["words"]
            return found[0]  # a plain file; or broken, which the check of the site will say

        return PARTS.sub(rewrite, page.body)


def relative(path: str, page: Page) -> str:
    return posixpath.relpath(f"/{path}", f"/{posixpath.dirname(page.name)}")
