# %% [markdown]
"""
# Stochastic differential equations

Section 3.7 had two samplers. DDPM adds noise at every step and DDIM adds none, yet both arrive at
the data. Why? Let the steps grow ever finer, and each sampler becomes a differential equation. We
can then ask how it moves a whole cloud of points, and find a family of samplers that all move the
cloud in the same way.

As in Section 3.3, time runs from clean data at t = 0 to noise at t = 1. A noisy point is
a x0 + sigma eps, its density is p_t, and the *score* is the gradient of log p_t. Everything here
happens on a line, with the exact score, so that we can draw density against time.

In shapes, B counts the points, D their coordinates (here 1), N the steps, and G a grid's places.

Notes: Section 3.8. Run the cells in order, or

```sh
python lecture_3/sde.py
```
"""

# %% 01. Setup
import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from cis6270.runner import Count, Run, lecture_parser
from lecture_3.exact_denoiser import Mixture, gaussian, log_density, mixture_score, posterior_mean
from lecture_3.forward_diffusion import continuous_signal, noising_rate
from lecture_3.helpers import sde_figures as figures
from lecture_3.helpers.sde_checks import gap_in_law, require_stable, require_steps
from lecture_3.sampling import Level, Step, ddim


def two_blobs() -> Mixture:
    """0.3 N(-2, 1/4) + 0.7 N(1, 1/4), on the line."""
    weights = torch.tensor([0.3, 0.7], dtype=torch.float64)
    means = torch.tensor([[-2.0], [1.0]], dtype=torch.float64)
    stds = torch.tensor([0.5, 0.5], dtype=torch.float64)
    return Mixture(weights, means, stds)


def sizes(t: float) -> tuple[float, float]:
    """a and sigma at the time t, on the variance-preserving curve, where a^2 + sigma^2 = 1."""
    a = continuous_signal(t).item()  # a_t of Section 3.3, which falls from 1 to nearly 0
    return a, math.sqrt(1 - a**2)


def density(data: Mixture, x: Tensor, t: float) -> Tensor:
    """The exact p_t at the points x [B, D]: [B]."""
    a, sigma = sizes(t)
    return log_density(data, x, a, sigma).exp()


if __name__ == "__main__":
    steps = Count(400, "Euler-Maruyama steps", most=2000)
    samples = Count(4000, "paths", least=2, most=10_000)
    title = "From single paths to whole clouds"
    run = Run(lecture_parser("sde", title, steps, samples), flags="")

    data = two_blobs()
    N = run.args.steps
    B = run.args.samples
    run.introduce()
    run.report({"weights of the blobs": data.weights, "their centres": data.means[:, 0]})
    run.remark(
        "The blobs are unequal, so that a sampler can get their shares wrong.",
        'Once you have seen it all, write flags="--steps 20" here. Which sampler suffers most?',
    )

# %% [markdown]
# ## Brownian motion
#
# Cut one unit of time into $N$ steps of length $h = 1 / N$, and add fresh noise $h^c z$ at each.
# Variances of independent noises add, so the end has the variance $N h^{2c} = h^{2c - 1}$. As the
# steps shrink, that vanishes if $c > 1/2$ and explodes if $c < 1/2$. Only the square root leaves a
# limit, which is called *Brownian motion*:
#
# $$W_{t + h} = W_t + \sqrt h\ z, \qquad W_t \sim N(0, t) .$$


# %% 02. A random walk
def random_walk(num_steps: int, count: int, power: float = 0.5) -> Tensor:
    """`count` walks from 0, over one unit of time, with steps h^power z: [N + 1, B]."""
    h = 1 / num_steps
    z = torch.randn(num_steps, count)  # [N, B] fresh for every step of every walk
    moves = h**power * z  # [N, B]
    start = torch.zeros(1, count)  # [1, B]
    return torch.cat([start, moves]).cumsum(dim=0)


if __name__ == "__main__":
    run.section("The variance at t = 1, after 4, 40 and 400 steps")
    counts = [4, 40, 400]
    variances = {}
    for name, power in {"h": 1.0, "sqrt(h)": 0.5, "1": 0.0}.items():
        variances[name] = [random_walk(n, 4000, power)[-1].var().item() for n in counts]
        run.report({f"steps of size {name}": variances[name]})
    # The variance of 4000 draws errs by about sqrt(2 / 4000) = 0.022. We allow five times that.
    run.check("variance of W at t = 1", variances["sqrt(h)"][-1], 1.0, tolerance=0.11)
    run.show("brownian", figures.brownian(random_walk(400, 20), counts, variances))
    run.remark(
        "Only steps of size sqrt(h) give an answer that does not depend on how many we take.",
        "Add up the squares of one walk's moves. Why is the sum nearly 1 for every walk?",
    )

