"""Saving the model that a script has trained, loading it, and --model, which uses it again.

A script calls `add_model_flag` and `take_folder` in its first cell, and `save_model` after
training. Its `load_model` is one call of `rebuild_model`. The model may be any module.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from cis6270.checkpoints import (
    Checkpoint,
    as_checkpoint,
    open_checkpoint,
    read_tensors,
    write_tensors,
)
from cis6270.console import InputError
from cis6270.files import reading
from cis6270.runner import Run, user_path
from cis6270.training import load_weights, own_generator

Module = TypeVar("Module", bound=nn.Module)


def add_model_flag(parser: argparse.ArgumentParser) -> None:
    text = "a model.pt that this script saved: use it without training it"
    parser.add_argument("--model", type=user_path, help=text)


def kind_of(path: Path | None) -> str | None:
    """What the checkpoint at `path` says that it holds, if there is one."""
    saved = read_tensors(path) if path and path.is_file() else None
    return saved.get("kind") if isinstance(saved, dict) else None


def take_folder(run: Run, kind: str, trains_others: bool = False) -> None:
    """Take the output folder for training, or check the file of --model and the flags beside it.

    A script that `trains_others`, small networks that are not saved, still obeys --steps.
    """
    args = run.args
    if not args.model:
        if kind_of(vars(args).get("checkpoint")) == kind:
            raise InputError(f"{args.checkpoint} was saved by {kind}: give it as --model")
        return run.will_train()
    run.refuse("checkpoint", because="--model needs no other model")
    steps = open_checkpoint(args.model, kind).contents.get("steps", 0)
    if trains_others:
        return run.will_train()
    if args.steps != steps:
        run.refuse("steps", because="--model does not train")
    args.steps, run.full_length = steps, steps >= run.default_steps
    if run.leads:
        run.out.own_if_kept()


def save_model(
    run: Run, kind: str, model: nn.Module, config: Mapping[str, Any] | None = None
) -> None:
    """Write the model's weights, and the plain values that rebuild it. Earlier models are kept."""
    if not run.leads:
        return
    if "checkpoint" in run.rows:  # a notebook's cell has run before, and that model is kept too
        run.out.start_afresh()
    path, source = run.out.path / "model.pt", vars(run.args).get("checkpoint")
    if source and source.resolve() == path.resolve():  # the model we started from keeps its name
        path = path.with_stem(kind)
    state = {"weights": model.state_dict(), "steps": run.args.steps, "seed": run.args.seed}
    contents = as_checkpoint(kind, config or {}, state)
    write_tensors(path, contents, make_room=partial(run.out.path_for, path.name))
    run.report({"checkpoint": str(path)})


def rebuild_model(
    path: str | Path, kind: str, build: Callable[[Checkpoint], Module], device: torch.device | str
) -> Module:
    """The saved model, frozen. `build` makes an untrained one, from the checkpoint's `config`."""
    saved = open_checkpoint(path, kind)
    with reading(saved.path, "checkpoint"), own_generator(torch.device("cpu")):
        model = build(saved)
        load_weights(model, saved.averaged)
    return model.eval().requires_grad_(False).to(device)
