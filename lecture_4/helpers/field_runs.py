"""A run of the conditional model, from its flags: the checkpoint, the experiment and the loop."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from cis6270.checkpoints import Checkpoint
from cis6270.console import InputError
from cis6270.field_settings import Settings
from cis6270.runner import Run
from cis6270.training import Trainer
from lecture_4.helpers import life_cycle
from lecture_4.helpers.experiments import Experiment, experiment_from, scales_for
from lecture_4.helpers.field_checkpoints import (
    allows_doubts,
    on_doubt_for,
    open_either,
    open_process,
    restore,
    saved_labels,
    saved_scales,
)
from lecture_4.helpers.field_flags import settings_from_flags
from lecture_4.helpers.field_sources import Source, as_a_whole, require_trained_units
from lecture_4.helpers.field_training import moving_average, optimizers
from lecture_4.helpers.limits import check_step_fits
from lecture_4.helpers.netcdf_flags import layout_from_flags
from lecture_4.helpers.widening import forget_widening, refit_widening


def checkpoint_from_flags(
    run: Run, open_file: Callable[[Path], Checkpoint] = open_process
) -> Checkpoint | None:
    """Begin the run, with the checkpoint of --checkpoint or --resume if there is one.

    Only the loop that wrote a file can resume it, and `open_file` opens that loop's.
    """
    args = run.args
    if getattr(args, "predict", None):
        if not args.checkpoint:
            raise InputError("--predict needs a trained model: give --checkpoint too")
        run.refuse("data", "samples", because="--predict validates nothing")
    if args.checkpoint and args.seed:
        run.refuse("seed", because="samples take their noise from --validation-seed")
    return life_cycle.begin(run, open_either if args.checkpoint else open_file)


def set_up(run: Run, saved: Checkpoint | None = None) -> Experiment:
    """The settings and batches that the flags describe, or that a checkpoint does."""
    args, config = run.args, saved.config if saved else {}
    settings = settings_from_flags(args, config.get("settings"))
    data = _data_flag(run) or config.get("data")
    layout = layout_from_flags(args, config.get("layout"))
    if data and not layout:
        run.refuse("size", because="the files give the size")
    if layout and saved and settings.size != config["settings"]["size"]:
        run.refuse("size", because="the checkpoint gives the side of the patches")
    args.samples = held_out_count(run, saved, data)

    source = Source(settings, data, layout, on_doubt_for(config))
    if saved and args.checkpoint:
        experiment = _for_scoring(source, saved, args.allow_unfamiliar, args.samples)
    else:
        source = source if saved else source.fitted()
        experiment = _for_training(source, saved, args.allow_unfamiliar, args.samples)
    experiment = replace(
        experiment, samples=args.samples, layout=source.layout, allows_doubts=allows_doubts(config)
    )

    settings, held_out = experiment.settings, experiment.validation
    held = experiment.training, experiment.calibration, held_out
    pixels, trains = max(split.pixels for split in held), not args.checkpoint
    check_step_fits(settings, pixels, device=run.device, held=held, training=trains)
    run.report({"data": data or "synthetic storms", "model": describe(settings)})
    run.report({"condition channels, with the mask": settings.condition_channels})
    if source.layout:
        run.report({"held out": " ".join(source.layout.hold_out)})
    if trains:
        counts = [len(experiment.training), len(experiment.calibration), len(experiment.held_out)]
        run.report({"samples: training, set aside, held out": counts})
    torch.manual_seed(args.seed)
    return experiment


def _data_flag(run: Run) -> str | None:
    return str(run.args.data.resolve()) if run.args.data else None


def describe(settings: Settings) -> str:
    return "regression, then diffusion of its residual" if settings.residual else "plain diffusion"


def _for_training(
    source: Source, saved: Checkpoint | None, any_range: bool, storms: int | None
) -> Experiment:
    training, aside, held_out = source.splits(storms)
    fitted = scales_for(training, source.settings)
    if source.data and not saved:
        require_trained_units(as_a_whole(held_out), fitted, source.data, training.labels, any_range)
    scales = saved_scales(saved.config) if saved else fitted
    experiment = experiment_from(source.settings, training, held_out, aside, source.data, scales)
    if saved:
        experiment.require_resumable(saved, fitted)
    return experiment


def _for_scoring(
    source: Source, saved: Checkpoint, any_range: bool, storms: int | None
) -> Experiment:
    """The held-out samples alone, under the checkpoint's scales and names."""
    held_out, scales = source.held_out(storms), saved_scales(saved.config)
    if source.data:
        labels = saved_labels(saved.config)
        judged = as_a_whole(held_out) if source.data == saved.config["data"] else held_out
        require_trained_units(judged, scales, source.data, labels, any_range)
        held_out = replace(held_out, labels=labels if any(labels) else held_out.labels)
    given, expected = held_out.target.shape[1], source.settings.generated_channels
    if given != expected:
        raise InputError(f"{source.data}: the target has {given} channels; training had {expected}")
    none = held_out.first(0)
    return experiment_from(source.settings, none, held_out, none, source.data, scales)


def held_out_count(run: Run, saved: Checkpoint | None, data: str | None) -> int | None:
    """--samples; if it is left out, a resumed run's own count, or None for every file."""
    if "samples" in run.given:
        return run.args.samples
    if saved and run.args.resume and saved.config.get("held_out"):
        return saved.config["held_out"]
    return None if data else run.args.samples


def use_checkpoint(run: Run, process: Any, experiment: Experiment, saved: Checkpoint) -> None:
    """Give the process the checkpoint's averaged weights, and a widening that suits its sampler."""
    restore(process, saved)
    refit_widening(process, saved, experiment.logbook, moved_to=_data_flag(run))


def make_trainer(run: Run, process: Any) -> tuple[Trainer, ReduceLROnPlateau]:
    """The course's loop for this process, with its settings' optimiser and moving average."""
    s = process.settings
    optimizer, plateau = optimizers(process, s)
    ema = moving_average(process)
    seed, precision = run.args.seed, run.args.precision
    trainer = Trainer(process, s.lr, seed, precision, optimizer, plateau, ema, replay=True)
    return trainer, plateau


def train_and_save(
    run: Run,
    trainer: Trainer,
    batch_loss: Callable[[], Tensor],
    experiment: Experiment,
    saved: Checkpoint | None,
    after_step: Callable[[int], None],
) -> Any:
    """Train on from `saved`, with the experiment's logbook in every save; return the average."""
    logbook = experiment.logbook
    logbook.restore(saved.contents if saved else {})
    if saved:
        trainer.resume(saved.contents, run.args.steps)
    forget_widening(logbook, trainer.model, trainer.ema.model)
    about = experiment.description()
    return life_cycle.train_and_save(
        run, trainer, batch_loss, about, None, after_step, logbook.state
    )
