"""An animation as the site shows it, with a slider, and as the PDF does, in a row of stills."""

import html
import io
import posixpath

from PIL import Image, ImageSequence

STILLS = 4


def frames_of(gif: bytes) -> list[Image.Image]:
    return [frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(io.BytesIO(gif)))]


def _png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def frame_files(path: str, gif: bytes) -> dict[str, bytes]:
    """`films/a.gif` becomes `films/a/0.png`, `films/a/1.png`, and so on."""
    folder = posixpath.splitext(path)[0]
    return {f"{folder}/{index}.png": _png(frame) for index, frame in enumerate(frames_of(gif))}


def player(link: str, gif: bytes, description: str) -> str:
    """Markdown for the last of those frames over a slider, which `assets/films.html` works."""
    folder = html.escape(posixpath.splitext(link)[0])
    last = len(frames_of(gif)) - 1
    return (
        f'`<span class="film" data-frames="{folder}">'
        f'<img src="{folder}/{last}.png" alt="{html.escape(description)}">'
        '<span class="controls"><button type="button">Play</button>'
        f'<input type="range" min="0" max="{last}" value="{last}" aria-label="Time"></span>'
        "</span>`{=html}"
    )


def still(gif: bytes) -> bytes:
    """Evenly spaced frames, from first to last: side by side, or if they are wide, two to a row."""
    frames = frames_of(gif)
    width, height = frames[0].size
    across = STILLS if width < 1.2 * height else STILLS // 2
    sheet = Image.new("RGB", (across * width, STILLS // across * height))
    for place in range(STILLS):
        frame = frames[round(place * (len(frames) - 1) / (STILLS - 1))]
        sheet.paste(frame, (place % across * width, place // across * height))
    return _png(sheet)
