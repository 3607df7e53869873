"""Small tools for batches, which every lecture uses and none needs to explain."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cis6270.console import progress


def per_item(values: Tensor, x: Tensor) -> Tensor:
    """One value for each item, [B], as [B, 1, ..., 1] to multiply the batch x."""
    return values.reshape(-1, *[1] * (x.ndim - 1))


def same_shape(output: Tensor, x: Tensor) -> Tensor:
    """Refuse a model's output that would broadcast against x instead of matching it."""
    if output.shape != x.shape:
        raise ValueError(f"the model returned shape {tuple(output.shape)}, not {tuple(x.shape)}")
    return output


def require_floats(name: str, x: Any) -> None:
    """Refuse all but a batch of real floating-point numbers: noise would be lost in integers."""
    if not isinstance(x, Tensor):
        raise ValueError(f"{name} must be a tensor, not a {type(x).__name__}")
    if not x.is_floating_point():
        raise ValueError(f"{name} must hold floats, not {x.dtype}: convert it, and scale it")
    if x.ndim == 0 or x.numel() == 0:
        raise ValueError(f"{name} must be a batch [B, ...] of numbers, not shape {tuple(x.shape)}")


def can_read(x: Tensor) -> bool:
    """Whether a check may look at the values of x. While a CUDA graph is recorded, it has none."""
    return not (x.is_meta or x.is_cuda and torch.cuda.is_current_stream_capturing())


def precise(dtype: torch.dtype) -> torch.dtype:
    """The type in which to compute with numbers of this type: float32, or float64 for float64."""
    return torch.promote_types(dtype, torch.float32)


def in_parts(
    function: Callable[[Tensor], Tensor], items: Tensor, size: int, label: str = ""
) -> Tensor:
    """`function(items)` on the CPU, worked out `size` items at a time to spare memory.

    With a `label`, a long wait shows a progress bar.
    """
    parts, whole = progress(items.split(size), label, quiet=not label), None
    for number, part in enumerate(map(function, parts)):
        whole = (
            part.new_empty(len(items), *part.shape[1:], device="cpu") if whole is None else whole
        )
        whole[number * size : number * size + len(part)] = part
    assert whole is not None  # even no items make one part
    return whole
