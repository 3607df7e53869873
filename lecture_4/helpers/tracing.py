"""Watching a batch pass through a network."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

Shape = list[int]


def _trace(network: nn.Module, *inputs: Tensor) -> tuple[dict[str, tuple[Shape, Shape]], Shape]:
    """What enters and leaves each part, in the order in which they run; and the output's shape."""
    shapes = {}

    def record(name: str, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
        shapes[name] = list(given[0].shape), list(output.shape)

    parts: dict[str, nn.Module] = {}
    for name, child in network.named_children():
        if isinstance(child, nn.ModuleList):
            parts |= {f"{name}[{number}]": part for number, part in enumerate(child)}
        else:
            parts[name] = child
    hooks = [part.register_forward_hook(partial(record, name)) for name, part in parts.items()]
    try:
        with torch.no_grad():
            output = network(*inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return shapes, list(output.shape)


def shapes_of_a_pass(network: nn.Module, *inputs: Tensor) -> dict[str, str]:
    """A row for each of the network's parts: the shape that enters it, and the one that leaves."""
    shapes, _ = _trace(network, *inputs)
    return {name: f"{enters!s:<16} -> {leaves}" for name, (enters, leaves) in shapes.items()}


def shapes_of_the_images(network: nn.Module, *inputs: Tensor) -> dict[str, Shape]:
    """The shape of the images as they go in, after each part that returns images, and at last."""
    shapes, output = _trace(network, *inputs)
    after = {f"after {name}": leaves for name, (_, leaves) in shapes.items() if len(leaves) == 4}
    return {"input": list(inputs[0].shape), **after, "output": output}


def inputs_of(layer: nn.Module, work: Callable[[], object]) -> tuple[Tensor, ...]:
    """What the layer is first given while `work` runs."""
    calls: list[tuple[Tensor, ...]] = []
    with layer.register_forward_pre_hook(lambda _, given: calls.append(given)):
        work()
    return calls[0]
