"""The images that a saved model was trained on, which may have moved or gone since."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from cis6270.console import InputError
from cis6270.data import ImageSet, lasting_name
from cis6270.runner import Run


class DataGone(InputError):
    """The place that a checkpoint names no longer holds its images."""


def add_data_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help="where a saved model's training images are, if they moved")


def check_data_flag(run: Run) -> None:
    if not (run.args.checkpoint or vars(run.args).get("model")):
        because = "it says where a saved model's images have moved to, so give --checkpoint too"
        run.refuse("data", because=because)


@contextmanager
def where_it_was_trained() -> Iterator[None]:
    """Around the reading of the images that a checkpoint names."""
    try:
        yield
    except InputError as error:
        reason = f"the model's training images cannot be read ({error})"
        raise DataGone(f"{reason}: give their new place as --data") from None


def training_data(run: Run, settings: Any, limit: int | None = None) -> tuple[Any, ImageSet]:
    """A model's `Settings`, which now name --data if that was given, and the images they name."""
    if run.args.data is not None:
        data = replace(settings, data=run.args.data).images(limit)
        return replace(settings, data=lasting_name(run.args.data)), data
    with where_it_was_trained():
        return settings, settings.images(limit)