# %% [markdown]
# ## Euler-Maruyama
#
# A *stochastic differential equation* (SDE) adds a steady push, the *drift* $f$, to Brownian motion
# of strength $g$. It stands for the limit of small steps, and taking those steps is the
# *Euler-Maruyama method*:
#
# $$dx = f(x, t)\,dt + g(t)\,dW, \qquad x_n = x + f(x, t)\,(t_n - t) + g(t)\sqrt{|t_n - t|}\ z .$$
#
# With $g = 0$ it is Euler's method for an ordinary differential equation (ODE). Time may also run
# backwards: the push then changes sign, but the noise is as large as ever. Both $f$ and $g$ are
# taken where a step starts, and each step draws fresh standard noise $z$ for every coordinate.

# %% 03. The solver
Field = Callable[[Tensor, float], Tensor]  # an arrow [B, D] for the points x [B, D] at the time t
Strength = Callable[[float], float]  # g(t)


def euler_maruyama(drift: Field, strength: Strength, x: Tensor, times: list[float]) -> Tensor:
    """Carry x [B, D] through the N + 1 `times`, and return every state: [N + 1, B, D].

    The first state is x itself. N may be 0. Each step may rise or fall, by any length, even 0.
    `drift(x, t)` is f, and `strength(t)` is g.
    """
    # BEGIN SOLUTION
    states = [x]
    for t, t_next in pairwise(times):
        dt = t_next - t  # negative when time runs backwards
        push = drift(x, t) * dt  # [B, D]
        z = torch.randn_like(x)  # [B, D]
        kick = strength(t) * math.sqrt(abs(dt)) * z  # [B, D]
        x = x + push + kick
        states.append(x)
    return torch.stack(states)
    # END SOLUTION


def even_times(start: float, end: float, num_steps: int) -> list[float]:
    """The N + 1 times of N equal steps."""
    require_steps(num_steps)
    return torch.linspace(start, end, num_steps + 1, dtype=torch.float64).tolist()


if __name__ == "__main__":
    run.section("dx = -x dt, from x = 1 to the time 1, with no noise")
    decay = euler_maruyama(lambda x, t: -x, lambda t: 0.0, torch.ones(1, 1), even_times(0, 1, 100))
    run.check("100 steps, against 1 / e", decay[-1].item(), math.exp(-1), tolerance=0.002)
    run.remark(
        "Without noise this is Euler's method, and it misses by a little.",
        "Take 1000 steps. By what factor does the miss shrink?",
    )

# %% [markdown]
# ## The forward process is an SDE
#
# Noise replaces signal at the rate $\beta(t) = 0.1 + 19.9\,t$, which is `noising_rate(t)`. A
# forward step is $\sqrt{1 - \beta h}\ x + \sqrt{\beta h}\ z$, and for a small $h$ the first root is
# about $1 - \beta h / 2$. That is an Euler-Maruyama step of
#
# $$dx = -\tfrac12 \beta(t)\,x\,dt + \sqrt{\beta(t)}\ dW .$$
#
# Does a cloud of such paths follow the law $p_t$? Pick a place, and compare the share of the points
# that lie to its left with the share that should. `gap_in_law(points, data, a, sigma)` is the
# largest such gap over all places, for the data noised to that level. Without `a` and `sigma`, it
# compares with the clean data.


# %% 04. The forward SDE
def forward_drift(x: Tensor, t: float) -> Tensor:
    """f(x, t), a pull towards 0: [B, D]."""
    return -noising_rate(t) * x / 2


def forward_strength(t: float) -> float:
    """g(t)."""
    return math.sqrt(noising_rate(t))


if __name__ == "__main__":
    run.section("The two blobs, noised by the SDE until t = 0.3")
    early = even_times(0, 0.3, N)
    noised = euler_maruyama(forward_drift, forward_strength, data.sample(B), early)  # [N + 1, B, 1]
    # Chance almost never makes a gap of 2.5 / sqrt(B). We allow 0.01 more for the steps' length.
    allowed = 2.5 / math.sqrt(B) + 0.01
    a, sigma = sizes(0.3)
    run.require("gap from p_t, forward", gap_in_law(noised[-1], data, a, sigma), most=allowed)
    whole = even_times(0, 1, N)
    a_few = euler_maruyama(forward_drift, forward_strength, data.sample(12), whole)
    run.show("forward", figures.forward(partial(density, data), whole, a_few))
    run.remark(
        "Each path is erratic, but the cloud has just the density that one jump would give it.",
        "Make forward_drift return 0 * x. How wide is the cloud at t = 1?",
    )

