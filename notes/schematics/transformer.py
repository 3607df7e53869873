"""The diffusion transformer of Section 5.5, and one of its gated branches."""

from matplotlib.figure import Figure
from shapes import arrow, box, canvas, label

from cis6270 import plots


def draw() -> Figure:
    fig, ax = canvas("A diffusion transformer, and one branch of a block", 10, 5.2)
    green = plots.COLOURS[2]
    stages = [
        "noisy tokens\n4 × 16",
        "widen, and\nadd position\n4 × 96",
        *["block:\nattention branch,\nMLP branch"] * 3,
        "narrow\n4 × 16",
    ]
    for i, text in enumerate(stages):
        x = 0.85 + 1.66 * i
        box(ax, (x, 4.65), text, (1.36, 0.8))
        if i:
            arrow(ax, (x - 0.99, 4.65), (x - 0.67, 4.65))
        if text.startswith("block"):
            arrow(ax, (x, 3.85), (x, 4.25), plots.RED)
    box(ax, (5.83, 3.65), "embedding of the noise level and the label", (4.4, 0.4), plots.RED)

    ax.plot([0.1, 9.9], [3.2, 3.2], color="0.7", linewidth=0.8, linestyle=":")
    label(ax, (0.85, 2.95), "around each branch:", "0.35")
    label(ax, (0.45, 1.75), "tokens\n$H$")
    steps = ["layer\nnormalisation", "× (1 + scale)\n+ shift", "attention,\nor MLP", "× gate"]
    for i, text in enumerate(steps):
        x = 1.95 + 1.7 * i
        box(ax, (x, 1.75), text, (1.3, 0.65), green if i == 2 else plots.BLUE)
        arrow(ax, (x - 1.07 - 0.1 * (i == 0), 1.75), (x - 0.64, 1.75))
    arrow(ax, (7.68, 1.75), (8.16, 1.75))
    box(ax, (8.35, 1.75), "+", (0.4, 0.4))
    arrow(ax, (8.53, 1.75), (9.1, 1.75))
    label(ax, (9.45, 1.75), "new\ntokens")
    ax.plot([0.95, 0.95, 8.35], [1.75, 2.5, 2.5], color="black", linewidth=1)
    arrow(ax, (8.35, 2.53), (8.35, 1.94))
    label(ax, (4.9, 2.67), "$H$, unchanged")
    box(ax, (5.35, 0.6), "a linear layer, whose weights start at zero", (4.4, 0.45), plots.RED)
    for x in (3.65, 7.05):
        arrow(ax, (x, 0.82), (x, 1.43), plots.RED)
    label(ax, (1.9, 0.6), "embedding", plots.RED)
    arrow(ax, (2.4, 0.6), (3.15, 0.6), plots.RED)
    return fig
