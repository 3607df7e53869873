"""The figures of `inverse_problems`. They draw what they are given."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from cis6270 import plots

Case = tuple[Callable[[Tensor], Tensor], Mapping[str, Tensor]]


def posteriors(cases: Mapping[str, Case]) -> plots.Figure:
    """A panel for each case: its exact log density, and a histogram of each method's samples."""
    fig, axes = plots.figure(
        "Neither method samples the exact posterior of every prior", len(cases)
    )
    grid = torch.linspace(-2.95, 2.95, 60)  # the middles of bins that are 0.1 wide
    for ax, (case, (log_density, samples)) in zip(axes, cases.items(), strict=True):
        lines = {"exact": (grid, log_density(grid[:, None]).exp())}
        for name, values in samples.items():
            lines[name] = grid, values.histc(60, -3, 3) / (0.1 * len(values))
        plots.curves(ax, lines, "x₂", "density")
        ax.set_title(case)
    return fig


def completions(rows: Mapping[str, Tensor]) -> plots.Figure:
    """A column for each image: the truth, and then each task's observation over its answers."""
    title = "Completing a half, and enlarging four times"
    return plots.image_sheet(title, torch.stack(list(rows.values())), list(rows))


def editing(
    images: Tensor,
    edits: Mapping[str, Tensor],
    labels: Tensor,
    classes: Sequence[str],
    sigma: float,
) -> plots.Figure:
    """The images over their edits; each column is headed by its new label."""
    columns = [f"to {classes[label]}" for label in labels] if classes else []
    sheet = torch.stack([images, *edits.values()])
    title = f"Editing through σ = {sigma:g}"
    return plots.image_sheet(title, sheet, ["image", *edits], columns)


def own_completions(y: Tensor, completions: Mapping[str, Tensor]) -> plots.Figure:
    """For each method: what was observed of the user's image, and then the samples."""
    sheet = torch.stack([torch.cat([y, images]) for images in completions.values()])
    columns = ["observed", *(f"sample {i}" for i in range(1, sheet.shape[1]))]
    return plots.image_sheet("Your image, grey where missing", sheet, list(completions), columns)