# %% [markdown]
# ## The Fokker-Planck equation
#
# We can move the density itself, with no paths and no random numbers. Probability flows past each
# place at a rate $\Phi$, the *flux*. The drift carries it along, and the noise spreads it from
# where there is more to where there is less. A place gains what flows in, less what flows out:
#
# $$\Phi = f\,p_t - \tfrac12 g^2\,\frac{\partial p_t}{\partial x}, \qquad
# \frac{\partial p_t}{\partial t} = -\frac{\partial \Phi}{\partial x} .$$
#
# On a grid, we keep $p_t$ in cells and work out $\Phi$ at the walls between them.


# %% 05. The density on a grid
def fokker_planck(
    data: Mixture, end: float, places: int = 701, num_steps: int = 20_000
) -> tuple[Tensor, Tensor]:
    """A grid from -7 to 7, and p_t on it at the time `end`: [G] each."""
    x = torch.linspace(-7, 7, places, dtype=torch.float64)  # [G] beyond 7 there is almost nothing
    dx = 14 / (places - 1)
    walls = (x[1:] + x[:-1]) / 2  # [G - 1]
    sealed = x.new_zeros(1)  # nothing flows through the two outer walls
    p = density(data, x[:, None], 0.0)  # [G] the clean data's
    # The grid is stable only if beta h <= dx^2 at every step, where h = end / num_steps.
    largest_beta = noising_rate(end)
    require_stable(float(largest_beta), end, num_steps, dx)
    for t, t_next in pairwise(even_times(0, end, num_steps)):
        middle = (t + t_next) / 2  # beta there is its average over the step
        carried = forward_drift(walls, middle) * (p[1:] + p[:-1]) / 2  # [G - 1] f p
        slope = (p[1:] - p[:-1]) / dx  # [G - 1]
        flux = carried - forward_strength(middle) ** 2 / 2 * slope  # [G - 1] Phi
        net_outflow = flux.diff(prepend=sealed, append=sealed)  # [G] right wall's less left wall's
        p = p - (t_next - t) * net_outflow / dx
    return x, p


if __name__ == "__main__":
    run.section("The density at t = 0.3, on a grid of 701 places")
    grid, on_grid = fokker_planck(data, 0.3)  # [701] each
    exact = density(data, grid[:, None], 0.3)  # [701]
    run.check("density at x = 0", on_grid[350], exact[350], tolerance=2e-5, places=6)
    run.check("largest gap in the density", (on_grid - exact).abs().max(), 0.0, tolerance=1e-4)
    run.check("total probability", on_grid.sum() * 0.02, 1.0, tolerance=1e-9)  # dx is 0.02
    picture = figures.three_ways(partial(density, data), 0.3, grid, on_grid, noised[-1])
    run.show("fokker_planck", picture)
    run.remark(
        "Random paths, the grid and the formula are three ways to one density.",
        "Ask for fokker_planck(data, 1.0, num_steps=60_000). Which density has it become?",
    )

# %% [markdown]
# ## The averaged velocity
#
# Here is another cloud with the density $p_t$: one particle for each pair $(x_0, \epsilon)$, at
# $a_t x_0 + \sigma_t \epsilon$. Its velocity $V = a' x_0 + \sigma' \epsilon$ needs its $x_0$, which
# a sampler does not know. So give every particle at $x$ the average of those that are there:
#
# $$u(x, t) = E[V \mid x_t = x] = a'\,\hat x_0 + \sigma'\,\hat\epsilon
# = -\tfrac12 \beta\,\big(x + \nabla \log p_t(x)\big) .$$
#
# The flux $p_t u$ is unchanged by the averaging, so the density is too: both clouds obey the
# *continuity equation* $\partial_t p_t = -\nabla \cdot (p_t u)$. The ODE $dx/dt = u$ is called the
# *probability flow*.
#
# A prime marks a derivative in time. The hats are the exact denoiser's estimates: the averages of
# $x_0$ and of $\epsilon$ over the pairs at $x$.


# %% 06. The probability flow
def score(data: Mixture, x: Tensor, t: float) -> Tensor:
    """The exact score of p_t, [B, D]. In practice a network stands here."""
    a, sigma = sizes(t)
    return mixture_score(data, x, a, sigma)


