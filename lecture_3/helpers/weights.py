"""Checks of the weights that a loss gives to the elements of its target."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cis6270.tensors import can_read, precise


def checked_weight(weight: Tensor, target: Tensor) -> Tensor:
    """The weights, spread over `target`, unless one is negative or counts a missing value."""
    weight = torch.as_tensor(weight, dtype=precise(target.dtype), device=target.device)
    if can_read(weight) and not ((weight >= 0) & weight.isfinite()).all():
        raise ValueError("weights must be finite and not negative")
    check_weight_shape(weight.shape, target.shape)
    if can_read(target) and not (target.isfinite() | (weight == 0)).all():
        raise ValueError("the target is NaN or infinite where its weight is not zero")
    return weight.expand_as(target)


def check_weight_shape(weight: Sequence[int], target: Sequence[int]) -> None:
    """Weights broadcast from the last axis. Refuse any that could start at the batch's."""

    def fits(sides: Sequence[int], full_sides: Sequence[int]) -> bool:
        return all(side in (1, full) for side, full in zip(sides, full_sides, strict=False))

    if len(weight) > len(target) or not fits(weight[::-1], target[::-1]):
        raise ValueError(f"weights of shape {tuple(weight)} do not fit {tuple(target)}")
    leads_with_batch = 0 < len(weight) < len(target) and weight[0] == target[0] > 1
    only_an_image = len(weight) == 2 and not fits(weight, target)  # [H, W], and not [B, C]
    if leads_with_batch and not only_an_image:
        raise ValueError(f"give the weights {len(target)} dimensions, to show which is the batch")
