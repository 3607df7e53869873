"""The figure of `flow_maps`. It draws what it is given."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from cis6270 import plots


def maps(
    noises: Tensor,
    exact: Tensor,
    landings: Mapping[str, Tensor],
    log_density: Callable[[Tensor], Tensor],
) -> plots.Figure:
    """Where each method lands the noises [B, 1], and the law of the last two methods' landings."""
    fig, (left, right) = plots.figure("One learned jump, against Euler's steps", 2)
    left.plot(noises, exact, color="0.8", linewidth=6, label="exact")
    plots.curves(
        left, {name: (noises, x) for name, x in landings.items()}, "noise", "where it lands"
    )
    grid = torch.linspace(-4, 3, 300)
    right.fill_between(grid, log_density(grid[:, None]).exp(), color="0.85", label="data")
    for index, (name, x) in list(enumerate(landings.items()))[-2:]:
        style: dict = {
            "color": plots.COLOURS[index],
            "linestyle": plots.DASHES[index],
            "linewidth": 1.6,
        }
        right.hist(
            x[:, 0].numpy(), 56, range=(-4, 3), density=True, histtype="step", label=name, **style
        )
    right.set(xlabel="where it lands", ylabel="density")
    right.legend(loc="upper left")
    return fig