def flow_velocity(data: Mixture, x: Tensor, t: float) -> Tensor:
    """u(x, t), from the score: [B, D]."""
    return -noising_rate(t) / 2 * (x + score(data, x, t))


def rates(t: float) -> tuple[float, float]:
    """a' and sigma', at a time t > 0."""
    a, sigma = sizes(t)
    beta = float(noising_rate(t))
    a_rate = -beta * a / 2  # since log a is minus half the integral of beta
    sigma_rate = -a * a_rate / sigma  # since a^2 + sigma^2 does not change
    return a_rate, sigma_rate


if __name__ == "__main__":
    run.section("400,000 pairs, and those that are near x = 0 at t = 0.3")
    x0 = data.sample(400_000)  # [400000, 1]
    eps = torch.randn_like(x0)  # [400000, 1]
    a, sigma = sizes(0.3)
    a_rate, sigma_rate = rates(0.3)
    near = (a * x0 + sigma * eps).abs() < 0.05  # [400000, 1] true for about 12,000
    V = (a_rate * x0 + sigma_rate * eps)[near]  # their velocities
    u = flow_velocity(data, torch.zeros(1, 1), 0.3).item()
    run.report({"deviation of their velocities": V.std()})
    # The mean of 12,000 velocities of deviation 3.3 errs by about 0.03. We allow five times that.
    run.check("their mean velocity, against u", V.mean(), u, tolerance=0.15)

    early = even_times(0, 0.3, N)
    flowed = euler_maruyama(partial(flow_velocity, data), lambda t: 0.0, x0[:B], early)
    run.require("gap from p_t, flow", gap_in_law(flowed[-1], data, a, sigma), most=allowed)

    # For the picture, follow 24 pairs to t = 1. Each keeps its own x0 and eps all the way.
    whole = even_times(0, 1, N)
    positions = []
    for t in whole:
        a_t, sigma_t = sizes(t)
        positions.append(a_t * x0[:24] + sigma_t * eps[:24])  # [24, 1]
    pairs = torch.stack(positions)  # [N + 1, 24, 1]
    flow = euler_maruyama(partial(flow_velocity, data), lambda t: 0.0, x0[:24], whole)
    run.show("averaged", figures.averaged(partial(density, data), whole, pairs, flow))
    run.remark(
        "The pairs at one place disagree widely, yet their mean velocity moves the cloud rightly.",
        "Look near x = 2 instead. Why do the pairs there agree better?",
    )

# %% [markdown]
# ## DDIM is Euler's method
#
# The flow is $dx = \hat x_0\,da + \hat\epsilon\,d\sigma$. Hold both estimates still for one step,
# and let $a$ and $\sigma$ change by their true amounts:
#
# $$x_n = x + (a_n - a)\,\hat x_0 + (\sigma_n - \sigma)\,\hat\epsilon
# = a_n \hat x_0 + \sigma_n \hat\epsilon .$$
#
# That is DDIM's step. So over a short step, DDIM should move at the velocity $u$.
#
# We test that on the very `ddim` of Section 3.7. There a `Level` holds one pair $(a, \sigma)$, and
# a `Step` holds all that any sampler might need to go from the level `now` to the level `to`.


# %% 07. DDIM's velocity
def ddim_step(data: Mixture, x: Tensor, t: float, t_next: float, eta: float = 0.0) -> Tensor:
    """One step of the `ddim` of `sampling.py`, with the exact denoiser: [B, D].

    eta is the amount of fresh noise: none at 0, and DDPM's at 1.
    """

    def denoise(x: Tensor, level: Level) -> tuple[Tensor, Tensor]:
        x0 = posterior_mean(data, x, level.a, level.sigma)  # [B, D] E[x0 | x]
        eps = (x - level.a * x0) / level.sigma  # [B, D] the noise that goes with that x0
        return x0, eps

    now = Level(*sizes(t))
    to = Level(*sizes(t_next))
    x0, eps = denoise(x, now)
    step = Step(
        x=x,
        x0=x0,
        eps=eps,
        now=now,
        to=to,
        noise=lambda: torch.randn_like(x),  # draws a fresh z, which ddim needs only if eta > 0
        denoise=denoise,  # for solvers that ask the denoiser again, which ddim never does
    )
    return ddim(step, eta)  # at eta = 0, the formula above: to.a * x0 + to.sigma * eps


