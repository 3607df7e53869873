# %% [markdown]
"""
# Faster solvers, and the likelihood

Every sampling step costs one run of the network, so we want few of them. Recall DDIM (denoising
diffusion implicit models), the sampler of Section 3.7 that adds no noise. With ever shorter steps,
its points follow the *probability flow*, the ordinary differential equation (ODE) of Section 3.8.
DDIM is the crudest way to solve it, and better ways need fewer steps. We write two, and one that
adds noise, and measure them. Run from data to noise, the same flow tells how likely a point is.

Notes: Section 3.12. Run the cells in order, or

```sh
python lecture_3/ode_solvers.py
```
"""

# %% 01. Setup
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import precise
from lecture_3.exact_denoiser import Model, exact_model, five_blobs, gaussian, log_density
from lecture_3.helpers import solver_figures as figures
from lecture_3.helpers.arguments import check_likelihood_inputs, check_walk
from lecture_3.helpers.gradients import on_rows, outside_inference_mode
from lecture_3.noise_schedulers import EDMNoiseScheduler, LinearGaussianNoiseScheduler
from lecture_3.sampling import (
    Denoise,
    Level,
    Solver,
    Step,
    ddim,
    ddpm,
    denoiser,
    levels,
    sample,
    walk,
)

if __name__ == "__main__":
    steps = Count(400, "solver steps for the likelihood", most=100_000, least=2)
    samples = Count(64, "points whose likelihood is computed", most=100_000)
    run = Run(lecture_parser("ode_solvers", "Solving the flow", steps, samples), flags="")

    # The scheduler of "Elucidating the Design Space of Diffusion-Based Generative Models" (EDM)
    # has a = 1 and sigma = t. Its grid of n steps, timesteps(n), is n + 1 times: n from 80 down to
    # 0.002, closer together at the low end, and then 0.
    edm = EDMNoiseScheduler()
    run.introduce()
    run.report({"sigma, on a grid of five steps": edm.timesteps(5)})
    run.remark(
        "With few steps each is a long leap, and a solver must guess what happens along it.",
        "Print edm.timesteps(20). At which end are the steps short?",
    )

# %% [markdown]
# ## A flow whose answer we know
#
# A DDIM step changes $x = a\,\hat x_0 + \sigma\,\hat\epsilon$ by changing $a$ and $\sigma$, while
# it holds the two estimates fixed. For very short steps that is the flow
#
# $$dx = \hat x_0\,da + \hat\epsilon\,d\sigma .$$
#
# Holding them fixed over a long step is *Euler's method*, and it errs, because the estimates change
# on the way. To see by how much, take data $N(m, s^2)$. Its noisy form has the mean $a m$ and the
# spread $\sqrt{a^2 s^2 + \sigma^2}$, and the exact flow keeps each point the same number of spreads
# from the mean.
#
# From `sampling.py` we take a `Level`, which holds $a$ and $\sigma$; `levels`, which finds one for
# each time; and `walk`, which takes a solver's step from each level to the next, and returns the
# last $x$.


# %% 02. The exact flow of a Gaussian
def gaussian_flow(x: Tensor, start: Level, end: Level, mean: float, std: float) -> Tensor:
    """Where the exact flow of N(mean, std^2) data takes x, from the level `start` to `end`."""
    spread_at_start = math.sqrt(start.a**2 * std**2 + start.sigma**2)
    spread_at_end = math.sqrt(end.a**2 * std**2 + end.sigma**2)
    spreads_from_mean = (x - start.a * mean) / spread_at_start
    return end.a * mean + spreads_from_mean * spread_at_end


