"""The checks of the times at which a flow is followed, or jumped along."""

from torch import Tensor

from cis6270.console import InputError
from cis6270.tensors import can_read


def on_the_line(t: Tensor) -> Tensor:
    """Refuse times past either end, such as another scheduler's, where a or sigma is negative."""
    if can_read(t) and ((t < 0) | (t > 1)).any():
        raise InputError("times on the straight path lie from 0, the data, to 1, the noise")
    return t


def require_one_or_two(evaluations: int) -> None:
    if evaluations not in (1, 2):
        raise ValueError(f"there are levels for one or two evaluations, not for {evaluations}")
