"""Refusing, before any of it is allocated, fields and steps that would not fit in memory."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from cis6270.console import InputError
from cis6270.field_settings import PRESETS, Settings
from cis6270.files import MAX_BYTES, check_size
from lecture_4.helpers.fields import Fields, Samples

FLOAT = 4  # bytes. In bfloat16 a step needs about half of what is estimated here.
KEYS = 128  # channels of the attention's keys, at every pixel of a stage
PIXELS_TO_FILL = 2**18  # an accelerator in one call: about 1 GiB for the default network


def bytes_held(samples: Samples) -> int:
    return sum(values.nbytes for values in samples.tensors().values())


def has_room(device: torch.device, samples: Samples) -> bool:
    """Whether this is a CUDA device, of whose free memory the samples take under a quarter."""
    return device.type == "cuda" and 4 * bytes_held(samples) < torch.cuda.mem_get_info(device)[0]


def member_groups(members: int, condition: Tensor) -> list[range]:
    """Which members are drawn together: one by one on a CPU, and elsewhere enough to fill it."""
    count, _, height, width = condition.shape
    at_once = 1 if condition.is_cpu else max(1, PIXELS_TO_FILL // (count * height * width))
    return [range(members)[start : start + at_once] for start in range(0, members, at_once)]


def check_fields_fit(*splits: Fields) -> None:
    """Refuse physical fields that would not fit in memory beside their normalised copy."""
    total = 0
    for fields in splits:
        channels = fields.condition.shape[1]
        channels += 0 if fields.center is None else 1  # the distance
        channels += 0 if fields.utc is None else 3  # the sun
        winds = fields.target.shape[1]
        winds += 0 if fields.era5_wind_speed is None else fields.era5_wind_speed.shape[1]
        masks = 1 + winds  # a byte each
        normalised = len(fields) * fields.pixels * (FLOAT * (channels + winds) + masks)
        total += bytes_held(fields) + normalised
    check_size(f"{sum(map(len, splits))} fields and their normalised copy", total)


def weight_count(s: Settings) -> int:
    """The UNet's weights, less its biases and time layers."""
    widths = [s.dim * mult for mult in s.dim_mults]
    stages = [*pairwise([s.model_channels, *widths]), (widths[-1], widths[-1])]
    stages += [(2 * below, width) for width, below in pairwise(widths)]
    in_stages = sum(19 * ins * outs + 54 * outs**2 for ins, outs in stages)  # dense convolutions
    in_stages += sum(49 * (ins + outs) + 4 * KEYS * outs for ins, outs in stages)  # the others
    resampling = sum(2 * 16 * width**2 for width in widths[:-1])
    return in_stages + resampling + 38 * widths[0] * s.dim + 18 * s.dim**2  # and the head


def step_bytes(s: Settings, pixels: int) -> int:
    """An estimate of a training step's peak memory in float32, with `pixels` to a sample.

    The floats that the backward pass keeps are counted level by level. Measured peaks are up to
    half as much again, and a weight takes 26 bytes with its gradient, moments and average.
    """
    kept = pixels * (5 * s.model_channels + 11 * s.dim * s.dim_mults[0])  # the input, the head
    for level, mult in enumerate(s.dim_mults):
        stages = 1 + (level > 0) + (level == len(s.dim_mults) - 1)  # encoder, decoder, middle
        kept += stages * math.ceil(pixels / 4**level) * (KEYS + 17 * s.dim * mult)
    networks = 2 if s.residual else 1  # the regression is as large as the denoiser
    return networks * (round(1.5 * FLOAT * s.batch_size * kept) + 26 * weight_count(s))


def sampling_bytes(s: Settings, pixels: int) -> int:
    """An estimate of the peak memory of drawing and scoring one batch's ensemble, in float32."""
    passes = 1 if s.guidance == 1 else 2
    network = passes * (4 * KEYS + 5 * s.model_channels + 16 * s.dim * s.dim_mults[0])
    ensemble = 8 * s.ensemble_size * s.generated_channels
    return FLOAT * (s.batch_size * pixels * (network + ensemble) + 2 * weight_count(s))


def _within_a_preset(s: Settings, pixels: int) -> bool:
    """Whether this is a preset's network, on no more pixels in a batch than that preset has."""
    return any(
        (s.dim, s.dim_mults, s.residual) == (preset.dim, preset.dim_mults, preset.residual)
        and s.batch_size * pixels <= preset.batch_size * preset.size**2
        and s.model_channels <= 2 * preset.model_channels
        for preset in PRESETS.values()
    )


def check_step_fits(
    settings: Settings,
    pixels: int,
    *,
    device: torch.device | None = None,
    held: Sequence[Samples] = (),
    training: bool = True,
) -> None:
    """Refuse a step estimated above 4 GiB, or on a CUDA device, above that device's memory.

    `pixels` is H x W of one sample. The fields that are `held` meanwhile count on the CPU. Without
    `training`, only sampling has to fit. The presets always pass, though the largest need 6 GiB.
    """
    needed = sampling_bytes(settings, pixels)
    if training and not _within_a_preset(settings, pixels):
        needed = max(needed, step_bytes(settings, pixels))
    what = f"a step on {settings.batch_size} samples of {pixels} pixels at dim {settings.dim}"
    limit = MAX_BYTES
    if device is not None and device.type == "cuda":
        limit = torch.cuda.get_device_properties(device).total_memory
    elif held and not _within_a_preset(settings, pixels):
        needed += sum(map(bytes_held, held))
        what += ", with the data,"
    if needed > limit:
        sizes = f"{needed / 2**30:.1f} GiB; the limit is {limit / 2**30:.3g} GiB"
        raise InputError(f"{what} would take about {sizes}, so lower --batch-size or --dim")
