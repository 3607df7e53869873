"""Asking a model with its condition and without, for classifier-free guidance."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cis6270.console import InputError
from lecture_3.helpers.arguments import condition_for
from lecture_4.helpers.wrappers import layers

MODELS_OWN: Any = object()  # as a null: the model's `any_class` if it has one, and else 0


def null_of(model: Any, null: Any) -> Any:
    """The null to use. For a model of classes, 0 is a class like any other."""
    if null is not MODELS_OWN:
        return null
    return next((layer.any_class for layer in layers(model) if hasattr(layer, "any_class")), 0)


def _like(condition: Any, parts: dict[str, Any], size: int) -> Any:
    """These parts in the condition's own container, so that a TensorDict stays one."""
    if hasattr(condition, "batch_size"):
        return type(condition)(parts, batch_size=[size])
    return parts


def spread_null(null: Any, condition: Any, size: int) -> Any:
    """The null for each of `size` items, with the condition's structure, shapes and types."""
    if hasattr(condition, "keys"):
        keys = list(condition.keys())
        nulls = null if hasattr(null, "keys") else dict.fromkeys(keys, null)
        if set(nulls.keys()) != set(keys):
            raise InputError(f"null has the keys {list(nulls.keys())}, and the condition {keys}")
        parts = {key: spread_null(nulls[key], condition[key], size) for key in keys}
        return _like(condition, parts, size)
    if not isinstance(condition, Tensor):
        kind = type(condition).__name__
        raise InputError(f"a condition is a tensor or a mapping of tensors, not {kind}")
    shape = tuple(condition.shape)
    if shape[:1] != (size,):
        raise InputError(f"a condition of shape {shape} for {size} items")
    try:
        given = null if isinstance(null, Tensor) else torch.as_tensor(null, dtype=torch.float64)
        cast = given.to(condition.dtype)
        spread = cast.to(condition.device, non_blocking=condition.is_cuda).expand(shape)
    except (RuntimeError, TypeError, ValueError) as error:
        what = f"of shape {tuple(null.shape)}" if hasattr(null, "shape") else repr(null)
        raise InputError(f"null {what} does not fit a condition of shape {shape}") from error
    # Rounding a real number is harmless, but a rounded label names another class.
    kept = cast.isinf() == given.isinf() if cast.is_floating_point() else cast == given
    if not kept.all():
        raise InputError(f"null {given[~kept][0]:g} does not fit a condition of {condition.dtype}")
    return spread


def join(first: Any, second: Any) -> Any:
    """Two batches of conditions as one."""
    if isinstance(first, Tensor):
        return torch.cat([first, second])
    parts = {key: join(value, second[key]) for key, value in first.items()}
    return _like(second, parts, 2 * len(second))


def ask_twice(
    model: Callable[..., Tensor], x: Tensor, t: Tensor, null: Any, condition: Any, options: Any
) -> tuple[Tensor, Tensor]:
    """The model's predictions for the null and for the condition.

    One batch of twice the size is quicker than two calls. It is used unless something that we
    cannot double may hold a value for each item: a further argument, or a wrapper inside.
    """
    condition = condition_for(model, condition)
    if condition is None:
        raise InputError("a guidance scale other than 1 needs a condition, and none was given")
    null = null_of(model, null)
    nulls = None if null is None else spread_null(null, condition, len(x))
    fixed_batch = any(getattr(layer, "fixed_batch", False) for layer in layers(model))
    if nulls is None or options or fixed_batch:
        return model(x, t, condition=nulls, **options), model(x, t, condition=condition, **options)
    both = model(torch.cat([x, x]), torch.cat([t, t]), condition=join(nulls, condition))
    return both[: len(x)], both[len(x) :]


def class_labels(labels: Any, size: int, classes: int) -> Tensor:
    """Labels [B] of any integer type as int64, if each names one of so many classes."""
    if not isinstance(labels, Tensor) or labels.shape != (size,):
        raise InputError(f"the classifier needs a condition: a tensor of {size} labels")
    whole = labels.long()
    if not ((whole == labels) & (whole >= 0) & (whole < classes)).all():
        raise InputError(f"the classifier's labels are whole numbers from 0 to {classes - 1}")
    return whole
