"""The figures of `flow_matching` and `distillation`. They draw what they are given."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from cis6270 import plots
from lecture_3.helpers import animation


def reflow(panels: Mapping[str, Tensor], log_density: Callable[[Tensor], Tensor]) -> plots.Figure:
    """A panel for each titled set of paths [time, B, 2]: the first 60, over the data's density."""
    fig, axes = plots.figure("Reflow straightens the paths", len(panels), size=(3.6, 3.6))
    for ax, (title, states) in zip(axes, panels.items(), strict=True):
        plots.plane(ax, title, log_density=log_density)
        plots.paths(ax, states[:, :60])
    axes[0].legend(loc="upper left")
    return fig


def film(flows: Mapping[str, Tensor]) -> bytes:
    """Every second state of each named set of paths [time, B, 2], from t = 1 down to 0."""
    states = torch.stack(list(flows.values()), dim=1)[::2]  # [time, flows, B, 2]
    times = torch.linspace(1, 0, len(states))
    frames = {f"t = {t:.2f}": clouds for t, clouds in zip(times, states, strict=True)}
    return animation.animate_points("The same noise, carried by two flows", frames, list(flows))


def distances(
    teacher: Mapping[int, float], student: Mapping[int, float], floor: float
) -> plots.Figure:
    """Each model's distance by its number of evaluations, above that of real images."""
    lines = {
        "teacher": (list(teacher), list(teacher.values())),
        "student": (list(student), list(student.values())),
        "real images": ([min(teacher), max(teacher)], [floor, floor]),
    }
    title = "The student wins when evaluations are few"
    return plots.chart(title, lines, "evaluations", "distance", log="xy", markers=True)
