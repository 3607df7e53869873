"""What Lecture 5's image generators share: drawing for any labels, and their checkpoints."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cis6270.runner import Run
from cis6270.tensors import in_parts
from lecture_4.helpers.image_drawing import checked_labels, images_at_once
from lecture_4.helpers.image_settings import saved_settings
from lecture_4.helpers.saved_models import kind_of, rebuild_model, save_model

KINDS = "flow_matching", "distillation", "latent_diffusion", "reward_tuning"  # their scripts


class ImageGenerator(nn.Module):
    """Used like Lecture 4's model, whose `Settings` it keeps. A subclass writes `draw_part`."""

    kind: str
    here: Tensor

    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.settings = settings
        self.shape = (settings.channels, settings.size, settings.size)
        self.any_class = len(settings.classes)
        self.register_buffer("here", torch.empty(0), persistent=False)  # it moves with the weights

    def labels(self, n: int) -> Tensor:
        """n labels that cycle through the classes; all are "any" if there are no classes."""
        return torch.arange(n) % max(1, self.any_class)

    def draw_part(self, labels: Tensor) -> Tensor:
        """Images [B, C, H, W] for a batch of checked labels, on the model's device."""
        raise NotImplementedError

    @torch.no_grad()
    def draw(self, labels: Tensor | Sequence[int], **options: Any) -> Tensor:
        """One image for each label, on the CPU. `options` go to `draw_part`."""
        labels = checked_labels(labels, self.any_class).to(self.here.device)
        if len(labels) == 0:
            return torch.empty(0, *self.shape)
        at_once = images_at_once(self.settings.size, labels.device)
        return in_parts(partial(self.draw_part, **options), labels, at_once)

    def save(self, run: Run) -> None:
        save_model(run, self.kind, self, asdict(self.settings))


Generator = TypeVar("Generator", bound=ImageGenerator)


def load_generator(
    path: str | Path, kind: str, build: Callable[[Any], Generator], device: torch.device | str
) -> Generator:
    """The saved generator. `build` makes an untrained one from its `Settings`."""
    return rebuild_model(path, kind, lambda saved: build(saved_settings(saved)), device)


def any_generator(run: Run, otherwise: Callable[[Run], Any]) -> Any:
    """The generator of --checkpoint, loaded by the script that saved it; or `otherwise(run)`."""
    kind = kind_of(run.args.checkpoint)
    if kind not in KINDS:
        return otherwise(run)
    run.report({"image model": str(run.args.checkpoint)})
    return importlib.import_module(f"lecture_5.{kind}").load_model(run.args.checkpoint, run.device)