if __name__ == "__main__":
    run.section("Data N(0, 1/4): x = 1, carried from sigma = 1 to 0.5 in two steps")
    split = denoiser(exact_model(gaussian(), edm), edm)  # (x, level) -> (x0, eps)
    two_steps = levels(edm, torch.tensor([1.0, 0.75, 0.5]))
    point = torch.ones(1, 1)
    exact_end = gaussian_flow(point, two_steps[0], two_steps[-1], mean=0.0, std=0.5).item()
    ddim_end = walk(split, point, two_steps, ddim).item()
    run.report({"DDIM, exact": [ddim_end, exact_end]})
    run.remark(
        "The model is perfect, and still DDIM overshoots. That error is the solver's alone.",
        "Halve the steps: use the times torch.linspace(1, 0.5, 5). What happens to the error?",
    )

# %% [markdown]
# ## Heun's method: look ahead
#
# Take a DDIM step as a trial, and ask the model again where it lands. A tilde marks these second
# estimates. Then go back, and take the step with the averages; $n$ marks the next level:
#
# $$x_n = x + (a_n - a)\,\frac{\hat x_0 + \tilde x_0}{2} +
# (\sigma_n - \sigma)\,\frac{\hat\epsilon + \tilde\epsilon}{2}.$$
#
# A solver is given a `Step`. It holds the state `step.x`, its level `step.now`, and the next level
# `step.to`. The model has already been asked once, and its estimates are `step.x0` and `step.eps`.


# %% 03. Heun
def heun(step: Step) -> Tensor:
    """The state at `step.to`, for one more evaluation: `step.denoise(x, level)` gives (x0, eps).

    The step may go towards less noise or towards more, and may start at pure noise, where a = 0.
    """
    now, to = step.now, step.to
    guess = ddim(step)  # [B, ...] where the trial step lands
    if to.sigma == 0:  # no model is defined there, so the last step is Euler's
        return guess
    # BEGIN SOLUTION
    x0_there, eps_there = step.denoise(guess, to)  # [B, ...] each
    mean_x0 = (step.x0 + x0_there) / 2  # [B, ...]
    mean_eps = (step.eps + eps_there) / 2  # [B, ...]
    return step.x + (to.a - now.a) * mean_x0 + (to.sigma - now.sigma) * mean_eps
    # END SOLUTION


if __name__ == "__main__":
    run.section("The same two steps, by Heun's method")
    heun_end = walk(split, point, two_steps, heun).item()
    run.report({"Heun, exact": [heun_end, exact_end]})

    fine = levels(edm, torch.linspace(1, 0.5, 50))  # the figure goes the same way in a single step
    curve = [gaussian_flow(point, fine[0], level, mean=0.0, std=0.5).item() for level in fine]
    leap = [fine[0], fine[-1]]
    ends = {
        "DDIM: the slope at the start": walk(split, point, leap, ddim).item(),
        "Heun: the mean of two slopes": walk(split, point, leap, heun).item(),
    }
    run.show("step", figures.one_step([level.sigma for level in fine], curve, ends))
    run.remark(
        "Four times closer than DDIM, for four runs of the model in place of two.",
        "Be fair, and give DDIM four steps in the cell above. Does it come as close as this?",
    )

# %% [markdown]
# ## Or look back
#
# Heun pays for a second estimate. But we already have a second estimate, from the previous step
# (marked $-$). Draw a line through the two, and follow it to the middle of the coming step. We
# measure the way in $\lambda = \log(a / \sigma)$, which is a level's `log_ratio`:
#
# $$\bar x_0 = \hat x_0 + \frac{\lambda_n - \lambda}{2\,(\lambda - \lambda_-)}\,
# (\hat x_0 - \hat x_0^-).$$


# %% 04. Extrapolating the estimate
def extrapolate(x0: Tensor, x0_before: Tensor, before: Level, now: Level, to: Level) -> Tensor:
    """The line through two estimates, as a function of `log_ratio`, midway from `now` to `to`."""
    # BEGIN SOLUTION
    behind = now.log_ratio - before.log_ratio  # the length of the last step
    ahead = to.log_ratio - now.log_ratio  # and of the coming one
    change = x0 - x0_before  # [B, ...] over the last step
    return x0 + ahead / (2 * behind) * change
    # END SOLUTION


