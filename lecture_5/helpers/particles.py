"""Many particles of the image model, in bounded memory."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cis6270.files import check_size

COPIES = 12  # of the particles, that a step holds at once


def check_particles(count: int, shape: Sequence[int]) -> None:
    check_size(f"steering {count} particles", 4 * COPIES * count * math.prod(shape))


def asked_in_parts(model: Callable, labels: Tensor, size: int) -> Callable:
    """`model(x, t, labels)` as a function of x and t, which sees `size` items at a time."""

    def told(x: Tensor, t: Tensor) -> Tensor:
        return torch.cat(list(map(model, x.split(size), t.split(size), labels.split(size))))

    return told
