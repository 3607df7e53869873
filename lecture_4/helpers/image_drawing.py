"""Drawing any number of images from a model: the checks, the batches, and the file of samples."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from cis6270.console import InputError
from cis6270.data import save_images
from cis6270.runner import Run
from cis6270.tensors import in_parts
from lecture_3.helpers.arguments import check_model_inputs

Draw = Callable[..., Tensor]


def images_at_once(size: int, device: torch.device) -> int:
    """A CPU is quickest on what fits its cache; a GPU needs far more to be busy."""
    return max(1, (2**22 if device.type == "cuda" else 2**17) // size**2)


def checked_inputs(model: Any, x: Any, t: Any, labels: Tensor | None) -> Tensor:
    """A label for each image. They must have the shape that the model's Gaussian has."""
    check_model_inputs(x, t, labels)
    if (shape := tuple(x.shape[1:])) != model.shape:
        raise ValueError(f"this model takes images of shape {model.shape}, not {shape}")
    return torch.full([len(x)], model.any_class, device=x.device) if labels is None else labels


def checked_and_batched(solvers: Collection[str]) -> Callable[[Draw], Draw]:
    """For `ImageModel.draw`, which then sees only a checked batch of labels, on its own device."""

    def decorate(draw: Draw) -> Draw:
        signature = inspect.signature(draw)

        @wraps(draw)
        def draw_all(model: Any, *args: Any, **kwargs: Any) -> Tensor:
            call = signature.bind(model, *args, **kwargs)
            call.apply_defaults()
            asked = call.arguments
            labels, seeds = checked_labels(asked["labels"], model.any_class), asked["seeds"]
            if asked["solver"] not in solvers:
                known = ", ".join(solvers)
                raise InputError(f"the solver is one of {known}, not {asked['solver']!r}")
            if seeds is not None and len(seeds) != len(labels):
                raise InputError(f"{len(seeds)} seeds for {len(labels)} labels")
            if asked["guidance"] != 1 and not model.settings.classes:
                raise InputError("this model has no classes to guide towards")
            if len(labels) == 0:
                return torch.empty(0, *model.shape)
            weight = next(model.parameters())
            asked["options"] = {"dtype": weight.dtype, "device": weight.device, **asked["options"]}

            def draw_part(rows: Tensor) -> Tensor:
                asked["labels"] = labels[rows].to(weight.device)
                if seeds is not None:
                    asked["seeds"] = seeds[int(rows[0]) : int(rows[-1]) + 1]
                return draw(*call.args, **call.kwargs).to(torch.get_default_dtype())

            at_once = images_at_once(model.settings.size, weight.device)
            return in_parts(draw_part, torch.arange(len(labels)), at_once)

        return draw_all

    return decorate


def checked_labels(labels: Any, classes: int) -> Tensor:
    """Labels as a tensor [N] of whole numbers from 0 to `classes`, which itself means "any"."""
    found = torch.as_tensor(labels).cpu()
    if found.ndim != 1 or found.dtype == torch.bool or (found != found.long()).any():
        raise InputError("labels must be a list of whole numbers, one for each image")
    if ((found < 0) | (found > classes)).any():
        raise InputError(f"labels must be from 0 to {classes}, where {classes} means any class")
    return found.long()


def draw_and_save(run: Run, model: Any) -> tuple[Tensor, Tensor]:
    """So many images as --samples asks for, and their labels. Both are saved as samples.npz."""

    def draw(labels: Tensor) -> Tensor:
        return model.draw(labels, guidance=run.args.guidance)

    labels = model.labels(run.args.samples)
    at_once = max(200, images_at_once(model.settings.size, run.device))
    images = in_parts(draw, labels, at_once, label="" if run.args.quiet else "sampling")
    file = run.out.path_for("samples.npz")
    save_images(file, images, labels, model.settings.classes)
    run.report({"samples": str(file)})
    return images, labels
