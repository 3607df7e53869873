"""What the flags of `image_diffusion` mean, and where its default model is kept for Lecture 5."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cis6270.checkpoints import Checkpoint, open_checkpoint, require_same, save_checkpoint
from cis6270.console import InputError
from cis6270.data import ImageSet, add_image_flags, image_source, lasting_name
from cis6270.files import cache_folder, check_size, reading
from cis6270.optimizers import is_mixed
from cis6270.runner import Run, between, user_path
from cis6270.training import Trainer, load_weights, own_generator
from lecture_4.helpers import image_figures
from lecture_4.helpers.image_settings import Settings, saved_settings
from lecture_4.helpers.life_cycle import (
    add_training_flags,
    begin,
    other_data,
    same_data,
    sketch,
    train_and_save,
)
from lecture_4.helpers.recipes import recipe_key

KIND, NETWORK = "image_diffusion", ("size", "channels", "width", "plain")
TRAINING = ("batch_size", "lr", "flips")
Prepare = Callable[..., tuple[Trainer, Callable[[], Tensor]]]


def add_checkpoint_flag(parser: argparse.ArgumentParser) -> None:
    """Add --checkpoint, for scripts that use the image model of Lecture 4."""
    text = "a model from image_diffusion (default: the toy model, trained once and cached)"
    parser.add_argument("--checkpoint", type=user_path, help=text)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_image_flags(parser, size=None)
    add_training_flags(parser)
    add, usual = parser.add_argument, Settings()
    add("--width", type=between(8, 256), help=f"channels of the first level ({usual.width})")
    add("--batch-size", type=between(1, 65536), help=f"images in a step ({usual.batch_size})")
    add("--lr", type=between(1e-6, 1, float), help=f"the highest learning rate ({usual.lr})")
    add("--flips", action="store_true", help="mirror half of the training images, left to right")
    add("--plain", action="store_true", help="no Gaussian guess, and Lecture 3's loss")
    add("--guidance", type=between(0, 20, float), default=1.0, help="scale (1)")


def open_model(path: str | Path) -> Checkpoint:
    saved = open_checkpoint(path, KIND)
    require_same(saved.path, saved.config, {"schedule": "edm", "prediction_type": "x0"})
    return saved


def rebuild(make: Callable[[Settings], Any], saved: Checkpoint) -> Any:
    """The checkpoint's averaged model, frozen."""
    with reading(saved.path, "checkpoint"), own_generator(torch.device("cpu")):
        model = make(saved_settings(saved))
        load_weights(model, saved.averaged)
    return model.eval().requires_grad_(False)


class Plan(NamedTuple):
    """What a run's flags ask for. Under --checkpoint there is no data, unless --data names some."""

    settings: Settings
    data: ImageSet | None
    saved: Checkpoint | None


def plan_from_flags(run: Run) -> Plan:
    """Flags left out are the checkpoint's, and those that contradict it are refused."""
    args, saved = run.args, begin(run, open_model)
    if args.checkpoint:
        run.refuse(*TRAINING, because="--checkpoint does not train")
    typed = {name: vars(args)[name] for name in NETWORK + TRAINING if name in run.given}
    if saved:
        require_same(saved.path, asdict(saved_settings(saved)), typed)
    settings = replace(saved_settings(saved) if saved else Settings(), **typed)
    if not args.checkpoint:
        _check_step_fits(run, settings)  # before any images are read
    if args.data is not None:
        settings = replace(settings, data=args.data)
    data = None
    if saved and (args.resume or args.data is not None):
        labelled = bool(settings.classes)
        data = image_source(settings.data, settings.size, settings.channels, labelled=labelled)
    elif not saved:
        data = image_source(settings.data, settings.size, typed.get("channels"))
        settings = replace(settings, channels=data.images.shape[1], classes=data.classes)
    settings = replace(settings, data=settings.data and lasting_name(settings.data))
    if saved and data and args.resume:
        data = _as_trained_on(saved, settings, data)
    elif saved and data and data.labels is not None:
        data = data.numbered_as(settings.classes)
    if data and not args.checkpoint:
        _check_step_fits(run, settings, data.images.nbytes)
    if args.guidance != 1 and not settings.classes:
        run.refuse("guidance", because="these images have no classes to guide towards")
    check_size(f"{args.samples} samples", 5 * args.samples * settings.channels * settings.size**2)
    for name in NETWORK + TRAINING:  # for run.json
        setattr(args, name, getattr(settings, name))
    return Plan(settings, data, saved)


