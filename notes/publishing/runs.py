"""Running a lecture script cell by cell, and keeping its output until its code changes."""

import ast
import hashlib
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from cis6270.console import InputError, needing_extra
from cis6270.files import reading, replacing
from cis6270.grading.notebooks import notebook_of
from publishing.sources import ROOT, text_of

STORE = ROOT / "outputs" / "site-runs"
QUICK = "--steps 20"
# By each cell's title, its outputs: {"text": ...}, or {"name": "samples.png", "base64": ...}.
Outputs = dict[str, list[dict[str, str]]]


def _code_of(path: Path) -> ast.Module:
    """Without its opening docstring, which in a script is a Markdown cell."""
    with reading(path, "Python file"):
        tree = ast.parse(path.read_bytes())
    tree.body = tree.body[ast.get_docstring(tree) is not None :]
    return tree


def _files_along(dotted: str, place: Path) -> Iterator[Path]:
    """The files that importing `a.b.c` runs, from this folder: those of `a`, `a.b` and `a.b.c`."""
    for part in dotted.split("."):
        place /= part
        yield from filter(Path.is_file, [place.with_suffix(".py"), place / "__init__.py"])


def _imported_by(code: ast.Module, path: Path, root: Path) -> Iterator[Path]:
    """The course's files that this one imports, at its top or inside a function."""
    for node in ast.walk(code):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_along(alias.name, root)
        elif isinstance(node, ast.ImportFrom):
            start = path.parents[node.level - 1] if node.level else root
            package = f"{node.module}." if node.module else ""
            for alias in node.names:
                yield from _files_along(package + alias.name, start)


def fingerprint(script: str, root: Path = ROOT) -> str:
    """A digest of all that decides the script's output. Comments and Markdown do not."""
    files, code = [root / script], {}
    for path in files:
        code[path] = _code_of(path)
        files += sorted({*_imported_by(code[path], path, root)} - {*files})
    cells = _code_cells(notebook_of(files[0].read_text(encoding="utf-8-sig")), script)
    parts = [(title, ast.dump(ast.parse(cell.source))) for title, cell in cells.items()]
    parts += [(path.name, ast.dump(code[path])) for path in files[1:]]
    parts += [(name, metadata.version(name)) for name in ("torch", "numpy", "matplotlib")]
    return hashlib.sha256(repr([*parts, QUICK]).encode()).hexdigest()


def _code_cells(book: Any, script: str) -> dict[str, Any]:
    """By their titles, which is how a handout's blank cell finds the finished one's output."""
    cells = [cell for cell in book.cells if cell.cell_type == "code"]
    by_title = {cell.metadata.get("title", ""): cell for cell in cells}
    if len(by_title) < len(cells):
        raise InputError(f"{script}: each cell needs a title of its own, as in `# %% 03. The loss`")
    return by_title


def execute(script: str, text: str, folder: str) -> Outputs:
    """What the cells print and show in a new kernel. Progress bars and warnings are left out."""
    with needing_extra("site"):
        from jupyter_client.manager import AsyncKernelManager
        from nbclient import NotebookClient
        from nbclient.exceptions import CellExecutionError, DeadKernelError

    book = notebook_of(text)
    cells = _code_cells(book, script)
    # Where the system has sockets that are files, the kernel opens no port.
    private = {} if os.name == "nt" else {"transport": "ipc", "ip": f"{folder}/kernel"}
    manager: Any = AsyncKernelManager(**private)
    # It is this Python's, whichever one the user's own kernel names.
    manager.kernel_spec.argv = [
        sys.executable,
        "-m",
        "ipykernel_launcher",
        "-f",
        "{connection_file}",
    ]
    client = NotebookClient(book, km=manager, timeout=None)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "CIS6270_CACHE": "cache"}
    try:
        client.execute(cleanup_kc=True, cwd=folder, env=environment)
    except CellExecutionError as error:
        begun = [title for title, cell in cells.items() if cell.execution_count]
        raise InputError(
            f"{script} failed in cell {begun[-1]!r}: {error.ename}: {error.evalue}"
        ) from error
    except DeadKernelError as error:
        raise InputError(f"{script} failed: its kernel died, perhaps for lack of memory") from error
    return {title: _kept(cell) for title, cell in cells.items()}


def _kept(cell: Any) -> list[dict[str, str]]:
    kept: list[dict[str, str]] = []
    for output in cell.outputs:
        if output.get("name") == "stdout":
            before = kept.pop()["text"] if kept and "text" in kept[-1] else ""
            kept.append({"text": before + output.text})
        for kind, data in output.get("data", {}).items():
            if image := re.fullmatch("image/(png|gif)", kind):
                unnamed = f"cell_{cell.execution_count}_{len(kept)}"  # not shown by `run.show`
                name = output.metadata.get(kind, output.metadata).get("alt", unnamed)
                kept.append({"name": f"{name}.{image[1]}", "base64": data})
    return kept


def _stored(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):  # a damaged record costs only a run
        return json.loads(path.read_bytes())
    return {}


def chosen(names: Collection[str], scripts: Sequence[str]) -> set[str]:
    """The scripts that a user has named, each by its name or its path."""
    stems = {Path(name).stem for name in names}
    if unknown := sorted(stems - {Path(script).stem for script in scripts}):
        raise InputError(f"there is no script {unknown[0]!r} to run")
    return stems


def outputs_of(
    scripts: Sequence[str], quick: bool = False, only: Collection[str] | None = None
) -> dict[str, Outputs]:
    """Each script's outputs: stored, or else from a run. With `only`, the others have none."""
    found = {}
    # One new folder serves all, so that later scripts find the model of an earlier one, and no
    # model of the user's own.
    with tempfile.TemporaryDirectory() as folder:
        for script in scripts:
            name = Path(script).stem
            if only is not None and name not in only:
                continue
            stored, key = STORE / f"{name}{'.quick' * quick}.json", fingerprint(script)
            record = _stored(stored)
            if record.get("fingerprint") != key:
                print(f"running {script}", end="", flush=True)
                text, began = text_of(script), time.perf_counter()
                text = text.replace('flags="")', f'flags="{QUICK}")') if quick else text
                try:
                    record = {"fingerprint": key, "outputs": execute(script, text, folder)}
                finally:
                    print(f": {time.perf_counter() - began:.0f} s", flush=True)
                with replacing(stored) as file:
                    file.write(json.dumps(record).encode())
            found[script] = record["outputs"]
    return found
