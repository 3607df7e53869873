"""Argument checks for the scores, the masked loss, and the conditional UNet and process."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from cis6270.console import InputError
from cis6270.tensors import can_read
from lecture_4.helpers.fields import Batch


def in_floats(*arrays: Any) -> list[Tensor]:
    """All in one type that holds them and their squares: bytes wrap round, and half overflows."""
    tensors = [torch.as_tensor(array) for array in arrays]
    if any(tensor.is_complex() for tensor in tensors):
        raise ValueError("complex values have no score; take their parts or their size")
    wide = any(x.element_size() >= 4 and x.dtype != torch.float32 for x in tensors)
    dtype = torch.float64 if wide and not tensors[0].is_mps else torch.float32  # Apple has no 64
    return [tensor.to(dtype) for tensor in tensors]


def aligned(spread: Tensor, values: Tensor, name: str) -> Tensor:
    """`spread` with as many dimensions as `values`, if it broadcasts over them in only one way."""
    given, full = list(spread.shape), list(values.shape)
    sides = zip(given[::-1], full[::-1], strict=False)
    if len(given) > len(full) or any(side not in (1, whole) for side, whole in sides):
        raise ValueError(f"{name} has shape {given}, which does not fit {full}")
    # [B, H, W] would be laid over the channels of [B, C, H, W]. Two dimensions are a plain [H, W].
    if len(given) not in (0, 2, len(full)) and given[0] == full[0] > 1:
        advice = f"give it {len(full)} dimensions, to show which is the batch"
        raise ValueError(f"{name} has shape {given} beside {full}: {advice}")
    return spread.reshape([1] * (len(full) - len(given)) + given)


def checked_mask(mask: Any, values: Tensor, name: str = "the mask") -> Tensor:
    """True where observed, with the dimensions of `values`; it may be 1 long in some of them."""
    mask = aligned(torch.as_tensor(mask, device=values.device), values, name)
    if mask.dtype == torch.bool:
        return mask
    observed = 255 if mask.dtype == torch.uint8 and (mask == 255).any() else 1  # as in a picture
    stray = (mask != 0) & (mask != observed)
    if stray.any():
        raise ValueError(f"{name} must hold only 0 and {observed}, not {mask[stray][0].item():g}")
    return mask.bool()


def _alike(prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
    prediction, target = in_floats(prediction, target)
    if prediction.shape != target.shape:
        raise ValueError(f"shapes differ: {tuple(prediction.shape)} and {tuple(target.shape)}")
    return prediction, target


def comparable(
    prediction: Any, target: Any, mask: Any = None, *, images: bool = False
) -> tuple[Tensor, Tensor]:
    """Two batches in floating point, and 0 where unobserved, so no NaN there reaches a gradient."""
    prediction, target = _alike(prediction, target)
    least, form = (3, "[B, C, H, W]") if images else (2, "[B, ...]")
    if target.ndim < least:
        raise ValueError(f"this score takes a batch {form}, not {list(target.shape)}")
    if mask is None:
        return prediction, target
    mask = checked_mask(mask, target)
    return prediction.where(mask, 0), target.where(mask, 0)


def checked_range(data_range: Any, values: Tensor) -> Tensor:
    """The range of the data in their own type: one for the batch, [1], or one for each item."""
    ranges = torch.as_tensor(data_range, dtype=values.dtype, device=values.device).reshape(-1)
    if len(ranges) not in (1, len(values)) or not ((ranges > 0) & ranges.isfinite()).all():
        wanted = "a finite number above 0, the greatest value less the least"
        raise ValueError(f"data_range must be {wanted}, not {data_range}")
    return ranges


def checked_ensemble(members: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Both in floating point, if `members` is [K, ...] for a `target` of [...]."""
    members, target = in_floats(members, target)
    sides = zip(target.shape, members.shape[1:], strict=False)
    fits = target.ndim in (0, members.ndim - 1) and all(side in (1, full) for side, full in sides)
    if not (fits and members.ndim and len(members)):
        wanted = ", ".join(["K", *map(str, target.shape)])
        raise ValueError(f"members must be [{wanted}], with K >= 1, not {list(members.shape)}")
    return members, target


def observed_cases(members: Any, truth: Any, mask: Any = None) -> tuple[Tensor, Tensor]:
    """The members [M, N] and the truth [N] at the N places where `mask` is true."""
    members, truth = checked_ensemble(members, truth)
    truth = truth.expand(members.shape[1:])
    members = members.reshape(len(members), truth.numel())
    if mask is None:
        return members, truth.flatten()
    (places,) = checked_mask(mask, truth).expand_as(truth).flatten().nonzero(as_tuple=True)
    return members.index_select(1, places), truth.flatten()[places]


def checked_loss_terms(
    prediction: Tensor, target: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """All three in one shape, and in a type in which their sums do not overflow."""
    prediction, target = _alike(prediction, target)
    weight = aligned(weight, target, "the weight").to(target.dtype)
    if can_read(weight) and not ((weight >= 0) & weight.isfinite()).all():
        raise ValueError("weights must be finite and not negative")
    return prediction, target, weight.expand_as(target)


def check_unet_shape(dim: int, out_dim: int, dim_mults: Sequence[int], channels: int) -> None:
    if not isinstance(dim, Integral) or dim < 4 or dim % 2:
        raise InputError(f"dim must be even and at least 4, not {dim}")
    if len(dim_mults) == 0:
        raise InputError("dim_mults needs a multiplier for at least one level")
    counts = [("out_dim", out_dim), ("channels", channels)]
    for name, count in counts + [("each of dim_mults", mult) for mult in dim_mults]:
        if not isinstance(count, Integral) or count < 1:
            raise InputError(f"{name} must be a whole number of at least 1, not {count!r}")


def check_unet_inputs(x: Tensor, time: Tensor, condition: Any, channels: int) -> None:
    if x.ndim != 4 or x.numel() == 0:
        raise InputError(f"the UNet takes x as [B, C, H, W], none of them 0, not {list(x.shape)}")
    batch, given, height, width = x.shape
    if not isinstance(time, Tensor) or time.shape not in ((), (1,), (batch,)):
        raise InputError(f"the UNet takes the steps as a tensor [{batch}], not {_describe(time)}")
    if condition is not None:
        maps = isinstance(condition, Tensor) and condition.shape[2:] == (height, width)
        if not (maps and len(condition) == batch):
            wanted = f"a tensor [{batch}, C, {height}, {width}]"
            raise InputError(
                f"the UNet takes the condition as {wanted}, not {_describe(condition)}"
            )
        given += condition.shape[1]
    if given != channels:
        raise InputError(f"the UNet takes {channels} channels, but was given {given}")


def required_era5(batch: Batch) -> tuple[Tensor, Tensor]:
    """ERA5's wind and its mask, for a batch whose gaps are to be filled from them."""
    if batch.era5 is None or batch.era5_mask is None:
        raise InputError("filling from ERA5 needs era5_wind_speed in the data")
    return batch.era5, batch.era5_mask


def _describe(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"
