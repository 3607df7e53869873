# %% [markdown]
"""
# Noise schedulers

We have a loss and a sampler. Both took a scheduler on trust, which said how fast the clean data x0
shrinks and the standard Gaussian noise eps grows. Papers differ in that, and in what they ask a
network to predict. Both differences are smaller than they look. Here we build five schedulers, and
one converter between five kinds of prediction.

Notes: Section 3.10. Run the cells in order, or

```sh
python lecture_3/noise_schedulers.py
```
"""

# %% 01. Setup
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from cis6270.console import InputError
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import per_item
from lecture_3.forward_diffusion import integrated_rate, linear_betas, noise_tables, noising_rate
from lecture_3.helpers import scheduler_checks as require
from lecture_3.helpers import scheduler_figures as figures
from lecture_3.helpers.arguments import require_solvable
from lecture_3.helpers.times import (
    cast_grid,
    continuous_dtype,
    discrete_dtype,
    look_up,
    slope,
    takes_times,
    times_for,
)

Field = Callable[[Tensor, Tensor], Tensor]  # a function of a batch x [B, ...] and its times t [B]
Scalar = Tensor | float  # one number for the whole batch, or one for each item

if __name__ == "__main__":
    steps = Count(20, "levels in each sampling grid", most=1000)
    samples = Count(4096, "draws on which the converter is checked")
    run = Run(lecture_parser("noise_schedulers", "Five paths to noise", steps, samples), flags="")
    run.introduce()
    run.remark(
        "Nothing is trained here: every number comes from a formula.",
        'Write flags="--steps 8" in this cell, for coarser grids in the figure of cell 10.',
    )

# %% [markdown]
# ## A path is two curves
#
# At time $t$ the signal has the size $a(t)$ and the noise has the size $\sigma(t)$:
#
# $$x = a(t)\,x_0 + \sigma(t)\,\epsilon .$$
#
# We call such a pair of curves a *path*. Time 0 is clean data, so $a(0) = 1$ and $\sigma(0) = 0$.
# After that any two curves will do, as long as the noise gains on the signal: $\sigma / a$ must
# rise. The simplest are two straight lines, $a = 1 - t$ and $\sigma = t$.


# %% 02. A path is two curves
def straight_path(t: Tensor) -> tuple[Tensor, Tensor]:
    """a and sigma at the times t, from 0 to 1."""
    a = 1 - t  # the signal fades
    sigma = t  # as the noise grows
    return a, sigma


if __name__ == "__main__":
    run.section("The point x0 = 2 on a straight path, with the noise eps = -1")
    t = torch.tensor([0.0, 0.25, 0.5, 0.75, 1.0])  # [5]
    a, sigma = straight_path(t)  # [5] each
    x0 = torch.tensor(2.0)
    eps = torch.tensor(-1.0)
    x = a * x0 + sigma * eps  # [5] the same point and the same noise, at five times
    run.report({"t": t, "a": a, "sigma": sigma, "x": x})
    run.remark(
        "x starts at the data, 2, and ends at the noise, -1. Lecture 5's flows take this path.",
        "Make sigma = t**2. Are the two ends still the same? And the middle?",
    )

# %% [markdown]
# ## A scheduler is a path with a grid
#
# The sampler of Section 3.7 walks from pure noise back to time 0, with a call of the network at
# each stop. The list of its stops is a *grid*. A path and a grid make a *scheduler*.
#
# So each scheduler below writes three methods: `alpha` (which returns $a$), `sigma`, and
# `timesteps` (the grid). What follows from those three is written once, in this class:
#
# - The loss of Section 3.5 picks times (`sample_time`), noises the data (`add_noise`), and weighs
#   the squared error in $x_0$ (`loss_weight`). At a fixed $x$, an error in $x_0$ is $a/\sigma$
#   times as large in $\epsilon$. So the weight $a^2/\sigma^2$ measures the error in the noise.
# - Sampling starts from $\sigma\epsilon$ (`init_latents`), since by then the signal is negligible.
#
# You can read past `device` and all that has `dtype` in its name, which choose where and how
# numbers are stored, and past `require`, which refuses bad arguments. `@takes_times` lets `t` be a
# number or a list, and `per_item` shapes one number for each item to fit a batch.