if __name__ == "__main__":
    run.section("An estimate that went from 1 to 2, as sigma went from 4 to 2")
    halvings = levels(edm, torch.tensor([4.0, 2.0, 1.0]))  # before, now, to
    midway = extrapolate(torch.tensor(2.0), torch.tensor(1.0), *halvings)
    run.report({"midway to sigma = 1": midway})
    run.remark(
        "Each halving of sigma is an equal step in lambda. The last added 1, so half adds 0.5.",
        "Step to sigma = 0.5, which is twice as far in lambda. Foretell the result first.",
    )

# %% [markdown]
# ## DPM-Solver++ 2M
#
# Put $\bar x_0$ in place of $\hat x_0$, and take an ordinary DDIM step. That is DPM-Solver++ 2M:
# DPM stands for diffusion probabilistic model, 2 for second order, and M for multistep, since it
# remembers a step: `step.previous` holds the level before, and the $\hat x_0$ found there.
#
# The other step of Section 3.7 is DDPM's (denoising diffusion probabilistic models): a weighted sum
# of $\hat x_0$ and $x$, plus fresh noise. With $\bar x_0$ in that step, the solver is named after
# the stochastic differential equation (SDE) that it then solves.


# %% 05. Multistep solvers
def midpoint_estimate(step: Step) -> Tensor:
    """The estimate of x0 for the middle of this step, where there is a line to follow."""
    if step.previous is None:  # the first step has nothing to look back on
        return step.x0
    if step.to.sigma == 0 or step.to.a == 0:  # lambda is infinite there, so there is no middle
        return step.x0
    before, x0_before = step.previous
    return extrapolate(step.x0, x0_before, before, step.now, step.to)


def dpm_solver_2m(step: Step) -> Tensor:
    """A DDIM step with the midpoint's estimate."""
    x0 = midpoint_estimate(step)  # [B, ...]
    eps = step.now.noise_in(step.x, x0)  # [B, ...] the two must still add up to x
    return ddim(step._replace(x0=x0, eps=eps))  # _replace makes a copy with these fields changed


def dpm_solver_2m_sde(step: Step) -> Tensor:
    """A DDPM step with the midpoint's estimate."""
    x0 = midpoint_estimate(step)  # [B, ...]
    return ddpm(step._replace(x0=x0))  # DDPM does not read eps


SOLVERS: dict[str, Solver] = {  # by the names that later scripts' flags use
    "ddpm": ddpm,
    "ddim": ddim,
    "heun": heun,
    "2m": dpm_solver_2m,
    "2m-sde": dpm_solver_2m_sde,
}

if __name__ == "__main__":
    run.section("The same two steps, by 2M")
    multistep_end = walk(split, point, two_steps, dpm_solver_2m).item()
    run.report({"2M, exact": [multistep_end, exact_end]})
    run.remark(
        "Closer than DDIM at the same cost, though only its second step had a past to use.",
        "Walk two_steps[:2], a single step, with both. Why do they agree?",
    )

# %% [markdown]
# ## Orders, measured
#
# A solver has *order* $\nu$ if halving its steps' length divides its error by $2^\nu$. So
#
# $$\nu = \log_2 \frac{\text{error with } M \text{ steps}}{\text{error with } 2M \text{ steps}} .$$
#
# What we pay for is not steps but *evaluations*, or runs of the model, so the figure counts those.


# %% 06. Error against evaluations
def solver_error(solver: Solver, num_steps: int) -> float:
    """The error after so many steps down the EDM grid, on N(0.3, 1/4) data."""
    scheduler = EDMNoiseScheduler()
    model = exact_model(gaussian(mean=0.3, std=0.5), scheduler)
    grid = scheduler.timesteps(num_steps + 1, dtype=torch.float64)  # [num_steps + 2] ending in 0
    # Leave out the step to sigma = 0, which every solver takes as DDIM does.
    times = grid[:-1]  # [num_steps + 1]
    path = levels(scheduler, times)

    x = torch.tensor([[80.0]], dtype=torch.float64)  # a typical start, as sigma starts at 80
    found = sample(model, scheduler, x, times, solver)  # `walk`, from a model and times
    exact = gaussian_flow(x, path[0], path[-1], mean=0.3, std=0.5)
    return (found - exact).abs().item()


