"""What `image_diffusion` shows: its sheets of images, and the shapes inside its network."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cis6270 import plots
from cis6270.data import ImageSet
from lecture_3.helpers import animation


def loss(losses: Sequence[float]) -> plots.Figure:
    lines = {"loss": plots.loss_curve(losses)}
    return plots.chart("Training", lines, "step", "weighted denoising loss")


def real_row(data: ImageSet, count: int) -> Tensor:
    """A real image of each of the first classes, or the first images; black where there is none."""
    row = torch.full((count, *data.images.shape[1:]), -1.0)
    labels = torch.arange(len(data.images)) if data.labels is None else data.labels
    for column in range(count):
        for index in (labels == column).nonzero()[:1, 0]:
            row[column] = data.images[index]
    return row


def samples(
    images: Tensor, rows: int, classes: Sequence[str], data: ImageSet | None = None
) -> plots.Figure:
    """Images [N, C, H, W] in so many rows, a column for each class, under a row of real `data`."""
    sheet = images.unflatten(0, (rows, -1))
    title, names = "Samples", ["sample"] * rows
    if data is not None:
        sheet = torch.cat([real_row(data, sheet.shape[1])[None], sheet])
        title, names = "Real images, and samples", ["real", *names]
    return plots.image_sheet(title, sheet, names, classes[: sheet.shape[1]])


def _visible(step: Any) -> Tensor:
    """The state, shrunk to the range of an image."""
    return step.x / math.hypot(1, step.now.sigma)


def film(steps: Sequence[Any], images: Tensor, classes: Sequence[str]) -> bytes:
    """Each state over its estimate, ending on the finished images."""
    frames = {f"noise σ = {s.now.sigma:.3g}": torch.stack([_visible(s), s.x0]) for s in steps}
    shown = len(steps[0].x)  # large images are drawn a few at a time, and the first are filmed
    frames["noise σ = 0"] = torch.stack([images[:shown]] * 2)
    rows = "what the\nnetwork sees", "its guess of\nthe clean image"
    return animation.animate_images("From noise to images", frames, rows, classes[:shown])


def denoising(steps: Sequence[Any], model: Any, label: float) -> plots.Figure:
    """One image's recorded steps: each state, shrunk so that it can be seen, over its estimates."""
    rows = {"state": torch.cat([_visible(step) for step in steps])}
    if not model.settings.plain:
        x = torch.cat([step.x for step in steps]).to(model.gaussian.basis)
        sigma = x.new_tensor([step.now.sigma for step in steps])
        rows["Gaussian"] = model.gaussian(x, sigma, torch.full_like(sigma, label).long())
    rows["estimate"] = torch.cat([step.x0 for step in steps])
    strip = torch.stack([row.cpu() for row in rows.values()])
    sigmas = [f"σ = {step.now.sigma:.2g}" for step in steps]
    return plots.image_sheet("Ten steps", strip, list(rows), sigmas)


def guidance(by_scale: Mapping[int, Tensor], asked: Sequence[str]) -> plots.Figure:
    """A row of images for each scale, under the class that each column `asked` for."""
    sheet = torch.stack(list(by_scale.values()))
    rows = [f"scale {scale}" for scale in by_scale]
    title = "The same noise, more guidance"
    return plots.image_sheet(title, sheet, rows, asked)


def nearest(images: Tensor, real: Tensor) -> plots.Figure:
    pairs = torch.stack([images, real])
    return plots.image_sheet("Is it a copy?", pairs, ["sample", "nearest real"])
