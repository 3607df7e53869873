"""What may be published: the files of the checkout, or those of a handout."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from cis6270.console import InputError
from cis6270.files import is_clutter
from cis6270.homework.folder import BLANK, CONTENTS, digest, read_handout

ROOT = Path(__file__).resolve().parents[2]
# Each is named, so that a new folder of answers is never published by default.
PUBLIC = (
    *("README.md", "CHANGELOG.md", "docs/*.md", "examples/*.py"),
    *("notes/*.md", "notes/problems/*.md", "notes/figures/*.png", "notes/figures/*.gif"),
    *("lecture_*/[!_]*.py", "lecture_*/project/baseline.py"),
)
SCRIPT = re.compile(r"lecture_\d+/\w+\.py")
PAGE_OR_FIGURE = re.compile(r"(?!support/).*\.(md|png|gif)")
IN_SYLLABUS = re.compile(rf"^\| \[\w+\]\(({SCRIPT.pattern})\)", re.MULTILINE)


def text_of(path: str) -> str:
    return (ROOT / path).read_text(encoding="utf-8-sig")


def _matching(pattern: str) -> list[str]:
    paths = sorted(path.relative_to(ROOT) for path in ROOT.glob(pattern))
    return [path.as_posix() for path in paths if not is_clutter(path)]


def syllabus() -> list[str]:
    """The lecture scripts: in the order of the README's table, then any that it lacks."""
    found = _matching("lecture_*/[!_]*.py")
    listed = [name for name in IN_SYLLABUS.findall(text_of("README.md")) if name in found]
    return list(dict.fromkeys(listed + found))


@dataclass(frozen=True)
class Course:
    files: dict[str, bytes]  # by their paths from the top
    is_handout: bool = False

    def text(self, path: str) -> str:
        return self.files[path].decode("utf-8-sig").replace("\r\n", "\n")

    @property
    def scripts(self) -> list[str]:
        return [name for name in syllabus() if name in self.files]

    def withholds(self, path: str) -> bool:
        """Whether a link to this absent file is meant to become plain text, and is not broken."""
        return self.is_handout or path.startswith("notes/problems/solutions")


def checkout() -> Course:
    names = (name for pattern in PUBLIC for name in _matching(pattern))
    return Course({name: (ROOT / name).read_bytes() for name in names})


def handout(path: Path) -> Course:
    """A handout as it was issued: neither a student's work, nor earlier weeks' solutions."""
    from cis6270.grading.blanking import blank  # this imports torch

    issued, files = read_handout(path), {}
    digests = json.loads(issued[CONTENTS])["files"]
    for name, data in issued.items():
        shown = name.removeprefix(f"{BLANK}/")
        if not name.startswith(f"{BLANK}/") and not PAGE_OR_FIGURE.fullmatch(name):
            continue
        # An edit may be an answer. And another version's script would not fit this one's output.
        is_as_issued = digest(data) == digests[name]
        if is_as_issued and SCRIPT.fullmatch(shown):
            script, lecture = ROOT / shown, int(shown.split("/")[0].removeprefix("lecture_"))
            is_as_issued = (
                script.is_file() and digest(blank(script, lecture).encode()) == digests[name]
            )
        if not is_as_issued:
            raise InputError(
                f"{name} in {path} is edited, or of another version: make the handout again"
            )
        files[shown] = data
    front = _front_page(Course(files).text("README.md"))
    return Course(files | {"README.md": front.encode()}, is_handout=True)


def _front_page(own: str) -> str:
    """The course's opening, core path and gallery, around the handout's own instructions."""
    opening, *sections = re.split(r"^(?=## )", text_of("README.md"), flags=re.MULTILINE)
    kept = [text for text in sections if text.startswith(("## The core path", "## Gallery"))]
    return "\n".join([opening, own.replace("# CIS6270: y", "## Y", 1), *kept])
