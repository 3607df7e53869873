"""The optimiser and precision with which the course's small networks train in under a minute."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

PRECISIONS = ("auto", "float32", "bfloat16")
MATRIX_LAYERS = nn.Linear, nn.Conv2d, nn.ConvTranspose2d


def orthogonalise(matrices: Tensor, iterations: int = 5) -> Tensor:
    """Push every singular value of [B, rows, columns] towards 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, iterations).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(iterations):  # the quintic of Jordan et al. (2024)
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def orthogonalise_each(matrices: Sequence[Tensor], iterations: int = 5) -> list[Tensor]:
    """`orthogonalise` for matrices of many shapes, in few batches.

    Rows and columns of zeros change nothing. So on an accelerator, where a call costs more than its
    arithmetic, all small matrices are padded to one shape.
    """
    batches = defaultdict(list)
    for index, matrix in enumerate(matrices):
        padded = not matrix.is_cpu and min(matrix.shape) <= 128 and max(matrix.shape) <= 1024
        batches[matrix.device, matrix.dtype, padded or matrix.shape].append(index)
    results = list(matrices)
    for indices in batches.values():
        tall = {i: matrices[i].shape[0] > matrices[i].shape[1] for i in indices}
        wide = [matrices[i].mT if tall[i] else matrices[i] for i in indices]
        rows, columns = map(max, zip(*(matrix.shape for matrix in wide), strict=True))
        batch = wide[0].new_zeros(len(wide), rows, columns)
        corners = [(n, slice(len(m)), slice(m.shape[1])) for n, m in enumerate(wide)]
        torch._foreach_copy_([batch[corner] for corner in corners], wide)
        batch = orthogonalise(batch, iterations)
        for i, corner in zip(indices, corners, strict=True):
            results[i] = batch[corner].mT if tall[i] else batch[corner]
    return results


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for hidden weight matrices, and AdamW for everything else.

    `torch.optim.Muon` takes neither convolution kernels nor biases. An update is scaled to
    AdamW's typical size, so one learning rate serves both.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        iterations: int = 5,
    ) -> None:
        layers = (m for m in model.modules() if isinstance(m, MATRIX_LAYERS))
        # A normalised layer computes its weight from other parameters, and those go to AdamW.
        weights = (dict(layer.named_parameters(recurse=False)).get("weight") for layer in layers)
        wide = (w for w in weights if w is not None and min(w.shape[:2]) >= 16)
        hidden = list(dict.fromkeys(wide))  # a weight that two layers share counts once
        rest = [p for p in model.parameters() if not any(p is weight for weight in hidden)]
        matrices = {"params": hidden, "trail": momentum, "iterations": iterations}
        groups: list[dict[str, Any]] = [matrices, {"params": rest}]
        super().__init__(groups, lr, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)

    def step(self, closure: Callable[[], Any] | None = None, steered: bool = False) -> Any:
        """One update. With `steered`, `steer` has been called on these gradients already."""
        loss = closure() if closure else None
        if not steered:
            self.steer()
        group, (weights, directions) = self.param_groups[0], self._with_gradients()
        if weights:
            with torch.no_grad():
                if group["weight_decay"]:
                    torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_sub_(weights, directions, alpha=group["lr"])
        for weight in weights:
            weight.grad = None  # so that AdamW passes over it
        super().step()
        return loss

    @torch.no_grad()
    def steer(self) -> None:
        """Turn each hidden matrix's gradient into its direction, whatever the learning rate."""
        group, (weights, gradients) = self.param_groups[0], self._with_gradients()
        if not weights:
            return
        trail = group.get("trail", 0.9)  # a saved state need not have these two
        iterations = group.get("iterations", 5)
        matrices = [gradient.flatten(1) for gradient in gradients]
        for weight, matrix in zip(weights, matrices, strict=True):
            if not self.state[weight]:
                self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(matrix))
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, matrices, 1 - trail)
        ahead = torch._foreach_lerp(matrices, momenta, trail)  # Nesterov's look-ahead
        for gradient, even in zip(gradients, orthogonalise_each(ahead, iterations), strict=True):
            torch.mul(even.view(gradient.shape), 0.2 * math.sqrt(max(even.shape)), out=gradient)

    def _with_gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        weights = [weight for weight in self.param_groups[0]["params"] if weight.grad is not None]
        return weights, [weight.grad for weight in weights]


def learning_rate_factor(step: int) -> float:
    """Warm up, hold, then fall as 1 / sqrt(step). It ignores a run's length, so runs extend."""
    return min((step + 1) / 20, 1.0, math.sqrt(300 / (step + 1)))


def is_mixed(device: torch.device, precision: str) -> bool:
    """Whether to use bfloat16. "auto" wants hardware for it: emulated, it is slower."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision is one of {', '.join(PRECISIONS)}, not {precision!r}")
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    wide = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def autocast(device: torch.device, precision: str = "auto") -> torch.autocast:
    """A context that runs networks in one of PRECISIONS."""
    return torch.autocast(device.type, torch.bfloat16, enabled=is_mixed(device, precision))