if __name__ == "__main__":
    run.section("One short DDIM step back from x = 0 at t = 0.3")
    point = torch.zeros(1, 1, dtype=torch.float64)
    h = 1e-5
    speed = (point - ddim_step(data, point, 0.3, 0.3 - h)) / h  # [1, 1]
    run.check("DDIM's velocity, against u", speed.item(), u, tolerance=1e-3)
    run.remark(
        "DDIM follows the probability flow, which is why it needs no noise.",
        "Take h = 0.01, and then 0.1. How does the gap grow with h?",
    )

# %% [markdown]
# ## Back in time, with as much noise as you like
#
# Noise spreads a cloud, and a push along the score gathers it. In the right proportion they cancel:
# that is Langevin dynamics, which leaves $p_t$ as it is. So we may add any amount $\eta$ of it to
# the flow. With time running backwards, so that $dt$ is negative,
#
# $$dx = \Big[-\tfrac12 \beta x - \tfrac12 (1 + \eta^2)\,\beta\,\nabla \log p_t(x)\Big]\,dt +
# \eta \sqrt\beta\ dW .$$
#
# At $\eta = 0$ this is the flow. At $\eta = 1$ it is the *time reversal* of the forward SDE, and
# the limit of DDPM.


# %% 08. From the ODE to the SDE
def reverse_drift(data: Mixture, eta: float, x: Tensor, t: float) -> Tensor:
    """The drift that goes with the noise eta g(t), when time runs backwards: [B, D]."""
    share_of_score = (1 + eta**2) / 2  # a half for the flow, and the rest to undo the noise
    return forward_drift(x, t) - share_of_score * noising_rate(t) * score(data, x, t)


def reverse(data: Mixture, eta: float, x: Tensor, times: list[float]) -> Tensor:
    """Carry x [B, D] through the falling `times`, and return every state: [N + 1, B, D]."""
    drift = partial(reverse_drift, data, eta)
    return euler_maruyama(drift, lambda t: eta * forward_strength(t), x, times)


if __name__ == "__main__":
    run.section("From the same noise to the two blobs, in three ways")
    back = even_times(1, 0, N)
    noise = torch.randn(B, 1, dtype=torch.float64)  # [B, 1] p_t at t = 1 is nearly N(0, 1)
    walks = {}
    for eta in (0, 1, 2):
        walks[eta] = reverse(data, eta, noise, back)  # [N + 1, B, 1]
        gap = gap_in_law(walks[eta][-1], data)
        run.require(f"gap from the data, eta = {eta}", gap, most=allowed)
    run.show("family", figures.family(partial(density, data), back, walks))
    run.remark(
        "The paths could hardly differ more, and all three clouds end as the data.",
        "Put forward_drift in the place of reverse's drift. Why does that not undo the noising?",
    )

# %% [markdown]
# ## Noise forgets errors
#
# If every $\eta$ is right, why choose? Because they differ once something is wrong. Take data
# $N(\mu, s^2)$, whose noisy variance is $v_t = a^2 s^2 + \sigma^2$, and start at the time $t$ from
# a wrong Gaussian. At time 0 the error in the mean has been multiplied by
#
# $$\frac{s}{\sqrt{v_t}}\ \rho^{\eta^2}, \qquad \rho = \frac{a s}{\sqrt{v_t}} < 1,$$
#
# and the error in the variance by the square of that. The first factor only rescales the error with
# the cloud. The second forgets it.


# %% 09. A wrong start
def noisy_variance(t: float, s: float = 0.5) -> float:
    """v_t, for Gaussian data of deviation s."""
    a, sigma = sizes(t)
    return (a * s) ** 2 + sigma**2


def after_wrong_start(
    eta: float, t: float = 0.3, mu: float = 1.0, s: float = 0.5
) -> tuple[float, float]:
    """The exact final mean and variance for data N(mu, s^2), from N(0, 1) at the time t."""
    a, _ = sizes(t)
    v = noisy_variance(t, s)
    rho = a * s / math.sqrt(v)  # the correlation of x_0 and x_t
    factor = s / math.sqrt(v) * rho ** (eta**2)
    mean_error = 0 - a * mu  # at the start
    variance_error = 1 - v
    return mu + factor * mean_error, s**2 + factor**2 * variance_error


