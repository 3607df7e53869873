"""The figure of `steering` on the line. It draws what it is given."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from cis6270 import plots


def posterior(
    particles: Mapping[int, Tensor], log_density: Callable[[Tensor], Tensor]
) -> plots.Figure:
    """The law of the particles [B, 1], for each size of group, under the exact density."""
    fig, axes = plots.figure("More particles find the posterior", len(particles), size=(2.8, 2.6))
    grid = torch.linspace(-3.5, 2.5, 300)
    for ax, (K, x) in zip(axes, particles.items(), strict=True):
        ax.hist(
            x[:, 0].numpy(),
            60,
            range=(-3.5, 2.5),
            density=True,
            alpha=0.6,
            color=plots.BLUE,
            label="particles",
        )
        ax.plot(grid, log_density(grid[:, None]).exp(), color=plots.RED, label="exact")
        ax.set(title=f"groups of {K}", xlabel="x₀", ylim=(0, 1.15))
    axes[0].set(ylabel="density")
    axes[-1].legend()
    return fig