def measured_order(solver: Solver) -> float:
    """The order, from steps that are short enough for the rule to hold."""
    coarse = solver_error(solver, 128)
    fine = solver_error(solver, 256)
    return math.log2(coarse / fine)


if __name__ == "__main__":
    run.section("Order of convergence")
    for name, order in {"ddim": 1, "heun": 2, "2m": 2}.items():
        # The rule is exact only for endlessly short steps; 0.15 still tells order 1 from order 2.
        run.check(f"order of {name}", measured_order(SOLVERS[name]), order, tolerance=0.15)

    budgets = [16, 32, 64, 128, 256]  # evaluations
    errors = {
        "DDIM": [solver_error(ddim, budget) for budget in budgets],
        "Heun": [solver_error(heun, budget // 2) for budget in budgets],  # two for each step
        "DPM-Solver++ 2M": [solver_error(dpm_solver_2m, budget) for budget in budgets],
    }
    run.show("errors", figures.errors(budgets, errors))
    run.remark(
        "Twice the work halves DDIM's error, and quarters that of the other two.",
        "Add a budget of 8. Second order wins in the end, but does it win with long steps?",
    )

# %% [markdown]
# ## Judging a solver that adds noise
#
# Such a solver has no one right end point, so we ask whether its samples have the right variance.
# For Gaussian data every step is linear, so a sample is a weighted sum of independent standard
# noises: the one that it starts from, and one for each step. Its variance is the sum of the squared
# weights. To read off a weight, set that noise to 1 and all the others to 0.


# %% 07. The variance of the samples, exactly
def sampled_variance(solver: Solver, num_steps: int) -> float:
    """The variance after so many steps down the EDM grid, to 0, on N(0, 1/4) data."""
    scheduler = EDMNoiseScheduler()
    denoise = denoiser(exact_model(gaussian(std=0.5), scheduler), scheduler)
    path = levels(scheduler, scheduler.timesteps(num_steps, dtype=torch.float64))
    # A batch with one item for each noise. Draw i is 1 for item i, and 0 for the rest.
    draws = iter(torch.eye(num_steps + 1, dtype=torch.float64)[:, :, None])  # [B, 1] each
    x = math.sqrt(0.25 + path[0].sigma ** 2) * next(draws)  # [B, 1] the true spread at the start
    weights = walk(denoise, x, path, solver, noise=lambda: next(draws))  # [B, 1]
    return weights.square().sum().item()


if __name__ == "__main__":
    run.section("The variance of the samples after 10, 20, 40 and 80 steps; the data has 0.25")
    for name in ("ddim", "ddpm", "2m", "2m-sde"):
        variances = [sampled_variance(SOLVERS[name], count) for count in (10, 20, 40, 80)]
        run.report({f"variance by {name}": variances})
    run.remark(
        "DDIM and DDPM fall short of the variance. Looking back overshoots it, but soon by less.",
        "Take 5 steps. Is it still wise to follow a line through the last two estimates?",
    )

# %% [markdown]
# ## How a flow stretches space
#
# Now for the likelihood. Where a flow spreads points apart, their density falls. The rate at which
# a field $y(x)$ in $D$ dimensions swells a small volume is its *divergence*: how fast each output
# grows with its own input, added up.
#
# $$\nabla\!\cdot y = \sum_{i=1}^D \frac{\partial y_i}{\partial x_i} .$$
#
# The matrix of all $\partial y_i / \partial x_j$ is the *Jacobian*, and this sum is its *trace*.


# %% 08. Divergence
@torch.enable_grad()
def divergence(field: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The trace of the Jacobian of `field` at each row of x [B, D], exactly; the result is [B].

    Each row of the field depends on its own row of x alone. The result needs no gradient.
    """
    x = x.detach().requires_grad_()  # [B, D] have torch record what is computed from it
    y = field(x)  # [B, D]
    # BEGIN SOLUTION
    trace = x.new_zeros(len(x))  # [B]
    for i in range(x.shape[1]):
        # Rows do not affect each other, so the gradient of their sum holds each row's own.
        total = y[:, i].sum()
        gradient = torch.autograd.grad(total, x, retain_graph=True)[0]  # [B, D] dy_i / dx_j
        trace = trace + gradient[:, i]  # only j = i counts
    return trace
    # END SOLUTION


if __name__ == "__main__":
    run.section("The divergence of two fields, at the point (1, 2)")
    where = torch.tensor([[1.0, 2.0]])  # [1, 2]
    swelling = divergence(lambda x: 3 * x, where)  # [1]
    turning = divergence(lambda x: torch.stack([-x[:, 1], x[:, 0]], dim=1), where)  # [1]
    run.report({"y = 3 x, which swells": swelling[0], "y = (-x2, x1), which turns": turning[0]})
    run.remark(
        "Swelling at the rate 3 in two directions gives 6. Turning changes no volume, and gives 0.",
        "Work out the divergence of x**2 at this point, and then ask for it.",
    )

# %% [markdown]
# ## The likelihood, in three terms
#
# How likely is a point $x$ under the model? Carry it along the flow up to the noise, whose density
# we know, and count how the flow changed volume on the way. The notes derive
#
# $$\log p_\text{start}(x_\text{start})
# = \underbrace{\log N(x_\text{end};\ 0,\ \sigma_\text{end}^2 I)}
# _{\text{prior}} +
# \underbrace{D \log\frac{\sigma_\text{end}}{\sigma_\text{start}}}_{\text{growth}} +
# \underbrace{\int a\ \nabla\!\cdot\hat x_0\ d\lambda}_{\text{correction}} .$$
#
# The *prior* is the density where the point arrives. The *growth* is how volume would swell if it
# all grew as $\sigma$ does. But the part of $x$ that the model takes for data does not grow so, and
# the *correction* takes that back: it is negative, since $\lambda$ falls on the way up.
#
# We know the point only at the levels of a path, each one Heun step from the last. So we take the
# integral by the *trapezoidal rule*: a step adds its change in $\lambda$, times the mean of what
# stands under the integral at its two ends.


# %% 09. The three terms
def correction_rate(denoise: Denoise, x: Tensor, level: Level) -> Tensor:
    """What stands under the integral, at the points x [B, D]: a times the divergence of x0, [B]."""

    def estimate_x0(x: Tensor) -> Tensor:
        x0, _ = denoise(x, level)
        return x0

    return level.a * divergence(estimate_x0, x)


def likelihood_terms(
    denoise: Denoise, x: Tensor, path: Sequence[Level]
) -> tuple[Tensor, float, Tensor]:
    """The prior [B], the growth and the correction [B] of x [B, D], along a path up to noise.

    x stands at the first level. `walk` with `heun` moves it, and `correction_rate` is what to
    integrate over `log_ratio`. The path has two levels or more, each with a > 0 and sigma > 0.
    The results need no gradient.
    """
    # BEGIN SOLUTION
    start, end = path[0], path[-1]
    D = x.shape[1]

    rates = [correction_rate(denoise, x, start)]  # a [B] for each level
    for now, to in pairwise(path):
        x = walk(denoise, x, [now, to], heun)  # [B, D] one step towards the noise
        rates.append(correction_rate(denoise, x, to))
    lambdas = x.new_tensor([level.log_ratio for level in path])  # [levels]

    prior = torch.distributions.Normal(0.0, end.sigma).log_prob(x).sum(dim=1)  # [B]
    growth = D * math.log(end.sigma / start.sigma)
    correction = torch.trapezoid(torch.stack(rates), lambdas, dim=0)  # [B] the area under the rates
    return prior, growth, correction
    # END SOLUTION


if __name__ == "__main__":
    run.section("The point x = 0.5 of N(0, 1/4) data, in 100 levels")
    upwards = levels(edm, edm.timesteps(100)[:-1].flip(0))  # from sigma = 0.002 to 80
    terms = [float(term) for term in likelihood_terms(split, torch.tensor([[0.5]]), upwards)]
    run.report({"prior, growth, correction": terms, "their sum": sum(terms)})
    run.remark(
        "Three large terms nearly cancel, and leave about the normal formula's -0.7258.",
        "Move the point to 1.5. Which of the three notices that it is less likely?",
    )

# %% [markdown]
# ## The likelihood of any model
#
# `log_likelihood` adds the three terms, for data of any shape. We try it on two kinds of data whose
# density we know. The prior is right only if the last level drowns the data, so the blobs, which
# are wider than our Gaussian, go up to a larger $\sigma$.


# %% 10. Log-likelihood
@outside_inference_mode()  # a divergence needs gradients, even if the caller has them switched off
def log_likelihood(
    model: Model,
    scheduler: LinearGaussianNoiseScheduler,
    x: Tensor,
    num_steps: int,
    prediction_type: str = "x0",
    condition: Any = None,
) -> Tensor:
    """log p [B] of each item of x [B, ...], at the grid's lowest noise level.

    `prediction_type` says what the model returns, such as "epsilon" for the noise. A `condition`,
    such as a class label, goes to the model, and the result is then log p(x | condition).
    An item of D numbers costs D gradients a step.
    """
    check_likelihood_inputs(model, scheduler, x, num_steps, prediction_type)
    rows = x.reshape(len(x), -1).to(precise(x.dtype))  # [B, D] flattened, in float32 at least
    row_model = on_rows(model, x, condition)  # it gives rows the shape of x, and asks the model
    denoise = denoiser(row_model, scheduler, prediction_type)

    downwards = levels(scheduler, scheduler.timesteps(num_steps, dtype=torch.float64))
    # Lambda is infinite at clean data and at pure noise, so we stop short of both.
    path = [level for level in reversed(downwards) if level.sigma > 0 and level.a > 0]
    check_walk(path)
    prior, growth, correction = likelihood_terms(denoise, rows, path)
    return prior + growth + correction


def gaussian_likelihood(x: float, num_steps: int = 2000) -> float:
    """log p(x) of N(0, 1/4) data, by the flow. It takes that many steps to get four decimals."""
    scheduler = EDMNoiseScheduler()
    model = exact_model(gaussian(), scheduler)
    point = torch.tensor([[x]], dtype=torch.float64)  # [1, 1]
    return log_likelihood(model, scheduler, point, num_steps).item()


if __name__ == "__main__":
    run.section("Likelihood by the flow")
    by_formula = -0.5 - math.log(0.5 * math.sqrt(2 * math.pi))  # one deviation from the mean
    run.check("log p(0.5) for N(0, 1/4)", gaussian_likelihood(0.5), by_formula, tolerance=5e-5)

    blobs = five_blobs()
    wide = EDMNoiseScheduler(sigma_max=800)
    points = blobs.sample(run.args.samples).double()  # [B, 2]
    by_flow = log_likelihood(exact_model(blobs, wide), wide, points, run.args.steps)  # [B]
    gap = (by_flow - log_density(blobs, points)).abs().mean()
    run.require("mean gap in log p, five blobs", gap, most=0.01)  # a density right to 1%
    run.remark(
        "From a denoiser alone we have the density itself, and not only samples of it.",
        "Lower sigma_max to 5. No number of steps closes the gap now: which term is wrong?",
    )
    run.finish()