if __name__ == "__main__":
    run.section("Data N(1, 1/4), started wrongly from N(0, 1) at t = 0.3")
    one_blob = gaussian(mean=1.0, std=0.5)
    late = even_times(0.3, 0, N)
    for eta in (0, 1, 2):
        walks[eta] = reverse(one_blob, eta, noise, late)  # [N + 1, B, 1]
        mean, variance = after_wrong_start(eta)
        run.report({f"exact mean and variance, eta = {eta}": [mean, variance]}, places=6)
        foretold = gaussian(mean=mean, std=math.sqrt(variance))
        gap = gap_in_law(walks[eta][-1], foretold)
        run.require(f"gap from that law, eta = {eta}", gap, most=allowed)
    run.show("forgetting", figures.forgetting(partial(density, one_blob), late, walks))
    run.remark(
        "The flow carries its wrong start to the end. With eta = 2 hardly a trace is left.",
        "Print after_wrong_start(0, t=1). Why does the usual start do so little harm?",
    )

# %% [markdown]
# ## The price of noise
#
# More noise needs a stronger push to undo it, and a strong push needs short steps. For Gaussian
# data $N(0, s^2)$ the drift is a multiple of $x$, say $\kappa x$. So a step of length $h$ back in
# time multiplies $x$ by $1 - \kappa h$ and adds noise. We can follow the variance $v$ exactly, with
# no random numbers:
#
# $$v \leftarrow (1 - \kappa h)^2\,v + \eta^2 g^2 h .$$


# %% 10. Long steps
def stepped_variance(eta: float, num_steps: int, s: float = 0.5) -> float:
    """The exact variance after so many steps from the true law at t = 1. It should be s^2."""
    data = gaussian(mean=0.0, std=s)
    one = torch.ones(1, 1, dtype=torch.float64)
    variance = noisy_variance(1.0, s)
    for t, t_next in pairwise(even_times(1, 0, num_steps)):
        h = t - t_next
        kappa = reverse_drift(data, eta, one, t).item()  # at x = 1, the drift kappa x is kappa
        multiplier = 1 - kappa * h
        variance = multiplier**2 * variance + h * (eta * forward_strength(t)) ** 2
    return variance


if __name__ == "__main__":
    run.section("The final variance after 10, 40 and 160 steps, which should be 0.25")
    for eta in (0, 1, 2):
        run.report({f"variance, eta = {eta}": [stepped_variance(eta, n) for n in (10, 40, 160)]})
    run.remark(
        "With a right start and few steps, much noise does harm.",
        "Print stepped_variance(4, 40). What is the multiplier of the first step?",
    )

# %% [markdown]
# ## A mistake: half the score
#
# The flow has $\tfrac12 \beta$ before the score, and the reverse SDE has $\beta$. Take the flow's
# drift with the SDE's noise, and nothing undoes that noise. For Gaussian data, from the true law at
# $t = 1$, the final variance is not $s^2$ but
#
# $$s^2\,\Big(1 + B(1) + \log\frac{v_1}{s^2}\Big), \qquad B(1) = -2 \log a_1 .$$
#
# Here $B(t)$ is the integral of $\beta$ from 0 to $t$, and not the number of points.


# %% 11. The flow's drift with the SDE's noise
def half_score_variance(s: float = 0.5) -> float:
    """The exact final variance of the mistaken sampler, for Gaussian data of deviation s."""
    a, _ = sizes(1.0)
    integral = -2 * math.log(a)  # B(1), the integral of beta from 0 to 1
    return s**2 * (1 + integral + math.log(noisy_variance(1.0, s) / s**2))


if __name__ == "__main__":
    run.section("Data N(1, 1/4), sampled with half the score")
    mu = 1.0  # the data's mean
    a, _ = sizes(t=1.0)
    start = a * mu + math.sqrt(noisy_variance(t=1.0)) * noise  # [B, 1] the true law at t = 1
    right = reverse(one_blob, 1, start, back)  # [N + 1, B, 1]
    wrong = euler_maruyama(partial(flow_velocity, one_blob), forward_strength, start, back)
    run.report({"variance: whole score, half score": [right[-1].var(), wrong[-1].var()]})
    run.report({"exact variance, half score": half_score_variance()}, places=5)
    foretold = gaussian(mean=mu, std=math.sqrt(half_score_variance()))
    run.require("gap from that law, half score", gap_in_law(wrong[-1], foretold), most=allowed)
    run.show("half_score", figures.half_score(partial(density, one_blob), back, right, wrong))
    run.remark(
        "The mean is right and nothing overflows, but the variance is twelve times too large.",
        "Make the opposite mistake: the drift of eta = 1, and no noise. Where do the points go?",
    )
    run.finish()
