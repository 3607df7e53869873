"""The figures of `discrete_flows` and `simplex_flows`. They draw what they are given."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cis6270 import plots


def laws(truth: Tensor, found: Mapping[str, Tensor]) -> plots.Figure:
    """Each possible string's chance under a sampler, against its true chance."""
    title = "Every string's chance, against the truth"
    fig, axes = plots.figure(title, len(found), size=(4.6, 3.8))
    possible = truth > 0
    ends = [0.5 * truth[possible].min().item(), 2 * truth.max().item()]
    for ax, (name, law) in zip(axes, found.items(), strict=True):
        ax.plot(ends, ends, color="0.6", linewidth=1)
        ax.scatter(
            truth[possible],
            law[possible].clamp(min=ends[0]),
            s=14,
            color=plots.BLUE,
            alpha=0.5,
            linewidths=0,
        )
        ax.set(xscale="log", yscale="log", xlabel="true chance", ylabel="the sampler's chance")
        ax.minorticks_off()
        ax.set_title(f"{name}: {law[~possible].sum():.1%} of strings lack the motif")
    return fig


def triangles(title: str, panels: Mapping[str, Tensor]) -> plots.Figure:
    """Points [B, 3] of the simplex, or paths [time, B, 3], coloured by the letter they reach."""
    fig, axes = plots.figure(title, len(panels), size=(3.3, 3.1))
    corners = torch.tensor([[0, 0], [1, 0], [0.5, 0.866]])
    for ax, (name, points) in zip(axes, panels.items(), strict=True):
        places = points.float() @ corners
        ax.fill(*corners.T, facecolor="0.97", edgecolor="0.4")
        if points.ndim == 2:
            ax.scatter(
                places[:1500, 0], places[:1500, 1], s=3, color=plots.BLUE, alpha=0.5, linewidths=0
            )
        else:
            for path, letter in zip(places.unbind(1), points[-1].argmax(dim=1), strict=True):
                ax.plot(*path.T, color=plots.COLOURS[letter], linewidth=0.7, alpha=0.8)
                ax.scatter(
                    path[0, 0],
                    path[0, 1],
                    s=9,
                    facecolors="white",
                    edgecolors=plots.COLOURS[letter],
                    zorder=3,
                )
        for letter, (x, y) in zip("ABC", corners.tolist(), strict=True):
            ax.text(x, y + (0.05 if y else -0.07), letter, ha="center", va="center", weight="bold")
        ax.set(title=name, aspect="equal", ylim=(-0.12, 0.98))
        ax.set_axis_off()
    return fig
