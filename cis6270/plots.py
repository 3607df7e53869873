"""The course's one plot style. Figures bypass pyplot, so no window can open or block."""

import io
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:  # matplotlib loads with the first figure, not with the lecture
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
else:
    Axes = Figure = Any

# The palette of Okabe and Ito. Curves also differ in their dashes, so none relies on colour alone.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
BLUE, RED = COLOURS[:2]
DASHES = ["-", "--", "-.", ":"]
MARKERS = "os^Dv*"
SIGNATURE = "A figure of cis6270"  # in every file that we draw, so that none is taken for data
STYLE: dict[Any, Any] = {
    "figure.dpi": 100,
    "figure.titleweight": "bold",
    "font.size": 10,
    "axes.titlesize": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.linewidth": 1.8,
    "lines.markersize": 4.5,
}


def figure(
    title: str, columns: int = 1, rows: int = 1, size: tuple[float, float] | None = None
) -> tuple[Figure, list[Axes]]:
    """A titled figure and its axes in reading order; `size` is one panel's, in inches."""
    import matplotlib.figure

    matplotlib.rcParams.update(STYLE)
    width, height = size or ((6.8, 3.8) if columns == 1 else (4.4, 3.5))
    fig = matplotlib.figure.Figure((width * columns, height * rows + 0.4), layout="compressed")
    fig.suptitle(title)
    return fig, list(fig.subplots(rows, columns, squeeze=False).flat)


def curves(
    ax: Axes,
    lines: Mapping[str, tuple[Any, Any]],
    xlabel: str,
    ylabel: str,
    log: str = "",
    markers: bool = False,
) -> None:
    """Labelled (x, y) curves; `log` names the logarithmic axes, as in "xy"."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    styles = zip(cycle(COLOURS), cycle(DASHES), cycle(MARKERS))
    for (label, (x, y)), (colour, dash, marker) in zip(lines.items(), styles, strict=False):
        ax.plot(x, y, color=colour, linestyle=dash, marker=marker if markers else "", label=label)
    ax.set(xlabel=xlabel, ylabel=ylabel, **{f"{name}scale": "log" for name in log})
    for axis in (getattr(ax, f"{name}axis") for name in log):
        low, high = axis.get_view_interval()
        if high < 100 * low:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
    ax.grid(alpha=0.25)
    if len(lines) > 1:
        ax.legend()


def chart(title: str, lines: Mapping[str, tuple[Any, Any]], *labels: Any, **options: Any) -> Figure:
    """A figure of one panel of `curves`."""
    fig, (ax,) = figure(title)
    curves(ax, lines, *labels, **options)
    return fig


def loss_curve(losses: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Steps and losses, averaged over at most 50 equal stretches of a run."""
    steps = torch.arange(1.0, len(losses) + 1)
    stretches = torch.stack([steps, torch.tensor(losses)]).tensor_split(min(50, len(losses)), 1)
    means = torch.stack([stretch.mean(1) for stretch in stretches])
    return means[:, 0], means[:, 1]


def to_bytes(images: Tensor) -> Tensor:
    """Map [-1, 1] to 0..255, clamped and rounded, with no stretch for each image."""
    return ((images.detach().float().cpu().clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)


def plain_text(name: str) -> str:
    """A name that JSON and fonts accept. Bytes that were not UTF-8 are taken for Latin-1."""
    name = name.translate({0xDC00 + byte: byte for byte in range(128, 256)})
    letters = (ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in name)
    return unicodedata.normalize("NFC", "".join(letters))  # macOS keeps accents apart


def tiled(images: Tensor) -> np.ndarray:
    """Images [rows, columns, C, H, W] in [-1, 1] as one RGB picture, with white lines between."""
    gap = max(1, images.shape[-1] // 24)
    tiles = torch.nn.functional.pad(to_bytes(images), (0, gap, 0, gap), value=255)
    return (
        tiles.expand(-1, -1, 3, -1, -1).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).numpy()
    )


def image_sheet(
    title: str, images: Tensor, rows: Sequence[str] = (), columns: Sequence[str] = ()
) -> Figure:
    """Images [rows, columns, C, H, W] in [-1, 1] as one sheet, with optional labels."""
    n_rows, n_columns, _, side, _ = images.shape
    rows, columns = (
        ["\n".join(map(plain_text, label.split("\n"))) for label in side]
        for side in (rows, columns)
    )
    sheet = tiled(images)
    pitch = len(sheet) // n_rows
    inches = min(0.9, 8.5 / n_columns, 7 / n_rows)
    margin = 0.09 * max(map(len, rows), default=0) + 0.3
    size = (max(6, inches * n_columns + margin), inches * n_rows + 0.1 + 0.4 * bool(columns))
    fig, (ax,) = figure(title, size=size)
    ax.imshow(sheet, interpolation="nearest")
    ax.set_xticks(np.arange(len(columns)) * pitch + side / 2, columns, parse_math=False)
    ax.set_yticks(np.arange(len(rows)) * pitch + side / 2, rows, parse_math=False)
    ax.tick_params(length=0, labelsize=9, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    return fig


def lattice(reach: float, side: int) -> Tensor:
    """The [side * side, 2] points of a square grid from -reach to reach."""
    ticks = torch.linspace(-reach, reach, side)
    return torch.cartesian_prod(ticks, ticks)


def plane(
    ax: Axes,
    title: str,
    points: Tensor | None = None,
    log_density: Callable[[Tensor], Tensor] | None = None,
    reach: float = 3.0,
) -> None:
    """A square of the plane, with up to 2000 points over a shaded density."""
    if log_density is not None:
        density = log_density(lattice(reach, 120)).exp().reshape(120, 120).T
        edges = (-reach, reach, -reach, reach)
        top = 1.6 * float(density.max())
        ax.imshow(density.numpy(), cmap="Greys", origin="lower", extent=edges, vmax=top)
    if points is not None:
        x, y = points[:2000].cpu().numpy().T
        ax.scatter(x, y, s=4, color=BLUE, alpha=0.6, linewidths=0)
    ax.set(title=title, xlim=(-reach, reach), ylim=(-reach, reach), xlabel="x₁", ylabel="x₂")
    ax.set_aspect("equal")


def paths(ax: Axes, states: Tensor) -> None:
    """Trajectories [time, n, 2], each from a hollow circle to a filled one."""
    x, y = states.cpu().numpy().transpose(2, 0, 1)
    ax.plot(x, y, color=BLUE, linewidth=0.8, alpha=0.7)
    ax.scatter(x[0], y[0], s=14, facecolors="white", edgecolors=BLUE, zorder=3, label="start")
    ax.scatter(x[-1], y[-1], s=14, color=RED, zorder=3, label="end")


def encode_png(fig: Figure) -> bytes:
    """The figure as a PNG file's bytes."""
    file = io.BytesIO()
    fig.savefig(file, format="png", metadata={"Comment": SIGNATURE})
    return file.getvalue()
