"""The figures of `couplings`. They draw what they are given."""

from collections.abc import Callable, Mapping

from torch import Tensor

from cis6270 import plots


def plans(by_temperature: Mapping[float, Tensor], x0: Tensor, x1: Tensor) -> plots.Figure:
    """Each plan [len(x0), len(x1)], as a density of pairs."""
    title = "A colder plan is closer to optimal transport"
    fig, axes = plots.figure(title, len(by_temperature), size=(3.5, 2.7))
    for ax, (temperature, plan) in zip(axes, by_temperature.items(), strict=True):
        ax.pcolormesh(x1.numpy(), x0.numpy(), plan.numpy(), cmap="Blues", shading="gouraud")
        ax.plot(x1, x0, color=plots.RED, linestyle="--", linewidth=1, label="optimal transport")
        ax.set(title=f"temperature {temperature:g}", xlabel="noise x₁", ylabel="data x₀")
        ax.set(xlim=(-3, 3), ylim=(-1.5, 1.5))
    axes[0].legend(loc="upper left")
    return fig


def flows(
    panels: Mapping[str, tuple[Tensor, Tensor]], log_density: Callable[[Tensor], Tensor]
) -> plots.Figure:
    """For each flow, the first 60 of its paths [time, B, 2], and its bend."""
    fig, axes = plots.figure("Better pairs, straighter paths", len(panels), size=(3.0, 3.2))
    for ax, (name, (states, bend)) in zip(axes, panels.items(), strict=True):
        plots.plane(ax, f"{name}: S = {bend:.2g}", log_density=log_density)
        plots.paths(ax, states[:, :60])
    axes[0].legend(loc="upper left")
    return fig
