"""Synthetic drawings of one or two shapes, the prompts that name them, and a judge of both."""

from collections.abc import Sequence
from functools import cache
from itertools import product

import torch
from torch import Tensor

from cis6270.data.toys import OUTLINES

SIDE = 32
RADII = {"small": 4.0, "large": 6.0}  # in pixels
SHAPES = ("ring", "square", "triangle", "cross")
LAYOUTS = {"": [(16, 16)], "above": [(16, 8), (16, 24)], "beside": [(8, 16), (24, 16)]}
WORDS = (*RADII, *SHAPES, "above", "beside")
THINGS = [f"{size} {shape}" for size, shape in product(RADII, SHAPES)]
PROMPTS = THINGS + [" ".join(p) for p in product(THINGS, ("above", "beside"), THINGS)]


def _ink(thing: str, centres: Tensor) -> Tensor:
    """The thing's outline, from 0 to 1, around each of the centres [N, 2]: [N, SIDE, SIDE]."""
    size, shape = thing.split()
    ticks, (x, y) = torch.arange(SIDE) + 0.5, centres.T[:, :, None, None]
    right, up = torch.broadcast_tensors(ticks - x, y - ticks[:, None])
    distance = OUTLINES[shape](right / RADII[size], up / RADII[size]) * RADII[size]
    return (1.2 - distance.abs()).clamp(0, 1)


def draw(prompts: Sequence[str]) -> Tensor:
    """A drawing [N, 1, SIDE, SIDE] in [-1, 1] of each prompt. Shapes stray by up to a pixel."""
    ink, rows_of = torch.zeros(len(prompts), SIDE, SIDE), dict[str, list[int]]()
    for row, prompt in enumerate(prompts):
        rows_of.setdefault(prompt, []).append(row)
    for prompt, rows in rows_of.items():
        words = prompt.split()
        for first, place in zip((0, 3), LAYOUTS["".join(words[2:3])], strict=False):
            centres = torch.tensor(place) + 2 * torch.rand(len(rows), 2) - 1
            ink[rows] += _ink(" ".join(words[first : first + 2]), centres)
    return 2 * ink.clamp(max=1)[:, None] - 1


@cache
def _templates(place: tuple[int, int]) -> Tensor:
    """[things, shifts, pixels]: every thing, at every half pixel near the place."""
    shifts = torch.linspace(-1.5, 1.5, 7)
    centres = torch.tensor(place) + torch.cartesian_prod(shifts, shifts)
    return torch.stack([_ink(thing, centres).flatten(1) for thing in THINGS])


def _best_thing(ink: Tensor, place: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """How far the best template lowers each drawing's squared error, and whose it is."""
    templates = _templates(place)
    gains = 2 * torch.einsum("np,tsp->nts", ink, templates) - templates.square().sum(dim=2)
    best, which = gains.amax(dim=2).max(dim=1)
    return best, which


def read(drawings: Tensor) -> list[str]:
    """The prompt that best explains each drawing, or "" if none explains half of its ink."""
    ink = (drawings.cpu().float().clamp(-1, 1).flatten(1) + 1) / 2
    to_beat, prompts = ink.square().sum(dim=1) / 2, [""] * len(ink)
    for word, places in LAYOUTS.items():
        gains, things = zip(*(_best_thing(ink, place) for place in places), strict=True)
        total = torch.stack(gains).sum(dim=0)
        for row in (total > to_beat).nonzero().flatten().tolist():
            prompts[row] = f" {word} ".join(THINGS[which[row]] for which in things)
        to_beat = to_beat.maximum(total)
    return prompts
