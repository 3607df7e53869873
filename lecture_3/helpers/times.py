"""Times in whatever form they are given, and the types in which they are handed out."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cis6270.console import InputError
from cis6270.tensors import can_read, precise

Method = TypeVar("Method", bound=Callable[..., Any])
_ON_DEVICES = WeakIdKeyDictionary()


def real_times(t: Any) -> Tensor:
    """A number, a list or any tensor, as floats of at least single precision."""
    t = torch.as_tensor(t)
    return t.to(precise(t.dtype))


def takes_times(method: Method) -> Method:
    """Hand a scheduler's method its t as `real_times`, in which squares do not overflow."""

    @wraps(method)
    def with_real_times(self: Any, t: Any) -> Any:
        return method(self, real_times(t))

    return cast(Method, with_real_times)


def times_for(t: Any, x: Tensor) -> Tensor:
    """One time for each item of x, or one for all, as floats at least as precise as x."""
    if not isinstance(t, Tensor):
        t = torch.tensor(t, dtype=precise(x.dtype), device=x.device)
    if t.numel() != 1 and (t.shape[:1] != x.shape[:1] or t.numel() != len(x)):
        raise ValueError(f"times of shape {tuple(t.shape)} for a batch of shape {tuple(x.shape)}")
    return t.to(precise(torch.promote_types(t.dtype, x.dtype)))


def require_elapsed(name: str, t: Tensor) -> None:
    """Refuse times before the clean data, and those that are no numbers."""
    if can_read(t) and not ((t >= 0) & t.isfinite()).all():
        raise ValueError(f"{name} must be finite and not negative")


def model_time_dtype(scheduler: Any, dtype: torch.dtype) -> torch.dtype:
    """The type of the t that a model is given beside data of this type."""
    return torch.long if getattr(scheduler, "discrete", False) else precise(dtype)


def network_inputs(scaled: Tensor, level: Tensor, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """What was worked out precisely from x and t, back in their types: a network's may be half."""
    return scaled.to(x.dtype), level.to(t.dtype) if t.is_floating_point() else level


def continuous_dtype(dtype: torch.dtype | None) -> torch.dtype:
    """The `dtype` that was asked for, which must hold fractions."""
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:
        raise InputError(f"dtype must be a floating-point type, not {dtype}")
    return dtype


def discrete_dtype(dtype: torch.dtype | None, last: int) -> torch.dtype:
    """The `dtype` that was asked for, which must hold every whole number up to `last`."""
    if dtype is None or dtype == torch.long:
        return torch.long
    highest = torch.tensor([last - 1, last])  # one of the two is odd, and so rounds first
    if not torch.equal(highest.to(dtype).long(), highest):
        raise InputError(f"dtype {dtype} cannot hold every step up to {last}")
    return dtype


def cast_grid(times: Tensor, dtype: torch.dtype | None) -> Tensor:
    """The grid in the `dtype` that was asked for, unless that type cannot hold it."""
    rounded = times.to(dtype or torch.get_default_dtype())
    if rounded.is_floating_point():
        merged = (rounded.diff() == 0) & (times.diff() != 0)
        spoilt = merged.any() or rounded.isinf().any()
    else:
        spoilt = (rounded != times).any()
    if spoilt:
        raise InputError(f"dtype {rounded.dtype} cannot hold these {len(times)} distinct times")
    return rounded


def look_up(table: Tensor, t: Tensor) -> Tensor:
    """A float64 table's entries at the whole times t, on t's device and as precise as t."""
    last = len(table) - 1
    k = t.long().clamp(0, last)
    if can_read(t) and not torch.equal(k.to(t.dtype), t):
        raise ValueError(f"discrete times are whole numbers from 0 to {last}")
    dtype = torch.float64 if t.dtype == torch.float64 else torch.float32
    if t.is_cpu:
        return table[k].to(dtype)
    copies = _ON_DEVICES.setdefault(table, {})  # a copy at every call would make the device wait
    if (t.device, dtype) not in copies:
        copies[t.device, dtype] = table.to(dtype).to(t.device)  # Apple's GPUs have no float64
    return copies[t.device, dtype][k]


def slope(curve: Callable[[Tensor], Tensor], t: Tensor) -> Tensor:
    """The derivative of a curve at each of the times t, by autograd, even inside a sampler."""
    with torch.inference_mode(False), torch.enable_grad():
        t = t.detach().clone().requires_grad_()
        values = curve(t) + 0 * t  # so that a constant curve has a derivative too
        return torch.autograd.grad(values.sum(), t)[0]
