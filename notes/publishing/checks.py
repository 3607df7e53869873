"""The faults of a finished site: broken links, raw TeX, untitled pages, and other hosts."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

LITERAL = ("code", "pre", "script", "style")
RAW_TEX = re.compile(r"\$|\\[A-Za-z(\[]")
IN_STYLES = re.compile(r"""(?:url\(|@import\s+(?=["']))\s*["']?([^"')]+)""")


class _Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.anchors: set[str | None] = {""}
        self.links: list[str] = []  # which a reader may follow
        self.loads: list[str] = []  # which the browser fetches unasked
        self.title = ""
        self.prose: list[str] = []
        self._inside: list[str] = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(attrs)
        self.anchors.add(given.get("id"))
        for address in filter(None, (given.get("href"), given.get("src"))):
            (self.links if tag == "a" else self.loads).append(address)
        if tag in (*LITERAL, "title"):
            self._inside.append(tag)

    def handle_endtag(self, tag: str) -> None:
        if self._inside[-1:] == [tag]:
            self._inside.pop()

    def handle_data(self, data: str) -> None:
        if self._inside == ["title"]:
            self.title += data
        elif not self._inside:
            self.prose.append(data)


def faults(site: Path) -> Iterator[str]:
    site = site.resolve()
    pages = {path: _Page(path) for path in sorted(site.rglob("*.html"))}

    def of_address(path: Path, address: str, is_loaded: bool) -> Iterator[str]:
        url = urlsplit(address)
        if url.scheme or url.netloc:
            if is_loaded and url.scheme != "data":
                yield f"loads {address} from another host"
            return
        target = (path.parent / unquote(url.path)).resolve() if url.path else path
        target = target / "index.html" if target.is_dir() else target
        if not target.is_file() or not target.is_relative_to(site):
            yield f"links to {address}, which is not in the site"
        elif target in pages and unquote(url.fragment) not in pages[target].anchors:
            yield f"links to {address}, but that page has no such heading"

    def of_file(path: Path) -> Iterator[str]:
        if path.suffix == ".css":
            for address in IN_STYLES.findall(path.read_text(encoding="utf-8")):
                yield from of_address(path, address, is_loaded=True)
            return
        page = pages[path]
        if not page.title.strip():
            yield "has no title"
        for address in {*page.links, *page.loads}:
            yield from of_address(path, address, is_loaded=address in page.loads)
        for words in filter(RAW_TEX.search, page.prose):
            yield f"shows raw TeX in {words.strip()[:80]!r}"

    for path in [*pages, *sorted(site.rglob("*.css"))]:
        yield from (f"{path.relative_to(site).as_posix()} {fault}" for fault in of_file(path))
