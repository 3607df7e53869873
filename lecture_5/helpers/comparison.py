"""The contest with Lecture 4's image model: the same labels, data and distance for every entry."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from cis6270 import plots
from cis6270.data import save_images
from cis6270.runner import Run
from cis6270.tensors import in_parts
from lecture_4.helpers.classifier import classify, train_classifier
from lecture_5.helpers.training_data import DataGone, training_data

# From real images and a count to that many of them, and the distance from any images to the rest.
Yardstick = Callable[[Tensor, int], tuple[Tensor, Callable[[Tensor], float]]]


class Comparison:
    """What a new generator shares with `model`, the image model of Lecture 4.

    `data` is what the model was trained on, and `labels` are the classes that every generator is
    asked for. `distance` scores a set of images; lower is better. `real` holds real images that
    the distance does not compare with, so that their own score is the floor. `settings` are the
    model's, but name the data where --data found them.
    """

    def __init__(self, run: Run, model: Any, yardstick: Yardstick) -> None:
        self.run = run
        self.model = model
        self.labels: Tensor = model.labels(run.args.samples)
        self.settings, self.data = training_data(run, model.settings)
        self.real, self.distance = yardstick(self.data.images, len(self.labels))

    def timed(self, name: str, draw: Callable[[Tensor], Tensor], at_once: int) -> Tensor:
        """An image for each label, with a report of how long `draw` took to make them."""
        began = time.perf_counter()
        images = in_parts(draw, self.labels, at_once)
        self.run.report({f"seconds to sample, {name}": time.perf_counter() - began}, places=2)
        return images

    def score(self, rows: Mapping[str, Tensor]) -> list[float]:
        """Report the distance of each named set of images, and return the distances."""
        distances = {f"distance, {name}": self.distance(images) for name, images in rows.items()}
        self.run.report(distances)
        return list(distances.values())

    def score_by_steps(self, name: str, sets: Mapping[int, Tensor]) -> dict[int, float]:
        """The same for one generator's images, by its number of evaluations, in a single row."""
        distances = {count: self.distance(images) for count, images in sets.items()}
        counts = ", ".join(map(str, distances))
        self.run.report({f"distance, {name} at {counts}": list(distances.values())})
        return distances


def class_judge(run: Run, settings: Any) -> tuple[Any, Callable[[Tensor, Tensor], float | None]]:
    """The settings, as `training_data` gives them; and the share of images that have their labels.

    A classifier of the real images decides. If those have no labels, the share is None.
    """
    settings, data = training_data(run, settings)
    if data.labels is None:
        return settings, lambda images, labels: None
    classifier = train_classifier(data.images, data.labels, steps=20 if run.trial else 200)
    return settings, lambda x, labels: (classify(classifier, x) == labels).float().mean().item()


def sheet_of_rows(title: str, rows: Mapping[str, Tensor]) -> plots.Figure:
    """A labelled row for each set of images [B, C, H, W], with up to ten of them."""
    columns = min(10, *map(len, rows.values()))
    sheet = torch.stack([images[:columns] for images in rows.values()])
    return plots.image_sheet(title, sheet, list(rows))


def show_saved(run: Run, model: Any, yardstick: Yardstick) -> None:
    """For --model: draw, save the samples, and score them if the training images are at hand."""
    contest = None
    try:
        contest = Comparison(run, model, yardstick)
    except DataGone as gone:
        run.report({"comparison with real images": f"skipped: {gone}"})
    labels = model.labels(run.args.samples)
    rows = {"saved model": in_parts(model.draw, labels, 250, "" if run.args.quiet else "sampling")}
    if run.leads:
        file = run.out.path_for("samples.npz")
        save_images(file, rows["saved model"], labels, model.settings.classes)
        run.report({"samples": str(file)})
    if contest:
        rows["real images"] = contest.real
        contest.score(rows)
    run.show("samples", sheet_of_rows("Drawn by the saved model", rows))
