"""One script as a student gets it: with its solutions blanked, and as a notebook."""

import ast
import json
import re
import textwrap
from pathlib import Path

from cis6270.grading.catalogue import SOLUTION, Exercise, exercises
from cis6270.grading.hidden import promise
from cis6270.grading.notebooks import KERNEL, notebook_of

WIDTH = 100
FIRST_CELL = """# %% 00. Use your own code
if __name__ == "__main__":
    from cis6270.grading.student import use_this_handout

    use_this_handout(lecture={lecture})

"""


def _of(script: Path, lecture: int) -> list[Exercise]:
    return [exercise for exercise in exercises(lecture).values() if exercise.script == script.stem]


def _with_promise(exercise: Exercise) -> str:
    """The function's source, with a last paragraph in its docstring on the hidden checks."""
    source = exercise.source
    indent = " " * (len(source) - len(source.lstrip()) + 4)
    said = textwrap.fill(promise(exercise), WIDTH, initial_indent=indent, subsequent_indent=indent)
    function = ast.parse(textwrap.dedent(source)).body[0]
    assert isinstance(function, ast.FunctionDef)
    lines, first = source.splitlines(keepends=True), function.body[0]
    if ast.get_docstring(function) is None:
        lines.insert(first.lineno - 1, f'{indent}"""{said.lstrip()}"""\n')
    else:
        last = (first.end_lineno or 0) - 1
        text = lines[last].rpartition('"""')[0].rstrip()
        lines[last] = f"{text}\n" * bool(text) + f'\n{said}\n{indent}"""\n'
    return "".join(lines)


def _blanked(script: Path, lecture: int) -> str:
    """The script with each solution replaced by an error that names the exercise."""
    text = script.read_text(encoding="utf-8")
    for exercise in _of(script, lecture):
        stub = (
            f"# YOUR CODE HERE (points: {exercise.points}; notes: Section {exercise.section})\n"
            f'raise NotImplementedError("Exercise {exercise.name} is unfinished: {exercise.file}")'
        )
        blank = SOLUTION.sub(textwrap.indent(stub, r"\1"), _with_promise(exercise))
        text = text.replace(exercise.source, blank)
    assert "# BEGIN SOLUTION" not in text, script
    return text


def blank(script: Path, lecture: int) -> str:
    first = FIRST_CELL.format(lecture=lecture)
    return _blanked(script, lecture).replace("# %% 01.", f"{first}# %% 01.", 1)


def notebook(script: Path, lecture: int, set_up: str) -> str:
    """With the cells `set_up` after its title, and a cell that checks each exercise after it."""
    text = _blanked(script, lecture).replace("# %% 01.", f"{set_up}\n# %% 01.", 1)
    book, cells = notebook_of(text), []
    for cell in book.cells:
        cells.append(dict(cell))
        for name in re.findall(r'Error\("Exercise (\S+) is unfinished', cell.source):
            cells.append({**cell, "metadata": {}, "source": f'check("{name}")'})
    for number, cell in enumerate(cells):  # the same bytes each time, so that an edit can be told
        cell.update(id=f"cell-{number}", source=cell["source"].splitlines(keepends=True))
    metadata = {**book.metadata, "kernelspec": KERNEL}
    metadata["jupytext"].pop("text_representation", None)
    return json.dumps({**book, "cells": cells, "metadata": metadata}, indent=1) + "\n"
