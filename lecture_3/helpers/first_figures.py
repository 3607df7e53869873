"""The figures of `first_model`. They draw what they are given, and compute nothing."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from cis6270 import plots
from lecture_3.helpers import animation


def training(losses: Sequence[float], floor: float) -> plots.Figure:
    steps, means = plots.loss_curve(losses)
    lines = {"training loss": (steps, means), "the floor": ([0, len(losses)], [floor, floor])}
    fig = plots.chart("The loss falls to its floor, not to zero", lines, "training step", "loss")
    fig.axes[0].set_ylim(bottom=0)
    return fig


def _panels(title: str, clouds: Mapping[str, Tensor], rows: int) -> plots.Figure:
    fig, axes = plots.figure(title, len(clouds) // rows, rows, size=(2.5, 2.7))
    for ax, (name, points) in zip(axes, clouds.items(), strict=True):
        plots.plane(ax, name, points, reach=2.6)
        ax.set(xlabel="", ylabel="", xticks=[-2, 0, 2], yticks=[-2, 0, 2])
    return fig


def samples(states: Mapping[int, Tensor], data: Tensor) -> plots.Figure:
    """The points [B, 2] at each level of a walk, and then true data."""
    notes = {max(states): ": pure noise", 0: ": the samples"}
    clouds = {f"k = {k}{notes.get(k, '')}": points for k, points in states.items()}
    clouds["true data, to compare"] = data
    fig = _panels("From noise to data", clouds, rows=2 - len(clouds) % 2)
    fig.axes[-1].collections[0].set_color(plots.RED)
    return fig


def film(states: Mapping[int, Tensor]) -> bytes:
    frames = {f"k = {k}": points for k, points in states.items()}
    return animation.animate_points("From noise to data", frames)


def one_step(jumps: Mapping[int, Tensor], centres: Tensor) -> plots.Figure:
    """Where one step from each level lands, with a ring around each blob."""
    clouds = {f"one step from k = {k}": points for k, points in jumps.items()}
    fig = _panels("One big step lands on an average of the blobs (rings)", clouds, rows=1)
    x, y = centres.numpy().T
    for ax in fig.axes:
        ax.scatter(x, y, s=300, facecolors="none", edgecolors=plots.RED)
    return fig
