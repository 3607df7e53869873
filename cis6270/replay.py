"""Gradients on a GPU without Python in the way: a CUDA graph, recorded once and then replayed.

A small network's step is hundreds of tiny kernels, and launching each takes longer than running it.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

REHEARSALS = 2  # plain calls before the recording, in which CUDA's libraries set themselves up


class Replay:
    """Calls to `backward`, which leaves fresh gradients in `model` and returns their loss.

    A replay runs kernels, and no Python. So `backward` must do the same on every call, but for what
    it draws from the GPU's generator. One that draws from the CPU's generator is never recorded.
    """

    def __init__(self, backward: Callable[[], Tensor], model: nn.Module) -> None:
        self.backward, self.weights = backward, list(model.parameters())
        self.stream = torch.cuda.Stream(self.weights[0].device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.rehearsals = 0

    def __call__(self) -> Tensor:
        with torch.cuda.device(self.stream.device):
            if self.rehearsals < REHEARSALS:
                return self._rehearse()
            if self.graph is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=self.stream):
                    self.loss = self.backward()
                self.graph, self.gradients = graph, [weight.grad for weight in self.weights]
            self.graph.replay()  # it writes into the very tensors of the recording
        for weight, gradient in zip(self.weights, self.gradients, strict=True):
            weight.grad = gradient
        return self.loss.clone()

    def _rehearse(self) -> Tensor:
        usual, before = torch.cuda.current_stream(), torch.get_rng_state()
        self.stream.wait_stream(usual)
        with torch.cuda.stream(self.stream):
            loss = self.backward()
        usual.wait_stream(self.stream)
        if torch.equal(before, torch.get_rng_state()):
            self.rehearsals += 1
        return loss.clone()