def _check_step_fits(run: Run, s: Settings, data_bytes: int = 0) -> None:
    """Refuse a step whose peak memory, by a rule fitted to measured peaks, passes the limit."""
    per_pixel = (14 if is_mixed(run.device, run.args.precision) else 28) * s.width + 96 * s.channels
    gaussian = 0 if s.plain else 16 * s.channels * (len(s.classes) + 129)  # with its copies
    step = s.size**2 * (s.batch_size * per_pixel + gaussian)
    what = f"a step at --size {s.size}, --width {s.width} and --batch-size {s.batch_size}"
    if run.device.type != "cuda":  # a GPU has memory of its own, and says so when that runs out
        check_size(what, step)
        check_size(f"{what}, with the images past their first 0.5 GiB,", step + data_bytes - 2**29)


def _sketch(data: ImageSet) -> list[float]:
    return sketch([data.images] if data.labels is None else [data.images, data.labels])


def _as_trained_on(saved: Checkpoint, settings: Settings, data: ImageSet) -> ImageSet:
    """The data in the checkpoint's numbering, unless they are not those that it was trained on."""
    before = saved_settings(saved)
    if bool(before.data) != bool(settings.data):
        raise other_data(saved, settings.data)
    try:
        data, known = data.numbered_as(before.classes), saved.data_sketch
    except InputError as error:
        raise InputError(f"{other_data(saved, settings.data)}: {error}") from None
    if not known and before.data != settings.data and os.path.exists(before.data or ""):
        known = _sketch(before.images())  # a file with no sketch still names its data
    if known and not same_data(known, _sketch(data)):
        raise other_data(saved, settings.data)
    return data


class DefaultModel:
    """The model that `prepare` gives after so many steps on the toy images, at seed 0.

    It is cached under a key of all the code that makes it, so an edit never meets a stale model.
    """

    def __init__(self, prepare: Prepare, steps: int) -> None:
        self.prepare, self.steps = prepare, steps
        key = recipe_key(prepare, steps, Settings())
        self.path = cache_folder() / f"image_model-{key}.pt"

    def keep(self, trainer: Trainer) -> None:
        try:
            save_checkpoint(self.path, KIND, asdict(Settings()), trainer.state_dict())
        except OSError as error:  # the run has its model, and loses nothing
            print(f"the model is not cached: {error}", file=sys.stderr)

    def train(self, run: Run, plan: Plan) -> tuple[Any, Trainer]:
        """Train and save what the plan describes. If that is the default model, cache it too."""
        args, (settings, data, saved) = run.args, plan
        assert data is not None
        trainer, batch_loss = self.prepare(settings, data, run.device, args.seed, args.precision)
        recipe = settings, args.steps, args.seed, args.precision, trainer.ranks.count, saved
        describe = KIND, asdict(settings), _sketch(data) if settings.data else None
        model = train_and_save(run, trainer, batch_loss, describe, saved)
        if recipe == (Settings(), self.steps, 0, "auto", 1, None):
            self.keep(trainer)
        return model, trainer

    def fetch(self, run: Run, make: Callable[[Settings], Any]) -> Any:
        """The model of --checkpoint; or the cached one; or one that is trained now."""
        if run.args.checkpoint or os.path.isfile(self.path):
            saved = open_model(run.args.checkpoint or self.path)
            run.report({"image model": str(saved.path)})
            run.full_length &= saved.steps >= self.steps  # claims rest on a fully trained one
            return rebuild(make, saved).to(run.device)
        steps = run.args.steps if run.trial else self.steps
        run.report({"image model": f"trained now, for {steps} steps"})
        with own_generator(run.device):  # later draws are the same as with a cached model
            trainer, batch_loss = self.prepare(Settings(), Settings().images(), run.device)
        model = trainer.fit(batch_loss, steps, run.args.quiet)
        if steps == self.steps and trainer.ranks.count == 1:
            self.keep(trainer)
        return model


def train_or_load(
    run: Run, make: Callable[[Settings], Any], prepare: Prepare, steps: int
) -> tuple[Any, ImageSet | None]:
    """Train what the flags describe, or load their --checkpoint; and give the data, if any.

    `make` builds a model, and `prepare` its trainer. The default run has these `steps`.
    """
    plan = plan_from_flags(run)
    if run.args.checkpoint and plan.saved:
        run.report({"image model": str(run.args.checkpoint)})
        return rebuild(make, plan.saved).to(run.device), plan.data
    run.report({"data": plan.settings.data or "synthetic drawings"})
    model, trainer = DefaultModel(prepare, steps).train(run, plan)
    run.report({"parameters": sum(p.numel() for p in model.parameters())})
    run.show("loss", image_figures.loss(trainer.losses))
    return model, plan.data


def accuracy_is_promised(run: Run, settings: Settings) -> bool:
    """The notes' claim is about the default model, for enough samples, at a scale of 1 or more."""
    usual = settings == Settings() and run.args.data is None
    return usual and run.args.guidance >= 1 and run.args.samples >= 100
