"""Calling Quarto on a set of files."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from cis6270.console import InputError

ASSETS = Path(__file__).with_name("assets")
# The notes are GitHub's Markdown. These settings read it as GitHub does.
DIALECT = (
    "markdown+gfm_auto_identifiers"
    "-citations-example_lists-fancy_lists-superscript-subscript-raw_tex"
)


def find() -> str:
    if (program := shutil.which("quarto")) is None:
        raise InputError(
            "the site needs Quarto, which is not on the PATH: install it from quarto.org, "
            "or with `conda install -c conda-forge quarto`"
        )
    return program


def document(settings: Mapping[str, Any], body: str) -> bytes:
    return f"---\n{yaml.safe_dump(dict(settings), sort_keys=False)}---\n\n{body}\n".encode()


def render(folder: Path, files: Mapping[str, bytes], project: Mapping[str, Any]) -> None:
    """Write the files and our assets into a new folder, and render them there."""
    shutil.copytree(ASSETS, folder / "assets")
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    settings = {"from": DIALECT, "engine": "markdown", "lang": "en-GB", **project}
    (folder / "_quarto.yml").write_text(yaml.safe_dump(settings), encoding="utf-8")
    done = subprocess.run(
        [find(), "render"], cwd=folder, capture_output=True, encoding="utf-8", errors="replace"
    )
    log = re.sub(r"\x1b\[[\d;]*m", "", done.stderr)
    # It only warns of a formula that it cannot read, and prints that as TeX.
    if done.returncode or "Could not convert TeX" in log:
        cause = re.search(r"(?i)(error|Could not convert TeX).*", log, re.DOTALL)
        raise InputError(f"Quarto failed: {(cause[0] if cause else log)[:400]}")
