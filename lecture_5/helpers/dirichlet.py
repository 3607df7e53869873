"""The speed of the Dirichlet flow for any number of letters, from a table."""

from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

CELLS = 2048  # of the table, even in sqrt(x): the speed bends most near 0


@cache
def _rule() -> tuple[Tensor, Tensor]:
    """Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(100)
    return torch.from_numpy((nodes + 1) / 2), torch.from_numpy(weights / 2)


@lru_cache(maxsize=256)
def _table(kappa: float, V: int) -> Tensor:
    """With f the density of the true letter's coordinate b, df/dkappa = f (log b - E log b).

    Its integral above x is the flow past x, and so is minus its integral below. We take the one
    whose integrand keeps its sign, so that nothing cancels.
    """
    u, weights = _rule()
    w, weights = u**2, 2 * u * weights  # which tames log w at 0
    x = (torch.linspace(0, 1, CELLS + 1, dtype=torch.float64) ** 2).clamp(min=1e-12)[:, None]
    ends = torch.tensor([kappa + 1, kappa + V], dtype=torch.float64).digamma()
    mean_log, b = ends[0] - ends[1], x + (1 - x) * w
    above = (b / x) ** kappa * (1 - w) ** (V - 2) * (b.log() - mean_log)
    below = x / (1 - x) * w**kappa * ((1 - x * w) / (1 - x)) ** (V - 2) * (mean_log - (x * w).log())
    return torch.where(x.log() > mean_log, above, below) @ weights


def dirichlet_speed(x: Tensor, kappa: float) -> Tensor:
    """C for each coordinate of the points x [..., V]."""
    table = _table(kappa, x.shape[-1]).to(x)
    place = x.clamp(0, 1).sqrt() * CELLS
    cell = place.long().clamp(max=CELLS - 1)
    return table[cell].lerp(table[cell + 1], place - cell)
