"""How fields travel: `Fields` in physical units, and a `Batch` in the network's range, [-1, 1].

A field changes scale once on its way in (`Scale.normalise`), and once on its way out
(`Scale.to_physical`). In the shapes, B counts samples, C the condition's channels, G the generated
ones, and H and W the rows and columns of a map.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from cis6270.console import InputError
from cis6270.files import check_size

CHUNK_PIXELS = 2**18  # worked on at once, so that no step makes a spare copy of a whole set


class Scale(NamedTuple):
    """For each channel, the physical range from `offset` to `offset + scale` becomes [-1, 1]."""

    offset: list[float]
    scale: list[float]

    @staticmethod
    def fit(values: Tensor, name: str, robust: bool = False) -> "Scale":
        """From the least and greatest observed value, or if `robust`, median -+ 4 IQR / 1.349.

        A Gaussian's interquartile range (IQR) is 1.349 standard deviations.
        """
        found = Scale([], [])
        for index, channel in enumerate(values.numpy().swapaxes(0, 1)):
            seen = channel[np.isfinite(channel)]  # in NumPy: torch's index would take six copies
            if not len(seen):
                raise InputError(f"channel {index} of {name} is never observed in the training set")
            low, high = seen.min(), seen.max()
            if robust:
                lower, median, upper = np.percentile(seen, (25, 50, 75), overwrite_input=True)
                if lower < upper:
                    reach = 4 * (upper - lower) / 1.349
                    low, high = median - reach, median + reach
            found.offset.append(float(low))
            found.scale.append(float(high - low) or 1.0)
        return found

    def normalise(self, values: Tensor) -> Tensor:
        """Maps [..., channels, H, W] from physical units to the network's."""
        offset, scale = values.new_tensor(self)[..., None, None]
        return (values - offset) / (scale / 2) - 1

    def to_physical(self, values: Tensor) -> Tensor:
        """Maps [..., channels, H, W] from the network's units to physical ones."""
        offset, scale = values.new_tensor(self)[..., None, None]
        return (values + 1) * (scale / 2) + offset


def to_unit(values: Tensor) -> Tensor:
    """From [-1, 1] to [0, 1], the range of the image scores and of the library's dictionaries."""
    return (values + 1) / 2


class Labels(NamedTuple):
    """What the data call their channels, in order. A list is empty, or a unit "", if unknown."""

    condition: Sequence[str] = ()
    condition_units: Sequence[str] = ()
    target: Sequence[str] = ()
    target_units: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class Samples:
    """Named samples. The first dimension of every tensor counts them."""

    sample_id: list[str]
    condition: Tensor

    def __len__(self) -> int:
        return len(self.condition)

    @property
    def pixels(self) -> int:
        """H x W."""
        return math.prod(self.condition.shape[2:])

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are present, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device | str) -> Self:
        moved: dict = {name: values.to(device) for name, values in self.tensors().items()}
        return replace(self, **moved)

    def take(self, rows: Tensor | slice) -> Self:
        """These samples. A slice gives views, and a tensor of indices gives copies."""
        taken: dict = {name: values[rows] for name, values in self.tensors().items()}
        if isinstance(rows, slice):
            return replace(self, sample_id=self.sample_id[rows], **taken)
        return replace(self, sample_id=[self.sample_id[row] for row in rows.tolist()], **taken)

    def at_random(self, count: int) -> Self:
        """Samples to train on. On an accelerator they are nameless: names would mean a wait."""
        rows = torch.randint(len(self), (count,), device=self.condition.device)
        if rows.is_cpu:
            return self.take(rows)
        taken: dict = {name: values[rows] for name, values in self.tensors().items()}
        return replace(self, sample_id=[""] * count, **taken)

    def first(self, count: int) -> Self:
        return self.take(slice(count))


@dataclass(frozen=True, eq=False)
class Fields(Samples):
    """Samples as they were measured: in physical units, and NaN where unobserved."""

    condition: Tensor  # [B, C, H, W] what the model is told, such as infrared bands in kelvin
    target: Tensor  # [B, G, H, W] what it must rebuild, such as the wind in m/s; G = 0 if unknown
    era5_wind_speed: Tensor | None = None  # [B, G, H, W] a first guess at the target itself
    truth: Tensor | None = None  # [B, G, H, W] the target without gaps, if it is synthetic
    bounds: Tensor | None = None  # [B, 4] the map's left, right, bottom and top, in degrees
    center: Tensor | None = None  # [B, 2] the storm's latitude and longitude, in degrees
    utc: Tensor | None = None  # [B] the time, in seconds since 1970, as float64
    labels: Labels = Labels()


@dataclass(frozen=True, eq=False)
class Batch(Samples):
    """Samples as the network reads them: in [-1, 1], with masks that are True where observed."""

    condition: Tensor  # [B, C, H, W] finite everywhere, with the channels of distance and sun
    condition_mask: Tensor  # [B, 1, H, W]
    target: Tensor  # [B, G, H, W] meaningless outside its mask; G = 0 if unknown
    target_mask: Tensor  # [B, G, H, W]
    era5: Tensor | None = None  # [B, 1, H, W] on the target's scale
    era5_mask: Tensor | None = None  # [B, 1, H, W]

    # The rest is for scores and pictures alone, and is as in `Fields`.
    scale: Scale = Scale([0.0], [1.0])  # of the target
    target_physical: Tensor | None = None
    era5_physical: Tensor | None = None
    truth: Tensor | None = None
    bounds: Tensor | None = None
    center: Tensor | None = None
    labels: Labels = Labels()

    def condition_and_mask(self) -> Tensor:
        """[B, C + 1, H, W]: the condition, and then its mask as a channel of 0 and 1."""
        return torch.cat([self.condition, self.condition_mask.to(self.condition.dtype)], dim=1)


AnySamples = TypeVar("AnySamples", bound=Samples)


def in_batches(samples: AnySamples, size: int) -> list[AnySamples]:
    """The samples in order, `size` at a time. These are views, not copies."""
    return [samples.take(slice(start, start + size)) for start in range(0, len(samples), size)]


def chunk_size(pixels: int) -> int:
    """How many samples, each of so many pixels, make a chunk."""
    return max(1, CHUNK_PIXELS // pixels)


def in_chunks(samples: AnySamples) -> list[AnySamples]:
    """Batches small enough that what is worked out from one takes little memory."""
    return in_batches(samples, chunk_size(samples.pixels))


def gather(what: object, n: int, parts: Iterable[dict[str, Tensor]], copies: int = 1) -> dict:
    """Join consecutive parts into n samples, and hold only one part at a time meanwhile.

    The first part shows the size of the whole, which is refused if `copies` of it would not fit.
    """
    whole: dict[str, Tensor] = {}
    start = 0
    for part in parts:
        if not whole:
            check_size(what, copies * n * sum(values[0].nbytes for values in part.values()))
            whole = {key: values.new_empty(n, *values.shape[1:]) for key, values in part.items()}
        for key, values in part.items():
            whole[key][start : start + len(values)] = values
        start += len(values)
    return whole
