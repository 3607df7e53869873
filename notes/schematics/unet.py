"""The UNet of `lecture_4/image_diffusion.py`, with the shape of the maps that leave each part."""

from matplotlib.figure import Figure
from shapes import arrow, box, canvas, label

from cis6270.plots import BLUE, COLOURS, RED

GREEN = COLOURS[2]
SIZE = (1.7, 0.56)


def draw() -> Figure:
    fig, ax = canvas("A UNet: down for the shape, across for the detail", 9, 5)
    heights = [4.5, 3.4, 2.3, 1.2]
    left, right = [1.1, 1.7, 2.3, 2.9], [7.9, 7.3, 6.7, 6.1]
    shapes = ["1 × 28 × 28", "24 × 14 × 14", "36 × 7 × 7", "48 × 4 × 4"]
    down = ["noisy image", "stem", "block", "block"]
    up = ["output", "add, then block", "add, then block", "middle block"]
    for row, y in enumerate(heights):
        for x, name in ((left[row], down[row]), (right[row], up[row])):
            colour = BLUE if "block" in name else "grey"
            box(ax, (x, y), f"{name}\n{shapes[row]}", SIZE, colour)
        if row == 0:
            continue
        top, bottom = heights[row - 1] - 0.28, y + 0.28
        arrow(ax, (left[row - 1], top), (left[row], bottom))
        arrow(ax, (right[row], bottom), (right[row - 1], top))
        label(ax, (left[row] - 0.85, y + 0.55), "halve")
        label(ax, (right[row] + 0.85, y + 0.55), "double")
        skip = row < 3
        ends = (left[row] + 0.85, y), (right[row] - 0.85, y)
        arrow(ax, *ends, colour=RED if skip else "black", dashed=skip)
        if skip:
            label(ax, (4.5, y + 0.17), "skip: a copy", RED)
    text = "embedding of the noise level and the label: read by every blue block"
    box(ax, (4.5, 0.28), text, (5.4, 0.4), GREEN)
    for x in (left[3], right[3]):
        arrow(ax, (x, 0.48), (x, 0.92), GREEN)
    label(ax, (1.0, 1.2), "encoder")
    label(ax, (8.0, 1.2), "decoder")
    label(ax, (4.5, 4.5), "shapes are channels × height × width", "grey")
    return fig
