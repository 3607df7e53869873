"""The images that `inverse_problems` completes and edits."""

from typing import Any

import torch
from torch import Tensor

from cis6270.data import toy_dataset
from cis6270.runner import Run
from lecture_5.helpers.training_data import DataGone, training_data


def examples(run: Run, model: Any) -> tuple[Tensor, Tensor]:
    """Ten images and their labels: unseen toys, some of the model's data, or else its samples."""
    settings, labels = model.settings, None
    if settings.data or run.args.data is not None:
        try:
            _, (images, labels, _) = training_data(run, settings, limit=10)
        except DataGone as gone:
            run.report({"comparison with real images": f"skipped: {gone}"})
            run.report({"examples": "drawn by the model"})
            images = model.draw(model.labels(10))
    else:
        images, labels = toy_dataset(10, settings.size, seed=5)
    rows = torch.arange(10) % len(images)
    labels = model.labels(10) if labels is None else labels[rows]
    return images[rows].expand(-1, settings.channels, -1, -1).to(run.device), labels.to(run.device)
