"""Films, as GIFs: of moving points, and of a sheet of images. Each frame has a caption."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from cis6270 import plots


def _film(
    fig: plots.Figure, captions: Sequence[str], moving: Sequence[Any], move: Callable[[str], None]
) -> bytes:
    """`move` sets the `moving` artists for one caption. The rest is drawn once, which is quick."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from PIL import Image

    clock = fig.supxlabel(captions[0])
    canvas, pictures = FigureCanvasAgg(fig), []
    canvas.draw()  # this lays the figure out, with room for the caption
    fig.set_layout_engine("none")
    for artist in (clock, *moving):
        artist.set_visible(False)
    canvas.draw()
    background = canvas.copy_from_bbox(fig.bbox)
    for caption in captions:
        canvas.restore_region(background)
        clock.set_text(caption)
        move(caption)
        for artist in (clock, *moving):
            artist.set_visible(True)
            fig.draw_artist(artist)
        picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        pictures.append(picture.quantize(64, method=Image.Quantize.MAXCOVERAGE))  # rare colours too
    file, pauses = io.BytesIO(), [110] * (len(pictures) - 1) + [2000]
    options: dict[str, Any] = {"duration": pauses, "loop": 0, "comment": plots.SIGNATURE}
    pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], **options)
    return file.getvalue()


def animate_points(
    title: str, frames: Mapping[str, Tensor], panels: Sequence[str] = ("",)
) -> bytes:
    """Each frame is points [B, 2], or for several named `panels`, [panels, B, 2]."""
    fig, axes = plots.figure(title, len(panels), size=(3.8, 3.9))
    clouds = {caption: x.cpu().reshape(len(panels), -1, 2) for caption, x in frames.items()}
    for ax, name, points in zip(axes, panels, next(iter(clouds.values())), strict=True):
        plots.plane(ax, name, points)

    def move(caption: str) -> None:
        for ax, points in zip(axes, clouds[caption], strict=True):
            ax.collections[0].set_offsets(points[:2000].numpy())

    return _film(fig, list(frames), [ax.collections[0] for ax in axes], move)


def animate_images(
    title: str, frames: Mapping[str, Tensor], rows: Sequence[str], columns: Sequence[str]
) -> bytes:
    """Each frame is images [rows, columns, C, H, W] in [-1, 1]."""
    fig = plots.image_sheet(title, next(iter(frames.values())), rows, columns)
    fig.set_figheight(fig.get_figheight() + 0.3)
    (sheet,) = fig.axes[0].images

    def move(caption: str) -> None:
        sheet.set_data(plots.tiled(frames[caption]))

    return _film(fig, list(frames), [sheet], move)
