"""The figure of `reward_tuning` on the line. It draws what it is given."""

from collections.abc import Callable

import torch
from torch import Tensor

from cis6270 import plots


def tilt(before: Tensor, after: Tensor, log_density: Callable[[Tensor], Tensor]) -> plots.Figure:
    """Samples [B, 1] from before and after tuning, under the tilted density."""
    fig, (ax,) = plots.figure("Tuning finds the tilted law")
    for name, x, colour in [("before", before, "0.6"), ("after", after, plots.BLUE)]:
        ax.hist(
            x[:, 0].numpy(), 70, range=(-4, 3), density=True, alpha=0.55, color=colour, label=name
        )
    grid = torch.linspace(-4, 3, 300)
    ax.plot(grid, log_density(grid[:, None]).exp(), color=plots.RED, label="the exact tilt")
    ax.set(xlabel="x₀ (the reward rises to the left)", ylabel="density")
    ax.legend()
    return fig
