"""From fid's flags to the statistics of its two sides: which images, which network, which size."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cis6270.console import InputError, progress
from cis6270.data import image_source, resize
from cis6270.data.images import MAX_SIZE, Found, OnlySamples, find_images
from cis6270.runner import Run, between, user_path
from lecture_5.helpers.features import NETWORKS, PUBLISHED, FeatureNetwork, feature_network
from lecture_5.helpers.generators import any_generator
from lecture_5.helpers.statistics import (
    UNNAMED,
    Statistics,
    is_statistics,
    load_statistics,
    require_comparable,
    stream_images,
)
from lecture_5.helpers.training_data import where_it_was_trained

Gather = Callable[[Iterable[Tensor], str, int], Statistics]  # features, network's name, image size


def add_side_flags(parser: argparse.ArgumentParser) -> None:
    """Add --checkpoint, --real, --generated, --network, --weights and --size."""
    add = parser.add_argument
    text = "any image generator that a script saved (default: the toy model, trained once)"
    add("--checkpoint", type=user_path, help=text)
    add("--real", "--data", type=user_path, help="images or statistics (the model's data)")
    add("--generated", type=user_path, help="images, statistics or a run's folder, for a model")
    add("--network", choices=NETWORKS, help="features (edges, or as the statistics')")
    add("--weights", type=user_path, help="a file of Inception weights")
    add("--size", type=between(8, MAX_SIZE), help="side in pixels (as generated)")


def check_side_flags(run: Run) -> None:
    """Refuse flags that could have no effect together."""
    if run.args.generated:
        if not run.args.real:
            raise InputError("--generated needs --real: the images to compare it with")
        run.refuse("checkpoint", "samples", because="--generated takes the place of a model")


def both_sides(
    run: Run, load_model: Callable[[Run], Any], gather: Gather
) -> tuple[Statistics, Statistics]:
    """The generated and the real statistics. The model is loaded only if a side is left to it."""
    args = run.args
    paths = {"real": args.real, "generated": args.generated}
    stored = {side: load_statistics(p) for side, p in paths.items() if p and is_statistics(p)}
    files = {paths[side]: statistics for side, statistics in stored.items()}
    if len(stored) == 2:
        run.refuse("weights", "device", because="between two files of statistics no network runs")
        _check_stored(args, files)
        return stored["generated"], stored["real"]
    images = {side: _find(run, side, p) for side, p in paths.items() if p and side not in stored}
    network = _network(args, files, run.device)
    model = None if args.generated else any_generator(run, otherwise=load_model)

    sizes = [args.size, *(known.size for known in stored.values()), model and model.settings.size]
    sizes += [min(found.images.side(), MAX_SIZE) for found in reversed(images.values())]
    size = next(filter(None, sizes))
    channels = 1 if any(known.channels == 1 for known in stored.values()) else 3
    channels = model.settings.channels if model else channels
    for path, known in files.items():  # before any long work
        ours = 1 if channels == 1 else 3 if model else None
        _require_fits(path, known, replace(known, size=size, channels=ours))

    for side in (side for side in paths if side not in stored):
        if side in images:
            batches = stream_images(images[side], size, channels, args.quiet)
        elif side == "generated":
            batches = _samples(model, args.samples, args.quiet)
        else:
            batches = _training_images(model, size, args.quiet)
        stored[side] = _measure(batches, network, size, channels, gather)
        stored[side].save(file := run.out.path_for(f"{side}_{stored[side].fingerprint()}.npz"))
        run.report({f"statistics, {side}": str(file)})
    return stored["generated"], stored["real"]


def _find(run: Run, side: str, path: Path) -> Found:
    """The images at `path`. A run's folder stands for its samples, but never for real images."""
    try:
        found = find_images(path)
    except OnlySamples as folder:
        if side == "real":
            raise
        path, found = folder.samples, find_images(folder.samples)
    if len(found.images) < 2:
        raise InputError(f"{path} holds one image, and a covariance needs at least two images")
    run.report({f"images, {side}": str(path)})
    return found


def _flag_for(network: str) -> str:
    """The --network that gives features of this name."""
    return "inception" if network == UNNAMED else network.split("-")[0]


def _check_stored(args: argparse.Namespace, files: dict[Path, Statistics]) -> None:
    """Between two files of statistics nothing is measured, so a flag can only confirm them."""
    for path, known in files.items():
        _require_network(args.network, path, known)
        if args.size and args.size != known.size:
            held = f"size {known.size}" if known.size else "an unknown size"
            raise InputError(f"--size {args.size} cannot change {path}, which is of {held}")


def _require_network(asked: str | None, path: Path, known: Statistics) -> None:
    needed = _flag_for(known.network)
    if asked and asked != needed:
        held = "names no network" if known.network == UNNAMED else f"is of {known.network}"
        raise InputError(
            f"{path} {held}, so it cannot be compared with {asked}: pass --network {needed}"
        )


def _network(
    args: argparse.Namespace, files: dict[Path, Statistics], device: torch.device
) -> FeatureNetwork:
    """That of --network, or else the one that a file of statistics names, or else the default."""
    named = [_flag_for(known.network) for known in files.values() if known.network != UNNAMED]
    name = args.network or next((flag for flag in named if flag in NETWORKS), NETWORKS[0])
    for path, known in files.items():
        _require_network(name, path, known)
    if args.weights and name != "inception":
        raise InputError(f"--weights is for --network inception; {name} takes none")
    network = feature_network(name, args.weights, device)
    for path, known in files.items():
        if network.name != (PUBLISHED if known.network == UNNAMED else known.network):
            raise InputError(
                f"{path} was made with other weights than {network.name}, "
                "so they cannot be compared: see --weights"
            )
    return network


def _require_fits(path: Path, known: Statistics, other: Statistics) -> None:
    try:
        require_comparable(known, other)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _samples(model: Any, n: int, quiet: bool) -> Iterator[Tensor]:
    return map(model.draw, progress(model.labels(n).split(250), "sampling", quiet))


def _training_images(model: Any, size: int, quiet: bool) -> Iterator[Tensor]:
    settings = model.settings
    with where_it_was_trained():
        real = image_source(settings.data, size, settings.channels, labelled=False).images
    return (real[rows] for rows in progress(torch.randperm(len(real)).split(250), "real", quiet))


def _measure(
    batches: Iterable[Tensor], network: FeatureNetwork, size: int, channels: int, gather: Gather
) -> Statistics:
    """The statistics of these images, which record whether colour was removed, or seen."""
    coloured = False

    def embed(images: Tensor) -> Tensor:
        nonlocal coloured
        coloured = coloured or bool((images != images[:, :1]).any())
        return network.embed(resize(images, size))

    statistics = gather(map(embed, batches), network.name, size)
    return replace(statistics, channels=1 if channels == 1 else 3 if coloured else None)