# %% 03. What every scheduler shares
class LinearGaussianNoiseScheduler(ABC):
    """x = alpha(t) x0 + sigma(t) eps. A new path defines `alpha`, `sigma` and `timesteps`."""

    discrete = False  # whether time counts whole steps, which a model is then given as integers

    @abstractmethod
    def alpha(self, t: Tensor) -> Tensor:
        """a(t), the size of the signal."""

    @abstractmethod
    def sigma(self, t: Tensor) -> Tensor:
        """sigma(t), the size of the noise."""

    @abstractmethod
    def timesteps(self, num_steps: int, *, device: Any = None, dtype: Any = None) -> Tensor:
        """The grid: `num_steps` falling times, then 0."""

    def curves(self, t: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """a and sigma at the times t [B], shaped to multiply the batch x [B, ...]."""
        t = times_for(t, x)  # the same times, as floats at least as precise as x
        a = per_item(self.alpha(t), x)  # [B, 1, ..., 1]
        sigma = per_item(self.sigma(t), x)  # [B, 1, ..., 1]
        return a, sigma

    def sample_time(self, N: int, *, device: Any = None, dtype: Any = None) -> Tensor:
        """N random times to train on, uniform over the span of a fine grid: [N]."""
        grid = self.timesteps(1000, dtype=torch.float64)
        latest = grid[0].item()
        earliest = grid[-2].item()  # grid[-1] is 0, where there is no noise to learn from
        u = torch.rand(N, device=device, dtype=continuous_dtype(dtype))  # [N] from 0 to 1
        return earliest + (latest - earliest) * u

    def add_noise(self, x0: Tensor, time: Tensor) -> Tensor:
        """The batch x0 [B, ...], with each item noised to its own `time` [B]."""
        require.data_and_time(x0, time)
        a, sigma = self.curves(time, x0)
        eps = torch.randn_like(x0)  # [B, ...]
        x = a * x0 + sigma * eps  # [B, ...]
        return x.to(x0.dtype)

    @takes_times
    def loss_weight(self, t: Tensor) -> Tensor:
        """a^2 / sigma^2, the signal-to-noise ratio."""
        return (self.alpha(t) / self.sigma(t)) ** 2

    def init_latents(
        self, spatial_shape: Sequence[int], tN: Tensor, *, device: Any = None, dtype: Any = None
    ) -> Tensor:
        """Where sampling starts: pure noise [B, *spatial_shape], as large as at times tN [B]."""
        tN = require.starting_times(tN)
        shape = (len(tN), *spatial_shape)
        eps = torch.randn(shape, device=device or tN.device, dtype=continuous_dtype(dtype))
        _, sigma = self.curves(tN, eps)
        return sigma.to(eps) * eps

    # The last four methods belong to cells 11 to 14. Skip them until then.

    @takes_times
    def rates(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The derivatives in time, a'(t) and sigma'(t)."""
        return slope(self.alpha, t), slope(self.sigma, t)  # by autograd, so exact up to rounding

    def score_to_x0(self, score: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        x0, _ = convert(score, x_t, t, self, "score")
        return x0

    def x0_to_score(self, x0: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        _, eps = convert(x0, x_t, t, self, "x0")
        _, sigma = self.curves(t, x_t)
        return -eps / sigma

    def get_denoiser(
        self,
        *,
        score_predictor: Field | None = None,
        x0_predictor: Field | None = None,
        denoising_type: str = "ode",
    ) -> Field:
        """`drift` as a function of x and t. Despite the name it gives dx/dt, not a clean image."""
        predictor, kind = require.one_predictor(score_predictor, x0_predictor, denoising_type)
        return partial(drift, self, predictor, kind, denoising_type)


def fractions(num_steps: int) -> Tensor:
    """How far along a grid each stop is: `num_steps` even points from 0 to 1, in float64."""
    require.grid_length(num_steps)
    return torch.linspace(0, 1, num_steps, dtype=torch.float64)


def end_at_zero(times: Tensor, device: Any = None, dtype: Any = None) -> Tensor:
    """Finish a grid with time 0, the clean data."""
    grid = torch.cat([times, times.new_zeros(1)])
    return cast_grid(grid, dtype).to(device)  # the same times, in the type that was asked for


if __name__ == "__main__":
    run.section("The makings of a grid")
    u = fractions(4)  # [4]
    run.report({"fractions of the way": u})
    run.report({"a grid from t = 1 to 0.1, then 0": end_at_zero(1 - 0.9 * u)})
    run.remark(
        "A grid of four steps has five times: a network is called at all but the last.",
        "Replace u by u.sqrt() in the grid. At which end do the stops crowd?",
    )

# %% [markdown]
# ## Variance preserving (VP)
#
# This is the continuous curve of `forward_diffusion.py`, with its two numbers made settings. The
# signal's share of the variance, $a^2$, decays at the rate $\beta(t) = \beta_{\min} + \beta_d\,t$.
# So $a^2 = e^{-B}$, where $B(t)$ is the integral of that rate, and noise fills the rest:
#
# $$B(t) = \beta_{\min} t + \beta_d\,t^2 / 2, \qquad a = e^{-B/2}, \qquad
# \sigma = \sqrt{1 - a^2} = \sqrt{1 - e^{-B}} .$$
#
# Its grid is even in $t$.


# %% 04. VP
@dataclass
class VPNoiseScheduler(LinearGaussianNoiseScheduler):
    """The signal shrinks as the noise grows, so that a^2 + sigma^2 stays 1."""

    beta_min: float = 0.1  # the rate beta(t) at t = 0
    beta_d: float = 19.9  # how much it has risen by t = 1
    epsilon_s: float = 1e-3  # the last time before 0 (not a noise): one step of a thousand
    t_max: float = 1.0  # the first time

    @takes_times
    def _integral(self, t: Tensor) -> Tensor:
        return integrated_rate(t, self.beta_min, self.beta_d)  # B(t)

    def alpha(self, t: Tensor) -> Tensor:
        return torch.exp(-self._integral(t) / 2)

    def sigma(self, t: Tensor) -> Tensor:
        # expm1(z) is exp(z) - 1, worked out so that a tiny result keeps its digits.
        variance = -torch.expm1(-self._integral(t))  # 1 - exp(-B)
        return variance.sqrt()

    def timesteps(self, num_steps: int, *, device: Any = None, dtype: Any = None) -> Tensor:
        u = fractions(num_steps)  # [num_steps] from 0 to 1
        times = self.t_max + u * (self.epsilon_s - self.t_max)  # from t_max down to epsilon_s
        return end_at_zero(times, device, dtype)

    def __post_init__(self) -> None:
        require.vp_settings(self)


if __name__ == "__main__":
    run.section("VP")
    vp = VPNoiseScheduler()
    t = torch.tensor([1e-7, 0.01, 0.2068, 0.5, 1.0])  # [5]
    a = vp.alpha(t)  # [5]
    run.report({"VP: t": t, "VP: a": a, "VP: sigma": vp.sigma(t)})
    run.report({"VP: sigma, as plain sqrt(1 - a^2)": (1 - a**2).sqrt()})
    run.remark(
        "The two sigmas agree, except at the tiny first time: there the plain one rounds to 0.",
        "Make it VPNoiseScheduler(beta_d=5). How much signal is then left at t = 1?",
    )

# %% [markdown]
# ## Variance exploding (VE)
#
# Why shrink the signal at all? We can leave it alone, and drown it:
#
# $$a = 1, \qquad \sigma = \sqrt t .$$
#
# The noise must then end far larger than the data. To cross so wide a range, each step of the grid
# divides $\sigma$ by the same factor. At the fraction $\tau$ of the way (`u` in code),
#
# $$\sigma = \sigma_{\max} \left(\frac{\sigma_{\min}}{\sigma_{\max}}\right)^\tau .$$


# %% 05. VE
@dataclass
class VENoiseScheduler(LinearGaussianNoiseScheduler):
    """The signal stays, and time is the variance of the noise."""

    sigma_min: float = 0.02  # 1% of a pixel's range, from -1 to 1
    sigma_max: float = 100.0  # enough to drown data of size 1

    @takes_times
    def alpha(self, t: Tensor) -> Tensor:
        return torch.ones_like(t)

    @takes_times
    def sigma(self, t: Tensor) -> Tensor:
        return t.sqrt()

    def _time_at(self, u: Tensor) -> Tensor:
        """The time at the fraction u of the way from sigma_max to sigma_min."""
        sigma = self.sigma_max * (self.sigma_min / self.sigma_max) ** u
        return sigma**2

    def timesteps(self, num_steps: int, *, device: Any = None, dtype: Any = None) -> Tensor:
        times = self._time_at(fractions(num_steps))  # [num_steps]
        return end_at_zero(times, device, dtype)

    def sample_time(self, N: int, *, device: Any = None, dtype: Any = None) -> Tensor:
        """Train evenly along the grid. Times uniform in t would nearly all be very noisy."""
        # u is uniform with or without the "1 -". With it a larger draw is a later time, as for VP.
        u = 1 - torch.rand(N, device=device, dtype=continuous_dtype(dtype))  # [N]
        return self._time_at(u)

    def __post_init__(self) -> None:
        require.ve_settings(self)


if __name__ == "__main__":
    run.section("VE, on a grid of 5 steps")
    ve = VENoiseScheduler()
    t = ve.timesteps(5)  # [6]
    run.report({"VE: t": t, "VE: a": ve.alpha(t), "VE: sigma": ve.sigma(t)})
    run.remark(
        "Each sigma is 8.4 times smaller than the one before, until the last jump to 0.",
        "Ask for 9 steps. What is the factor now?",
    )

# %% [markdown]
# ## A grid between even and geometric
#
# Even steps in $\sigma$ would spend nearly all of a grid on heavy noise. Karras et al. (2022) take
# even steps in its $\rho$-th root, so that one number, $\rho$, says how much low noise is favoured:
#
# $$\sigma = \Big(\sigma_{\max}^{1/\rho} + \tau\big(\sigma_{\min}^{1/\rho} - \sigma_{\max}^{1/\rho}
# \big)\Big)^\rho .$$
#
# As before, $\tau$ is the fraction of the way, which is `u` in code.


# %% 06. The grid of Karras et al.
def karras_sigmas(u: Tensor, sigma_min: float, sigma_max: float, rho: float) -> Tensor:
    """Noise levels from sigma_max at u = 0 to sigma_min at u = 1, linear in sigma^(1 / rho).

    The result is shaped like u.
    """
    # BEGIN SOLUTION
    first = sigma_max ** (1 / rho)  # the root at u = 0
    last = sigma_min ** (1 / rho)  # and at u = 1
    root = first + u * (last - first)  # even steps between the two
    return root**rho
    # END SOLUTION


if __name__ == "__main__":
    run.section("Five noise levels from 80 to 0.002")
    for rho in (1, 3, 7):
        run.report({f"rho = {rho}": karras_sigmas(fractions(5), 0.002, 80.0, rho)})
    run.remark(
        "With rho = 1 the middle level is 40. With rho = 7 it is 2.5: low noise gets more steps.",
        "Add rho = 1000. Does each step now divide by about the same factor, as VE's do?",
    )

# %% [markdown]
# ## EDM
#
# The same paper, *Elucidating the Design Space of Diffusion-Based Generative Models* (EDM), lets
# time be the noise level itself:
#
# $$a = 1, \qquad \sigma = t .$$
#
# It trains mostly at middling levels, where there is most to learn: $\log\sigma$ is drawn from a
# Gaussian. Its loss weight is $1/\sigma^2 + 1/s^2$, where $s$ is the standard deviation of the
# data. Section 3.11 derives that weight.


# %% 07. EDM
@dataclass
class EDMNoiseScheduler(LinearGaussianNoiseScheduler):
    """The signal stays, and time is the size of the noise. The defaults are the paper's."""

    sigma_min: float = 0.002  # a quarter of one grey level, of 256 from -1 to 1
    sigma_max: float = 80.0  # enough to drown an image
    rho: float = 7.0  # how much the grid favours low noise, as in the last cell
    sigma_data: float = 0.5  # s: about the standard deviation of photographs in [-1, 1]
    P_mean: float = -1.2  # the mean of log sigma in training: the median sigma is 0.3
    P_std: float = 1.2  # and its standard deviation

    @takes_times
    def alpha(self, t: Tensor) -> Tensor:
        return torch.ones_like(t)

    @takes_times
    def sigma(self, t: Tensor) -> Tensor:
        return t

    def timesteps(self, num_steps: int, *, device: Any = None, dtype: Any = None) -> Tensor:
        u = fractions(num_steps)  # [num_steps] from 0 to 1
        sigmas = karras_sigmas(u, self.sigma_min, self.sigma_max, self.rho)  # [num_steps]
        return end_at_zero(sigmas, device, dtype)

    def sample_time(self, N: int, *, device: Any = None, dtype: Any = None) -> Tensor:
        z = torch.randn(N, device=device, dtype=continuous_dtype(dtype))  # [N]
        log_sigma = self.P_mean + self.P_std * z  # [N]
        return log_sigma.exp()

    @takes_times
    def loss_weight(self, t: Tensor) -> Tensor:
        return 1 / t**2 + 1 / self.sigma_data**2

    def __post_init__(self) -> None:
        require.edm_settings(self)


if __name__ == "__main__":
    run.section("EDM")
    edm = EDMNoiseScheduler()
    run.report({"EDM, 5 steps": edm.timesteps(5)})
    training_sigmas = edm.sample_time(10_000)  # [10000]
    percentiles = training_sigmas.quantile(torch.tensor([0.05, 0.5, 0.95]))  # [3]
    run.report({"training sigmas: 5%, median, 95%": percentiles})
    run.remark(
        "The grid runs from 80 to 0.002, yet nine tenths of training lies between 0.04 and 2.2.",
        "Make it EDMNoiseScheduler(P_mean=0). Where is the median now? Does the grid move?",
    )

# %% [markdown]
# ## The cosine schedule
#
# Now back to whole steps $k = 0, \dots, K$. Step $k$ replaces the share $\beta_k$ of the variance
# by noise. So the share that is still signal, $\bar\alpha_k = a_k^2$ (`abar` in code), falls as
#
# $$\bar\alpha_k = \bar\alpha_{k-1}\,(1 - \beta_k), \qquad \bar\alpha_0 = 1 .$$
#
# In the *linear schedule* of `forward_diffusion.py` the betas rise evenly. The signal's share then
# falls early, which leaves many steps with next to nothing to destroy. Nichol and Dhariwal (2021)
# choose a gentler fall first, $\bar\alpha_k = f(k) / f(0)$, and solve for the betas:
#
# $$f(k) = \cos^2\!\left(\frac{\pi}{2}\,\frac{k/K + 0.008}{1.008}\right), \qquad
# \beta_k = 1 - \frac{f(k)}{f(k - 1)} .$$
#
# The offset 0.008 keeps the first step from being vanishingly small. As $f(K) = 0$, the last beta
# would be 1 and leave no signal to divide by, so the betas are capped at 0.999.


# %% 08. The cosine schedule
def cosine_betas(num_steps: int) -> Tensor:
    """beta_k = 1 - f(k) / f(k - 1) for k = 1..K, capped at 0.999. K = `num_steps`.

    The result is [K]. Work in float64 throughout: neighbouring values of f share many digits.
    """
    # BEGIN SOLUTION
    u = fractions(num_steps + 1)  # [K + 1] k / K for k = 0..K
    angle = (u + 0.008) / 1.008 * math.pi / 2  # [K + 1] up to a quarter turn
    f = angle.cos() ** 2  # [K + 1]
    kept = f[1:] / f[:-1]  # [K] the share that step k keeps
    beta = 1 - kept  # [K]
    return beta.clamp(max=0.999)
    # END SOLUTION


if __name__ == "__main__":
    run.section("The share of signal, abar, along 1000 steps")
    k = torch.tensor([0, 250, 500, 750, 1000])  # [5]
    # noise_tables turns K betas into five rows for k = 0..K: beta, 1 - beta, abar, a and sigma.
    _, _, linear_abar, _, _ = noise_tables(linear_betas(1000))  # [1001]
    _, _, cosine_abar, _, _ = noise_tables(cosine_betas(1000))  # [1001]
    run.report({"k": k, "abar, linear": linear_abar[k], "abar, cosine": cosine_abar[k]})
    run.remark(
        "Halfway, the linear schedule has 8% of the signal's variance left, and the cosine 49%.",
        "Print cosine_betas(10). Which of its betas was capped?",
    )

# %% [markdown]
# ## Whole steps: DDPM
#
# A denoising diffusion probabilistic model (DDPM) counts time in whole steps, so its two curves
# are the last two rows of `noise_tables`, made from the linear betas or from the cosine ones:
#
# $$a(k) = \sqrt{\bar\alpha_k}, \qquad \sigma(k) = \sqrt{1 - \bar\alpha_k} .$$
#
# It trains on all $K$ steps alike. A sampler need not stop at each: the grid picks a few, evenly.


# %% 09. DDPM
class DDPMNoiseScheduler(LinearGaussianNoiseScheduler):
    """Time is a whole step k, from 0 to K = `num_steps`, and the curves are tables."""

    discrete = True

    def __init__(self, num_steps: int = 1000, schedule: str = "linear") -> None:
        self.num_steps = require.chain_length(num_steps, schedule)
        self.schedule = schedule
        make_betas = linear_betas if schedule == "linear" else cosine_betas
        tables = noise_tables(make_betas(self.num_steps))  # [5, K + 1] in float64
        # The rows are beta, 1 - beta, abar, a and sigma. Papers call 1 - beta "alpha" (it is not
        # our method `alpha`), and so abar, its cumulative product, goes by "alphas_cumprod".
        self.betas, _, self.alphas_cumprod, self._a, self._sigma = tables

    @takes_times
    def alpha(self, t: Tensor) -> Tensor:
        return look_up(self._a, t)  # self._a[t], refusing a t that is no whole step from 0 to K

    @takes_times
    def sigma(self, t: Tensor) -> Tensor:
        return look_up(self._sigma, t)

    def timesteps(self, num_steps: int, *, device: Any = None, dtype: Any = None) -> Tensor:
        """A grid of `num_steps` of the K steps, spread evenly from K down to 1."""
        K = self.num_steps
        require.discrete_grid_length(num_steps, most=K)
        above_first = torch.linspace(K - 1, 0, num_steps, dtype=torch.float64)  # [num_steps] k - 1
        k = 1 + above_first.round()  # [num_steps]
        return end_at_zero(k, device, discrete_dtype(dtype, K))

    def sample_time(self, N: int, *, device: Any = None, dtype: Any = None) -> Tensor:
        K = self.num_steps
        k = torch.randint(1, K + 1, (N,), device=device)  # [N] from 1 to K
        return k.to(discrete_dtype(dtype, K))

    def rates(self, t: Tensor) -> tuple[Tensor, Tensor]:
        raise ValueError("a discrete schedule has no derivative in time, and so no velocity")


if __name__ == "__main__":
    run.section("DDPM, with the linear schedule")
    ddpm = DDPMNoiseScheduler()
    k = ddpm.timesteps(4)  # [5]
    run.report({"DDPM, 4 steps": k, "DDPM: a": ddpm.alpha(k), "DDPM: sigma": ddpm.sigma(k)})
    run.remark(
        "Even steps in k are uneven in the signal: a gains 0.1 in the first, and 0.46 in the next.",
        'Make it DDPMNoiseScheduler(schedule="cosine"). Are the stops better spread?',
    )

# %% [markdown]
# ## Five schedulers, one problem
#
# How different are they really? Divide the noised data by $a$, which loses nothing:
#
# $$\frac{x}{a} = x_0 + \frac{\sigma}{a}\,\epsilon .$$
#
# So only the ratio $\sigma / a$ says how hard it is to find $x_0$. All paths pass through the same
# problems, and we can draw their grids on one axis. (The cosine schedule starts at far more noise
# than the others, since its last beta, 0.999, leaves almost no signal.)


# %% 10. The five side by side
def all_schedulers() -> dict[str, LinearGaussianNoiseScheduler]:
    """The five schedulers by name, each with its default settings."""
    return {
        "EDM": EDMNoiseScheduler(),
        "VP": VPNoiseScheduler(),
        "VE": VENoiseScheduler(),
        "DDPM linear": DDPMNoiseScheduler(),
        "DDPM cosine": DDPMNoiseScheduler(schedule="cosine"),
    }


if __name__ == "__main__":
    run.section("The grids")
    ratios = {}
    for name, path in all_schedulers().items():
        t = path.timesteps(run.args.steps)[:-1]  # [steps] without the final 0
        ratios[name] = path.sigma(t) / path.alpha(t)  # [steps]
    run.show("grids", figures.grids(ratios, data_size=0.5))  # the size that photographs have
    run.remark(
        "VP and the linear DDPM stop at nearly the same levels. EDM goes on to the lowest noise.",
        "Plot path.sigma(t) alone. Which three schedulers never pass 1?",
    )

# %% [markdown]
# ## Five things to predict
#
# A network sees $x$ and $t$. What should it answer? Papers ask for five different things, and each
# is a weighted sum of the data and the noise, $y = P\,x_0 + Q\,\epsilon$ (`p` and `q` in code):
#
# | kind | what it is | $P$ | $Q$ |
# |---|---|---|---|
# | `x0` | the clean data | $1$ | $0$ |
# | `epsilon` | the noise | $0$ | $1$ |
# | `score` | the direction in which $x$ grows more likely | $0$ | $-1/\sigma$ |
# | `v` | a blend of the noise and the data (not the velocity) | $-\sigma$ | $a$ |
# | `velocity` | $dx/dt$: how fast $x$ moves along its path | $a'$ | $\sigma'$ |
#
# A prime marks a derivative in time. A scheduler's method `rates` gives $a'$ and $\sigma'$.
#
# The score's target is the gradient in $x$ of the log-density with $x_0$ held fixed (Section 3.4):
#
# $$\nabla_x \log N(x;\ a x_0,\ \sigma^2) = \frac{a x_0 - x}{\sigma^2}
# = -\frac{\epsilon}{\sigma} .$$
#
# Why predict `v`? At $a = 0$, $x$ is all noise, so a guess of the noise says nothing of the data.
# At $\sigma = 0$, a guess of the data says nothing of the noise. But `v` leans towards whichever of
# the two is hidden, and so gives both at every time.
#
# Where $a = \cos\phi$ and $\sigma = \sin\phi$, `v` is $dx/d\phi$, and the velocity is $\phi'$ times
# that. On other paths the two need not even point the same way.

# %% 11. The table of predictions
PREDICTIONS = ("x0", "epsilon", "score", "v", "velocity")


def prediction_weights(
    kind: str, a: Scalar, sigma: Scalar, rates: Callable[[], Sequence[Scalar]]
) -> Sequence[Scalar]:
    """(p, q) for this kind of prediction.

    `rates()` gives (a', sigma'). It is a function so that only a velocity asks for them: a discrete
    schedule has none.
    """
    require_prediction(kind)
    require.some_signal(kind, a)
    if kind == "x0":
        return 1, 0
    if kind == "epsilon":
        return 0, 1
    if kind == "score":
        return 0, -1 / sigma
    if kind == "v":
        return -sigma, a
    return rates()  # the velocity


def require_prediction(kind: str) -> None:
    if kind not in PREDICTIONS:
        raise InputError(f"prediction_type is one of {', '.join(PREDICTIONS)}, not {kind!r}")


if __name__ == "__main__":
    run.section("The right answers for x0 = 2 and eps = -1, on the VP path at a = 0.8, sigma = 0.6")
    vp = VPNoiseScheduler()
    t = torch.tensor(0.2068206)  # the time of that level
    x0 = torch.tensor(2.0)
    eps = torch.tensor(-1.0)
    for kind in PREDICTIONS:
        p, q = prediction_weights(kind, vp.alpha(t), vp.sigma(t), partial(vp.rates, t))
        run.report({f"y, as {kind}": p * x0 + q * eps})
    run.remark(
        "Five different numbers describe one and the same noised point.",
        "Set t to 0.0001. Which two answers grow large as the noise vanishes?",
    )

# %% [markdown]
# ## From any prediction back to the data and the noise
#
# We know $x$, and the network gives us $y$. That makes two linear equations in two unknowns:
#
# $$x = a\,x_0 + \sigma\epsilon, \qquad y = P\,x_0 + Q\,\epsilon .$$
#
# In $Q x - \sigma y$ the noise cancels, and in $a y - P x$ the data does. So, with the determinant
# $\text{det} = a Q - \sigma P$,
#
# $$x_0 = \frac{Q x - \sigma y}{\text{det}}, \qquad
# \epsilon = \frac{a y - P x}{\text{det}}.$$


# %% 12. Two equations, two unknowns
def split_prediction(
    y: Tensor, x: Tensor, a: Scalar, sigma: Scalar, p: Scalar, q: Scalar
) -> tuple[Tensor, Tensor]:
    """The pair (x0, eps) that solves both x = a x0 + sigma eps and y = p x0 + q eps.

    Either a or sigma may be 0. Assume that the determinant is not: `convert` refuses those cases,
    such as a prediction of the noise at a = 0. y and x are [B, ...]. Each of the other four is a
    plain number, or a tensor [B, 1, ..., 1] with one for each item.
    """
    # BEGIN SOLUTION
    determinant = a * q - sigma * p
    x0 = (q * x - sigma * y) / determinant  # [B, ...] the data that y stands for
    eps = (a * y - p * x) / determinant  # [B, ...] and the noise
    return x0, eps
    # END SOLUTION


if __name__ == "__main__":
    run.section("At x = 1, a = 0.8 and sigma = 0.6, a network predicts v = -2")
    a = torch.tensor(0.8)
    sigma = torch.tensor(0.6)
    p, q = -sigma, a  # the table's row for v
    x = torch.tensor([1.0])
    y = torch.tensor([-2.0])
    x0, eps = split_prediction(y, x, a, sigma, p, q)
    run.report({"the x0 that it stands for": x0[0], "the eps that it stands for": eps[0]})
    run.remark(
        "The determinant is 0.64 + 0.36 = 1, so x0 = 0.8 * 1 + 0.6 * 2 = 2, as in the last cell.",
        "Predict the noise instead, with p, q = 0, 1 and y = -1. Then be wrong by 0.1 in y.",
    )

# %% [markdown]
# ## One converter
#
# `convert` joins the last two cells: it looks up $a$, $\sigma$, $P$ and $Q$, and solves. Every loss
# and sampler of the course can thus think in $(x_0, \epsilon)$, whatever its network predicts.
#
# To test it we write each prediction out by hand, without `prediction_weights`. The score is
# $(a x_0 - x) / \sigma^2$. For the velocity, differentiate the VP curves of cell 04, whose rate
# $\beta(t)$ is `noising_rate`. That gives $a' = -\beta a / 2$ and
# $\sigma' = \beta a^2 / (2\sigma)$. Since $a^2 = 1 - \sigma^2$,
#
# $$a' x_0 + \sigma'\epsilon = -\frac{\beta}{2} \Big(a x_0 + \sigma\epsilon -
# \frac{\epsilon}{\sigma}\Big) = -\frac{\beta}{2}\,(x + \text{score}) .$$


# %% 13. The converter
def convert(
    y: Tensor, x: Tensor, t: Tensor, scheduler: LinearGaussianNoiseScheduler, kind: str
) -> tuple[Tensor, Tensor]:
    """The (x0, eps) that a prediction y of this kind stands for, at x [B, ...] and times t [B]."""
    require.prediction_and_state(y, x)
    a, sigma, p, q = weights_at(t, x, scheduler, kind)
    require_solvable(kind, a * q - sigma * p)  # the determinant must be finite, and not 0
    return split_prediction(y, x, a, sigma, p, q)


def weights_at(t: Tensor, x: Tensor, path: LinearGaussianNoiseScheduler, kind: str) -> tuple:
    """(a, sigma, p, q) at the times t [B], shaped to multiply the batch x."""
    a, sigma = path.curves(t, x)  # [B, 1, ..., 1] each
    p, q = prediction_weights(kind, a, sigma, partial(rates_at, t, x, path))
    return a, sigma, p, q


def rates_at(t: Tensor, x: Tensor, path: LinearGaussianNoiseScheduler) -> tuple[Tensor, Tensor]:
    """(a', sigma') at the times t [B], shaped to multiply the batch x."""
    a_rate, sigma_rate = path.rates(times_for(t, x))  # [B] each
    return per_item(a_rate, x), per_item(sigma_rate, x)


if __name__ == "__main__":
    run.section("Five predictions, one meaning")
    vp = VPNoiseScheduler()
    t = vp.sample_time(run.args.samples, dtype=torch.float64)  # [B]
    x0, eps = torch.randn(2, run.args.samples).double()  # [B] each
    a, sigma = vp.curves(t, x0)  # [B] each
    x = a * x0 + sigma * eps  # [B]
    score = (a * x0 - x) / sigma**2  # [B]
    predictions = {
        "x0": x0,
        "epsilon": eps,
        "score": score,
        "v": a * eps - sigma * x0,
        "velocity": -noising_rate(t) / 2 * (x + score),
    }
    for kind, y in predictions.items():
        found_x0, found_eps = convert(y, x, t, vp, kind)  # [B] each
        x0_error = (found_x0 - x0).abs().max()
        eps_error = (found_eps - eps).abs().max()
        run.check(f"largest error in x0, from {kind}", x0_error, 0.0, tolerance=1e-10)
        run.check(f"largest error in eps, from {kind}", eps_error, 0.0, tolerance=1e-10)
    run.remark(
        "Every kind gives back the same data and the same noise, up to rounding.",
        "Flip the sign of the score in prediction_weights. Which checks miss?",
    )

# %% [markdown]
# ## Which way does a point move?
#
# Section 3.8 found an ordinary differential equation (ODE) that carries noise to data, the
# *probability flow*. It holds on any path, and `convert` supplies its two estimates:
#
# $$\frac{dx}{dt} = a'\,\hat x_0 + \sigma'\,\hat\epsilon .$$
#
# Put in $\hat x_0 = (x - \sigma\hat\epsilon) / a$, and the flow falls into two parts:
#
# $$\frac{dx}{dt} = \underbrace{\frac{a'}{a}\,x}_{\text{shrinking}} +
# \underbrace{b\,\hat\epsilon}_{\text{spreading}}, \qquad b = \sigma' - \frac{a'}{a}\,\sigma .$$
#
# A short step back, of length $h$, subtracts $h$ times this, and so removes some noise.
#
# A sampler may also shake its points, which lets them forget earlier errors. The Langevin step of
# `exact_denoiser.py` does that and leaves their density as it is: it adds $\delta$ times the score
# $-\hat\epsilon / \sigma$, and $\sqrt{2\delta}$ times fresh standard noise $z$. Choose its size to
# be $\delta = h\,b\,\sigma$. Then it subtracts $h\,b\,\hat\epsilon$ a second time, and the two
# steps together are
#
# $$x \leftarrow x - h \underbrace{\Big(\frac{a'}{a}\,x + 2\,b\,\hat\epsilon\Big)}_{\text{drift}} +
# \sqrt{2\,h\,b\,\sigma}\ z .$$
#
# That is a step of Section 3.8's reverse stochastic differential equation (SDE), on any path. Its
# *drift* is the part that is not random: the shrinking, and twice the spreading.


# %% 14. The drift
def drift(
    path: LinearGaussianNoiseScheduler,
    predictor: Field,
    kind: str,
    denoising_type: str,
    x: Tensor,
    t: Tensor,
) -> Tensor:
    """dx/dt [B, ...] of the "ode", or of the "sde" without its fresh noise."""
    x0, eps = convert(predictor(x, t), x, t, path, kind)  # [B, ...] each
    a_rate, sigma_rate = rates_at(t, x, path)  # [B, 1, ..., 1] each
    flow = a_rate * x0 + sigma_rate * eps  # [B, ...]
    if denoising_type == "ode":
        return flow

    a, _ = path.curves(t, x)
    require.finite_drift(a)
    shrinking = a_rate / a * x  # [B, ...]
    spreading = flow - shrinking  # [B, ...] b eps
    return shrinking + 2 * spreading


if __name__ == "__main__":
    run.section("On the EDM path at x = 5 and t = 6, if the data is surely 2")
    edm = EDMNoiseScheduler()
    x = torch.tensor([5.0])
    t = torch.tensor([6.0])
    for equation in ("ode", "sde"):
        dx_dt = edm.get_denoiser(
            x0_predictor=lambda x, t: torch.full_like(x, 2.0), denoising_type=equation
        )
        run.report({f"dx/dt of the {equation}": dx_dt(x, t)[0]})
    run.remark(
        "Six units of time backwards at the ODE's speed, 0.5, lead from 5 exactly to the data, 2.",
        "Start from x = -4. Does the ODE still aim at 2?",
    )

# %% [markdown]
# ## A scheduler of your own
#
# The easy way to a new scheduler is to subclass `LinearGaussianNoiseScheduler`, and write `alpha`,
# `sigma` and `timesteps`. Every loss and sampler then works with it.
#
# A process with no such curves can still be used, if it has the six methods that this `Protocol`
# lists. But `convert` needs the curves, so less is possible: the model must predict `x0` or the
# score, and a sampler can only follow the ODE, adding no noise. That is why `get_denoiser` needs no
# `denoising_type` here.


# %% 15. The general interface
@runtime_checkable
class NoiseScheduler(Protocol):
    """Anything with these methods is a scheduler; it need inherit from nothing."""

    # For training:
    def sample_time(self, N: int, *, device: Any = None, dtype: Any = None) -> Tensor: ...
    def add_noise(self, x0: Tensor, time: Tensor) -> Tensor: ...
    def loss_weight(self, t: Tensor) -> Tensor: ...

    # For sampling:
    def timesteps(self, num_steps: int, *, device: Any = None, dtype: Any = None) -> Tensor: ...
    def init_latents(self, spatial_shape: Sequence[int], tN: Tensor) -> Tensor: ...
    def get_denoiser(self, *, score_predictor: Any = None, x0_predictor: Any = None) -> Field: ...


if __name__ == "__main__":
    run.section("What counts as a scheduler?")
    candidates = {"EDMNoiseScheduler()": EDMNoiseScheduler(), "straight_path": straight_path}
    for name, candidate in candidates.items():
        run.report({f"is {name} one?": isinstance(candidate, NoiseScheduler)})
    run.remark(
        "The two bare curves of cell 02 lack the six methods. The class of cell 03 supplies them.",
        "Make the straight path a subclass of it, with a grid from t = 1, and call add_noise.",
    )
    run.finish()
