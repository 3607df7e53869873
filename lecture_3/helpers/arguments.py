"""Checks of what the schedulers, networks, losses and samplers are given."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cis6270.console import InputError, whole_number
from cis6270.files import check_size
from cis6270.tensors import can_read, precise, require_floats
from lecture_3.helpers.pairing import check_pairing


def require_finite(**settings: Any) -> None:
    for name, value in settings.items():
        if isinstance(value, str) or value is None or not math.isfinite(value):
            raise InputError(f"{name} must be a finite number, not {value!r}")


def require_not_negative(**settings: Any) -> None:
    require_finite(**settings)
    for name, value in settings.items():
        if value < 0:
            raise InputError(f"{name} must not be negative, not {value}")


def require_positive(**settings: Any) -> None:
    require_finite(**settings)
    for name, value in settings.items():
        if value <= 0:
            raise InputError(f"{name} must be above 0, not {value}")


def require_range(**ends: Any) -> None:
    """The two ends of a range of noise levels or of times, the lower first."""
    require_positive(**ends)
    (low_name, low), (high_name, high) = ends.items()
    if low >= high:
        raise InputError(f"{low_name} ({low}) must be below {high_name} ({high})")


def require_solvable(kind: str, determinant: Tensor) -> None:
    """The two equations of the converter must have one solution."""
    if can_read(determinant) and not (determinant.isfinite() & (determinant != 0)).all():
        raise ValueError(f"a prediction of {kind} can be converted only at times with sigma > 0")


def check_model_inputs(x: Any, t: Any, condition: Any) -> None:
    """A model takes a batch x, one time for each item, and a condition for as many items."""
    require_floats("x", x)
    if not isinstance(t, Tensor):
        raise ValueError(f"t must be a tensor of shape ({len(x)},), not a {type(t).__name__}")
    if t.shape != x.shape[:1]:
        raise ValueError(f"t must have shape ({len(x)},), not {tuple(t.shape)}")
    for part in condition.values() if hasattr(condition, "keys") else [condition]:
        if isinstance(part, Tensor) and part.shape[:1] != x.shape[:1]:
            raise ValueError(f"a condition of shape {tuple(part.shape)} for {len(x)} items")


def check_points(name: str, x: Any, condition: Any, dimensions: int | None) -> None:
    """An unconditional model of points takes x [B, D] and no condition."""
    require_floats("x", x)
    if condition is not None:
        raise ValueError(f"{name} is unconditional, and cannot use a condition")
    if x.ndim != 2 or dimensions not in (None, x.shape[1]):
        raise ValueError(f"{name} takes x of shape [B, {dimensions or 'D'}], not {list(x.shape)}")


def condition_for(model: Any, condition: Any) -> Any:
    """The condition to call with: our None must not undo `partial(model, condition=...)`."""
    if condition is None and isinstance(model, partial):
        return model.keywords.get("condition")
    return condition


def require_eta(eta: float) -> None:
    if not 0 <= eta <= 1:
        raise ValueError(f"eta must lie in [0, 1], not {eta}")


def require_less_noise(now: Any, to: Any) -> None:
    if now.a * to.sigma > to.a * now.sigma:
        raise ValueError("a stochastic solver can only step towards less noise")


def check_loop_options(x: Any, solver: Any, clip: Any, noise: Any, watch: Any) -> None:
    require_floats("x", x)
    if clip is not None and not clip > 0:
        raise InputError(f"clip must be above 0, or None for no clipping, not {clip}")
    if not callable(solver):
        raise InputError(f"solver must be a function, such as ddim, not {solver!r}")
    for name, option in (("noise", noise), ("watch", watch)):
        if option is not None and not callable(option):
            raise InputError(f"{name} must be a function, not a {type(option).__name__}")


def as_grid(times: Any) -> Tensor:
    """The times of a walk as a tensor. A list keeps all its digits."""
    grid = torch.as_tensor(times)
    if grid.is_floating_point() and not isinstance(times, Tensor):
        grid = torch.as_tensor(times, dtype=torch.float64)
    if grid.ndim != 1 or not grid.isfinite().all():
        raise ValueError("times must be one row of finite numbers")
    return grid


def check_walk(path: Sequence[Any]) -> None:
    """Refuse levels that are not on the scheduler's path, or between which no step can be made."""
    for a, sigma, t in path:
        if not (a >= 0 and sigma >= 0):
            raise ValueError(f"times holds {t}, which is off the path: a = {a}, sigma = {sigma}")
    steps = list(pairwise(path))
    if not steps or any(now.sigma == 0 or now == to for now, to in steps):
        raise ValueError("times needs two or more distinct levels, with sigma = 0 only at the end")


def check_likelihood_inputs(
    model: Any, scheduler: Any, x: Any, num_steps: int, prediction_type: str
) -> None:
    require_floats("x", x)
    whole_number("num_steps", num_steps, least=2)
    if not hasattr(scheduler, "curves"):
        name = type(scheduler).__name__
        raise InputError(f"log_likelihood needs a LinearGaussianNoiseScheduler, not {name}")
    check_size(f"{num_steps} steps for {len(x)} points", 24 * num_steps * len(x))
    jacobians = x.numel() * x[0].numel() * precise(x.dtype).itemsize
    check_size(f"the Jacobians of x, of shape {tuple(x.shape)},", jacobians)
    check_pairing(model, scheduler, prediction_type)
