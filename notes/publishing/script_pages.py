"""A lecture script as a page: its text, its code, and what each cell printed and drew."""

import base64
import html
import json
import posixpath
import re
from collections.abc import Iterator

from cis6270.grading.notebooks import KERNEL, notebook_of
from publishing.pages import Page, titled
from publishing.runs import QUICK, Outputs
from publishing.sources import Course

REMARK = re.compile(r"^  (Notice|Try): +(.*(?:\n {10}.*)*)", re.MULTILINE)


def fenced(text: str, kind: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{kind}\n{text}\n{fence}"


def printed(text: str) -> str:
    """Rows keep their columns, and remarks flow. Both stay text, whatever marks they hold."""
    parts, before = [], 0
    for remark in [*REMARK.finditer(text), None]:
        if rows := text[before : remark and remark.start()].strip("\n"):
            parts.append(f'<pre class="printed">{html.escape(rows)}</pre>')
        if remark:
            words, before = html.escape(" ".join(remark[2].split())), remark.end()
            parts.append(f'<p class="remark-line"><b>{remark[1]}.</b> {words}</p>')
    return fenced("\n".join(parts), "{=html}")


def downloadable(text: str) -> bytes:
    """The script as a notebook that has not been run."""
    book = notebook_of(text)
    book.metadata = {"kernelspec": KERNEL}
    for number, cell in enumerate(book.cells):
        cell.id = f"cell-{number}"
    return json.dumps(book, indent=1).encode()


def _provenance(course: Course, outputs: Outputs | None, quick: bool) -> str:
    if outputs is None:
        return "This page shows the code alone."
    script = "the finished script" if course.is_handout else "the script"
    if quick:
        return (
            f"The output is from a trial of {script} with `{QUICK}`, so trained results are poor."
        )
    return f"The output is from one run of {script}, with its defaults."


def of_script(course: Course, script: str, outputs: Outputs | None, quick: bool) -> Page:
    """Its figures and its notebook are added to the course's files."""
    name = script.removesuffix(".py")
    stem, text = posixpath.basename(name), course.text(script)
    course.files.setdefault(f"{name}.ipynb", downloadable(text))  # a handout has its own
    opening, *cells = notebook_of(text).cells
    title, introduction = titled(opening.source)

    def blocks() -> Iterator[str]:
        yield fenced(
            f'<p class="downloads"><a href="{stem}.ipynb" download>Download the notebook</a> '
            f'<a href="{stem}.py" download>Download the script</a></p>',
            "{=html}",
        )
        where = "in the handout's folder" if course.is_handout else "once the course is installed"
        yield f"*Both run [{where}](../README.md). {_provenance(course, outputs, quick)}*"
        yield introduction
        for cell in cells:
            if cell.cell_type == "markdown":
                yield cell.source
                continue
            heading = cell.metadata.get("title", "")
            yield fenced(f"# %% {heading}\n{cell.source}", "python")
            for output in (outputs or {}).get(heading, ()):
                if "text" in output:
                    yield printed(output["text"])
                    continue
                figure = f"figures/{stem}-{output['name']}"
                course.files[f"{posixpath.dirname(name)}/{figure}"] = base64.b64decode(
                    output["base64"]
                )
                subject = posixpath.splitext(output["name"])[0].replace("_", " ")
                yield f"![Figure from the cell {heading}: {subject}]({figure})"

    return Page(name, script, title, "\n\n".join(blocks()), subtitle=f"`{script}`")


def of_listing(course: Course, path: str) -> Page:
    """A program that the notes refer to, but that is no lecture."""
    body = fenced(course.text(path).rstrip(), "python")
    return Page(path.removesuffix(".py"), path, posixpath.basename(path), body, f"`{path}`")
