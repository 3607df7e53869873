"""A user's own image and mask for `inverse_problems`: the flags, the reading and the results."""

import argparse
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from cis6270.console import InputError
from cis6270.data import resize
from cis6270.data.images import find_images
from cis6270.data.labels import places_among
from cis6270.data.pictures import PICTURES, Pictures
from cis6270.data.pixels import LUMA
from cis6270.files import reading
from cis6270.plots import to_bytes
from cis6270.runner import Run, user_path
from lecture_5.helpers.inverse_figures import own_completions

MOST_SIDE = 2048  # a larger picture is shrunk to this before anything is decided
RULE = "paint what is missing white, and the rest black"


class Picture(NamedTuple):
    """A picture's central square, from 0 to 1, and the (width, height) of the whole."""

    over_white: Tensor  # [1, 3, S, S]
    alpha: Tensor  # [1, 1, S, S]
    size: tuple[int, int]

    def paint(self) -> Tensor:
        """Its colours times their opacity, which is the picture laid over black."""
        return self.over_white - (1 - self.alpha)


def add_own_image_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--image", type=user_path, help="a picture to complete; without --mask, where transparent")
    add("--mask", type=user_path, help="a picture: white where --image is missing, else black")
    add("--label", help="the name of the class to complete it as (default: any class)")


def check_own_image_flags(run: Run) -> None:
    """Refuse at once whatever is wrong for any model."""
    if run.args.image:
        _colours_and_weights(run.args.image, run.args.mask)
    else:
        run.refuse("mask", "label", because="there is no --image to complete")


def _read(path: Path) -> Picture:
    is_other = path.is_dir() or (path.exists() and path.suffix.lower() not in PICTURES)
    found = None if is_other else find_images(path).images
    if not isinstance(found, Pictures) or len(found) != 1:
        raise InputError(f"{path} is not one picture: give a file such as a PNG or a JPEG")
    side = min(found.side(), MOST_SIDE)
    over_white = (found.read(np.arange(1), side, channels=3) + 1) / 2
    with reading(path, "picture"), Image.open(path) as stored:
        picture = ImageOps.exif_transpose(stored)
        alpha = torch.ones(1, 1, side, side)
        if picture.has_transparency_data:
            opacity = np.array(picture.convert("RGBA").getchannel("A"))
            alpha = resize(torch.from_numpy(opacity)[None, None] / 255, side)
        return Picture(over_white, alpha, picture.size)


def _marked(path: Path, image: Picture) -> Tensor:
    """Where the mask at `path` is at least half as bright as at its brightest: [1, 1, S, S]."""
    mask = _read(path)
    (width, height), (image_width, image_height) = mask.size, image.size
    rounding = 0.01 + 1 / min(*mask.size, *image.size)
    if abs(math.log(width * image_height / (height * image_width))) > rounding:
        sizes = f"{width} x {height} pixels, and the image {image_width} x {image_height}"
        raise InputError(f"{path} is {sizes}: give the mask the image's proportions")
    brightness = mask.paint().amax(dim=1, keepdim=True)  # so that red on black is a mask too
    if brightness.max() < 0.1:
        held = "only black and transparent" if mask.alpha.min() < 0.5 else "all black"
        raise InputError(f"{path} is {held}, so it marks nothing: {RULE}")
    brightness = brightness / brightness.max()
    if ((brightness - 0.5).abs() < 0.4).float().mean() > 0.5:
        raise InputError(f"{path} is mostly neither black nor white, so it is no mask: {RULE}")
    if brightness.min() >= 0.5:
        raise InputError(f"{path} has no black, so nothing of the image would be kept: {RULE}")
    return resize(brightness, image.alpha.shape[-1]) >= 0.5


def _colours_and_weights(image_path: Path, mask_path: Path | None) -> tuple[Tensor, Tensor]:
    """The image's colours from 0 to 1, and 1 for each pixel that is known or else 0."""
    image = _read(image_path)
    if mask_path:
        return image.over_white, (~_marked(mask_path, image)).float()
    known = image.alpha >= 0.5
    if known.all():
        raise InputError(f"{image_path} has no transparent part in its central square: give --mask")
    return image.paint() / image.alpha.clamp(min=0.5), known.float()


def read_observation(image: Path, mask: Path | None, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    """For a model of this shape (C, H, W): y [1, C, H, W], 0 where missing; is_kept [1, 1, H, W].

    A pixel is kept if most of it is known, and is the mean of its known part alone. So whatever
    lies under the mask reaches no pixel.
    """
    (colours, known), (channels, size, _) = _colours_and_weights(image, mask), shape
    share = resize(known, size)
    is_kept = share > 0.5
    where = f"in the central square, at the model's {size} x {size} pixels"
    if is_kept.all():
        raise InputError(f"{mask or image} leaves nothing missing {where}: mark a larger part")
    if not is_kept.any():
        raise InputError(f"{mask or image} leaves nothing known {where}: mark a smaller part")
    means = resize(colours * known, size) / share.clamp(min=0.5)
    if channels == 1:
        means = (means * LUMA).sum(dim=1, keepdim=True)
    return (2 * means - 1).clamp(-1, 1) * is_kept, is_kept


def own_problem(run: Run, model: Any) -> tuple[Tensor, Tensor, int]:
    """What the flags say, on the run's device: y, which of its pixels are kept, and the label."""
    args, classes = run.args, model.settings.classes
    if not classes:
        run.refuse("label", because="this model has no classes")
    label = len(classes) if args.label is None else places_among([args.label], classes)[0]
    y, is_kept = read_observation(args.image, args.mask, model.shape)
    rule = "white in the mask" if args.mask else "transparent in the image"
    run.report({f"share missing ({rule})": 1 - is_kept.float().mean()})
    return y.to(run.device), is_kept.to(run.device), label


def save_completions(run: Run, y: Tensor, completions: Mapping[str, Tensor]) -> None:
    """Each method's images [B, C, H, W], as PNG files at the model's size, and beside y."""
    if not run.leads:
        return
    for method, images in completions.items():
        for number, pixels in enumerate(to_bytes(images), start=1):
            with run.out.writing(f"{method}_{number}.png") as file:
                Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(file, "PNG")
        files = f"{run.out.path / method}_1.png to {method}_{len(images)}.png"
        run.report({f"completions by {method}": files})
    run.show("own_image", own_completions(y, completions))
