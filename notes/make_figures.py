"""Remake the figures of the notes: `python notes/make_figures.py [script ...]`.

Each comes from a run of its script with the defaults, the same run that the web site shows.
The name `schematic` stands for the drawings of `notes/schematics/`.
"""

import base64
import io
import re
import runpy
import sys
from pathlib import Path

from PIL import Image, PngImagePlugin
from publishing.runs import chosen, outputs_of
from publishing.sources import syllabus

from cis6270.console import InputError, OneLineParser
from cis6270.plots import SIGNATURE, encode_png

NOTES = Path(__file__).parent


def draw_schematics() -> None:
    sys.path.insert(0, str(NOTES / "schematics"))
    for path in sorted(NOTES.glob("schematics/*.py")):
        if draw := runpy.run_path(str(path)).get("draw"):
            (NOTES / "figures" / f"schematic-{path.stem}.png").write_bytes(encode_png(draw()))


def store(target: Path, data: bytes) -> None:
    if target.suffix == ".gif":
        target.write_bytes(data)
        return
    signed = PngImagePlugin.PngInfo()
    signed.add_text("Comment", SIGNATURE)
    Image.open(io.BytesIO(data)).convert("RGB").save(target, optimize=True, pnginfo=signed)


def main() -> None:
    parser = OneLineParser(prog="python notes/make_figures.py", description=__doc__)
    parser.add_argument("scripts", nargs="*", help="make only these scripts' figures")
    names = parser.parse_args().scripts
    text = "".join(path.read_text(encoding="utf-8") for path in NOTES.glob("chapter_*.md"))
    figures = re.findall(r"\(figures/(\w+)-(\w+\.\w+)\)", text)
    wanted = chosen(names, [*syllabus(), "schematic"]) or {script for script, _ in figures}
    if "schematic" in wanted:
        draw_schematics()
    for path, cells in outputs_of(syllabus(), only=wanted).items():
        script = Path(path).stem
        shown = {out["name"]: out for cell in cells.values() for out in cell if "name" in out}
        for name in (name for owner, name in figures if owner == script):
            if name not in shown:
                raise InputError(f"the notes link {script}-{name}, but {path} does not show it")
            store(NOTES / "figures" / f"{script}-{name}", base64.b64decode(shown[name]["base64"]))


if __name__ == "__main__":
    main()
