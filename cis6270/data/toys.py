"""Synthetic toy data: ten classes of line drawings, and point clouds in the plane.

A drawing is a signed distance d(x, y) to its outline, negative inside, with y pointing up.
Ink goes where |d| is under half a stroke, and a faint wash where d < 0.
"""

import math

import torch
from torch import Tensor

from cis6270.console import InputError, whole_number
from cis6270.files import check_size


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(whole_number("seed", seed, -(2**63), 2**64 - 1))


def _length(x: Tensor, y: Tensor) -> Tensor:
    return (x * x + y * y).sqrt()


def _star(x: Tensor, y: Tensor, points: int, outer: float, inner: float) -> Tensor:
    """Fold the plane into half of one point, where the outline is a single segment."""
    half, radius = math.pi / points, _length(x, y)
    angle = ((torch.atan2(x, y) + half) % (2 * half) - half).abs()
    u, v = radius * angle.cos() - outer, radius * angle.sin()
    du, dv = inner * math.cos(half) - outer, inner * math.sin(half)
    along = ((u * du + v * dv) / (du * du + dv * dv)).clamp(0, 1)
    return _length(u - along * du, v - along * dv).copysign(u * dv - v * du)


def _heart(x: Tensor, y: Tensor) -> Tensor:
    """A square on its corner with a disc on each upper side."""
    u, v = (y + 0.12 + x.abs()) / math.sqrt(2), (y + 0.12 - x.abs()) / math.sqrt(2)
    return _length((u - 0.55).clamp(min=0), v).maximum(-u) - 0.55


def _spiral(x: Tensor, y: Tensor) -> Tensor:
    phase = torch.atan2(y, x) / (2 * math.pi) + 0.5
    turns = phase + (_length(x, y) / 0.55 - phase).round().clamp(0, 1)
    return (_length(x, y) - 0.55 * turns).abs()


def _face(x: Tensor, y: Tensor) -> Tensor:
    eyes = (_length(x.abs() - 0.36, y - 0.3) - 0.05).clamp(min=0)
    smile = _length(_length(x, y) - 0.52, (y + 0.24).clamp(min=0))
    return (_length(x, y) - 1).maximum(-eyes.minimum(smile))


def _wave(x: Tensor, y: Tensor) -> Tensor:
    across = (y - 0.5 * (5 * x).sin()) / (1 + (2.5 * (5 * x).cos()) ** 2).sqrt()
    return _length(across, (x.abs() - 1).clamp(min=0))


OUTLINES = {
    "ring": lambda x, y: _length(x, y) - 0.9,
    "square": lambda x, y: x.abs().maximum(y.abs()) - 0.76,
    "triangle": lambda x, y: _star(x, y + 0.15, 3, 1.15, 0.575),
    "star": lambda x, y: _star(x, y, 5, 1.12, 0.52),
    "heart": _heart,
    "moon": lambda x, y: (_length(x - 0.15, y) - 1).maximum(0.8 - _length(x - 0.7, y - 0.1)),
    "cross": lambda x, y: _length(x.abs().minimum(y.abs()), (_length(x, y) - 1).clamp(min=0)),
    "spiral": _spiral,
    "face": _face,
    "wave": _wave,
}
TOY_CLASSES = tuple(OUTLINES)


def _draw(name: str, pose: Tensor, size: int) -> Tensor:
    """One class of drawings, from rows of 8 numbers in [-1, 1] that set pose and stroke."""
    turn, zoom, squash, right, up, stroke, wash, lean = pose.T[:, :, None, None]
    ticks = (2 * torch.arange(size) + 1) / size - 1
    x, y = ticks - 0.12 * right, -ticks[:, None] - 0.12 * up
    scale, cos, sin = 0.67 + 0.08 * zoom, (0.45 * turn).cos(), (0.45 * turn).sin()
    x, y = (cos * x + sin * y) / scale, (cos * y - sin * x) / scale
    pixels = OUTLINES[name](x * (1 + 0.1 * squash) + 0.1 * lean * y, y) * (scale * size / 2)
    half_stroke = (0.062 + 0.02 * stroke) * size / 2
    ink = (half_stroke + 0.5 - pixels.abs()).clamp(0, 1)
    return 2 * ink.maximum((-pixels).clamp(0, 1) * (0.2 + 0.15 * wash)) - 1


def toy_dataset(n: int, size: int = 28, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Synthetic drawings [n, 1, size, size] in [-1, 1], and labels that cycle through 0..9."""
    n, size = whole_number("n", n, least=1), whole_number("size", size, least=1)
    check_size(f"{n} images of size {size}", 4 * n * size * size)
    poses = 2 * torch.rand(n, 8, generator=_generator(seed)) - 1
    images, classes = torch.empty(n, 1, size, size), len(TOY_CLASSES)
    for label, name in enumerate(TOY_CLASSES[:n]):
        for rows in torch.arange(label, n, classes).split(max(1, 2**18 // size**2)):
            images[rows, 0] = _draw(name, poses[rows], size)
    return images, torch.arange(n) % classes


def toy_images(n: int, size: int = 28, seed: int = 0) -> Tensor:
    """The images of `toy_dataset`, without their labels."""
    return toy_dataset(n, size, seed)[0]


def toy_points(name: str, n: int, seed: int = 0) -> Tensor:
    """Synthetic points [n, 2] within 3 of the origin: "moons", "spiral" or "checkerboard"."""
    n, generator = whole_number("n", n, least=0), _generator(seed)
    check_size(f"{n} points", 40 * n)
    u, v, w = torch.rand(3, n, generator=generator)
    jitter = 0.07 * torch.randn(n, 2, generator=generator)
    if name == "moons":
        arc = torch.stack([(math.pi * u).cos() - 0.5, (math.pi * u).sin() - 0.25], 1)
        return 1.5 * arc * torch.where(v < 0.5, -1, 1)[:, None] + jitter
    if name == "spiral":
        angle = 3.5 * math.pi * u.sqrt()
        return 0.22 * angle[:, None] * torch.stack([angle.cos(), angle.sin()], 1) + jitter
    if name == "checkerboard":
        return torch.stack([4 * u, v + 2 * (w < 0.5) + (4 * u).floor() % 2], 1) - 2
    raise InputError(f"no toy set {name!r}; choose from moons, spiral, checkerboard")
