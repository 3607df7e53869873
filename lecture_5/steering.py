# %% [markdown]
"""
# Steering with particles

Section 5.4 pushed a sampler towards an observation with a gradient. The answers fitted, but came in
the wrong proportions, even with a perfect denoiser. Here is a method whose error we can make as
small as we like. Run many samples side by side, called *particles*. After each step, copy the
promising ones and drop the others. It needs no training and no gradient, only more samples.

We check it against an exact posterior, and then steer the image model.

In shapes, K counts the particles of one *group*, and G the groups. Groups never mix: each is one
run of the method, and gives one answer.

Notes: Section 5.9. Run the cells in order, or

```sh
python lecture_5/steering.py
```
"""

# %% 01. Setup
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cis6270.runner import Count, Run, lecture_parser
from lecture_3.exact_denoiser import Mixture, components, exact_model, log_density
from lecture_3.noise_schedulers import EDMNoiseScheduler
from lecture_3.ode_solvers import heun
from lecture_3.sampling import Denoise, Level, Solver, Step, ddpm, denoiser, levels, sample, walk
from lecture_4.guidance import classifier_guided
from lecture_4.helpers.image_drawing import images_at_once
from lecture_4.helpers.image_runs import add_checkpoint_flag
from lecture_4.image_diffusion import ImageModel, shared_model
from lecture_5.flow_maps import share_below, two_humps
from lecture_5.helpers import steering_figures as figures
from lecture_5.helpers.comparison import sheet_of_rows
from lecture_5.helpers.example_images import examples
from lecture_5.helpers.particles import asked_in_parts, check_particles
from lecture_5.helpers.training_data import add_data_flag, check_data_flag
from lecture_5.inverse_problems import keep_top, rms

if __name__ == "__main__":
    steps = Count(60, "sampling steps, for images", most=1000)
    samples = Count(64, "particles for each image", most=4096)
    parser = lecture_parser("steering", "Steering with particles", steps, samples)
    add_checkpoint_flag(parser)
    add_data_flag(parser)
    run = Run(parser, flags="")
    check_data_flag(run)
    run.introduce()
    run.remark(
        "Nothing new is trained. The last two cells use Lecture 4's image model.",
        'For a quick look, write flags="--steps 20 --samples 16" in this cell and run it again.',
    )

# %% [markdown]
# ## A posterior that we know
#
# The data are Section 5.8's two humps, $0.3\,N(-2, 1/4) + 0.7\,N(1, 1/4)$. We observe
# $y = x_0 + \tfrac12 z = -1$, and ask: did $x_0$ come from the left, $x_0 < -1/2$?
#
# An observation with Gaussian noise is just a noised point, at $\sigma = 1/2$. So Section 3.4 has
# the answer. Each hump's weight is multiplied by its density at $y$. Within a hump of mean $\mu$
# and deviation $s$, with $k = s^2 / (s^2 + \sigma^2)$,
#
# $$x_0 \mid y\ \sim\ N\big(\mu + k\,(y - \mu),\ k\,\sigma^2\big).$$
#
# The density of $y$ itself, $p(y)$, is called the *evidence*.

# %% 02. The exact answer
Y = torch.tensor([[-1.0]], dtype=torch.float64)  # [1, 1] the observation
NOISE = 0.5  # its deviation
EDGE = -0.5  # "the left" is below this


def humps_given(data: Mixture, x: Tensor, sigma: float) -> tuple[Tensor, Tensor, Tensor]:
    """The law of x0 given each x [B, 1]: weights [B, M], means [B, M] and deviations [M]."""
    log_terms, _ = components(data, x, 1.0, sigma)  # [B, M] log of weight times density
    k = data.stds**2 / (data.stds**2 + sigma**2)  # [M]
    mu = data.means[:, 0]  # [M]
    return log_terms.softmax(dim=1), mu + k * (x - mu), k.sqrt() * sigma


def exact_posterior() -> Mixture:
    weights, means, stds = humps_given(two_humps(), Y, NOISE)
    return Mixture(weights[0], means.T, stds)


def exact_evidence() -> float:
    return log_density(two_humps(), Y, sigma=NOISE).exp().item()


def chance_of_left(law: Mixture) -> float:
    return share_below(law, torch.tensor([[EDGE]]), t=0).item()


if __name__ == "__main__":
    run.section("Before and after seeing y = -1")
    posterior = exact_posterior()
    truth = chance_of_left(posterior)
    run.report({"P(left): before, after": [chance_of_left(two_humps()), truth]})
    run.report({"mean after": (posterior.weights @ posterior.means).item()})
    run.report({"evidence": exact_evidence()})
    run.remark(
        "The left hump is now the likely one, but the right one keeps a tenth.",
        "Move Y to -0.5, halfway. Why are the humps' weights then as they were before?",
    )

# %% [markdown]
# ## A look ahead, and its bias
#
# Halfway through sampling we have only a noisy $x$. How well will its $x_0$ fit $y$? Section 5.4
# pretended that $x_0$ is Gaussian about the denoiser's estimate, with a variance $\rho^2$. Then
#
# $$\log h = -\frac{\|y - P\hat x_0\|^2}{2\,(\text{noise}^2 + \rho^2)}, \qquad
# \rho^2 = \frac{s^2\sigma^2}{s^2 + \sigma^2},$$
#
# up to a constant. $P$ keeps the observed part, and $s$ is our doubt about a number of $x_0$. We
# call $h$ a **potential**: a guess at how promising a state is. At $\sigma = 0$ it is no guess, but
# the true likelihood.
#
# Guidance adds the gradient of $\log h$ to the score. Let us see what that gives here.

# %% 03. Guidance depends on the guess
LogPotential = Callable[[Tensor, float], Tensor]  # (estimates of x0 [B, ...], sigma) -> log h [B]
EDM = EDMNoiseScheduler()


def near(y: Tensor, noise: float, s: float, project: Callable = lambda x: x) -> LogPotential:
    """The potential above, for observations y [B or 1, ...]."""

    def log_h(x0: Tensor, sigma: float) -> Tensor:
        rho_squared = s**2 * sigma**2 / (s**2 + sigma**2)
        misfit = ((y - project(x0)) ** 2).flatten(1).sum(dim=1)  # [B]
        return -misfit / (2 * (noise**2 + rho_squared))

    return log_h


def guided_chance(log_h: LogPotential) -> float:
    """P(left) under the guided flow, from an even grid of noises with their normal chances."""
    prior = exact_model(two_humps(), EDM)

    def log_likelihood(x: Tensor, t: Tensor, _: Any) -> Tensor:
        return log_h(prior(x, t), t[0].item())  # all points are at one level

    guided = classifier_guided(prior, log_likelihood, EDM, scale=1)
    z = torch.linspace(-6, 6, 2401, dtype=torch.float64)[:, None]  # [2401, 1]
    ends = sample(guided, EDM, 80 * z, EDM.timesteps(100, dtype=z.dtype), heun)  # [2401, 1]
    chances = torch.softmax(-(z**2) / 2, dim=0)  # [2401, 1]
    return chances[ends < EDGE].sum().item()


if __name__ == "__main__":
    run.section("P(left) by guidance, with the exact denoiser")
    run.report({"the truth": truth}, places=5)
    run.report({"with rho = 0": guided_chance(near(Y, NOISE, s=1e-6))}, places=5)
    for s in (0.5, 1.0, 2.0):  # the first is a hump's own deviation
        run.report({f"with s = {s:g}": guided_chance(near(Y, NOISE, s))}, places=5)
    run.remark(
        "The right hump should have a tenth of the samples. Guidance gives it anything from none "
        "to a third, depending on a guess.",
        "Move Y to -0.2, and run both cells again. Is the lucky s still right?",
    )

# %% [markdown]
# ## Resampling
#
# Suppose that $K$ particles have the weights $w_1, \dots, w_K$, which sum to 1. *Resampling* makes
# $K$ new particles of equal weight, each a copy of an old one, so that particle $i$ has $K w_i$
# copies on average.
#
# Lay the weights end to end from 0 to 1, and lay a comb over them. Its teeth stand at
# $(u + j) / K$ for $j = 0, \dots, K - 1$, with one uniform number $u$. Each tooth copies the
# particle that it falls on. This is **systematic resampling**. It adds less noise than $K$ separate
# draws would: if the weights are equal, nobody is lost.


# %% 04. A comb
def systematic(log_weights: Tensor, u: Tensor) -> Tensor:
    """For each group, the particle that each tooth falls on: integers [G, K], from 0 to K - 1.

    The weights are the softmax of `log_weights` [G, K], which may be huge, or -inf. u is [G], in
    [0, 1). A particle's stretch includes its left end, but not its right one.
    """
    # BEGIN SOLUTION
    K = log_weights.shape[1]
    right_ends = log_weights.softmax(dim=1).cumsum(dim=1)  # [G, K]
    teeth = (u[:, None] + torch.arange(K, device=u.device)) / K  # [G, K]
    passed = torch.searchsorted(right_ends, teeth, right=True)  # [G, K] ends at or below a tooth
    return passed.clamp(max=K - 1)  # rounding can leave the last end just under 1
    # END SOLUTION


def resample(log_weights: Tensor) -> Tensor:
    """`systematic`, with a fresh u for each group."""
    return systematic(log_weights, torch.rand_like(log_weights[:, 0]))


if __name__ == "__main__":
    run.section("Four particles of weights 0.1, 0.6, 0.05 and 0.25")
    weights = torch.tensor([[0.1, 0.6, 0.05, 0.25]])
    for u in (0.2, 0.9):
        run.report({f"copied, at u = {u}": systematic(weights.log(), torch.tensor([u]))[0]})
    copies = torch.bincount(resample(weights.log().expand(10_000, 4)).flatten()) / 10_000
    run.check("mean copies of particle 1", copies[1], 4 * 0.6, tolerance=0.03)
    run.remark(
        "Particle 1 gets two copies or three, and 2.4 on average. Particle 2 usually dies.",
        "Make the weights equal. Does u matter any more?",
    )

# %% [markdown]
# ## Sequential Monte Carlo
#
# We could sample $K$ times, and resample once at the end by the likelihood. That is right for large
# $K$, but wasteful: most particles were hopeless long before. So we resample at *every* level, by
# how much a particle's potential has *risen* since the last:
#
# $$w = \frac{h_\text{now}}{h_\text{before}}, \qquad \text{with } h_\text{before} = 1
# \text{ at first.}$$
#
# Along one particle's ancestry these weights multiply to the last $h$, the true likelihood. All the
# guesses cancel! A poor potential wastes particles, but, given enough of them, it adds no bias.
# This is **sequential Monte Carlo**.
#
# As a gift, the mean weights of all the levels multiply to an estimate of $E[h]$ over the data,
# which is the evidence, up to the likelihood's constant.


# %% 05. Steering a sampler
def steer(
    denoise: Denoise,
    x: Tensor,
    path: Sequence[Level],
    solver: Solver,
    log_potential: LogPotential,
    K: int,
    choose: Callable[[Tensor], Tensor] = resample,
) -> tuple[Tensor, Tensor]:
    """The particles [G K, ...] at the end of `path`, and each group's log estimate of E[h], [G].

    x is [G K, ...], group after group. The first four arguments are as for `walk`, which you may
    call; the path ends at sigma = 0. Before each step, find h from the particles' estimates x0, at
    the level that they are on. Hand log w [G, K] to `choose`, which returns the survivors [G, K],
    numbered within their groups. A copy inherits its parent's h, for the next w. The solver then
    steps the survivors: give it their x, x0 and eps. (It does not read `previous`.)

    After the last step weigh and choose once more, with the states themselves for estimates.
    The log estimate sums, over all weighings, the log of the group's mean w. log h may be huge.
    """
    # BEGIN SOLUTION
    G = len(x) // K
    first_of_group = K * torch.arange(G, device=x.device)[:, None]  # [G, 1] its row in x
    log_h_before = x.new_zeros(G * K)  # [G K]
    log_means = []  # of each level's weights

    def survivors(x0: Tensor, sigma: float) -> Tensor:
        nonlocal log_h_before
        log_h = log_potential(x0, sigma)  # [G K]
        log_w = (log_h - log_h_before).reshape(G, K)
        log_means.append(log_w.logsumexp(dim=1) - math.log(K))  # [G]
        rows = (first_of_group + choose(log_w)).flatten()  # [G K]
        log_h_before = log_h[rows]  # a copy inherits its parent's potential
        return rows

    def choose_and_step(step: Step) -> Tensor:
        rows = survivors(step.x0, step.now.sigma)
        return solver(step._replace(x=step.x[rows], x0=step.x0[rows], eps=step.eps[rows]))

    end = walk(denoise, x, path, choose_and_step)  # [G K, ...]
    end = end[survivors(end, 0.0)]
    return end, torch.stack(log_means).sum(dim=0)
    # END SOLUTION


def exact_step(step: Step) -> Tensor:
    """A true reverse step for the two humps: DDPM's, with a *draw* of x0 in place of its mean."""
    weights, means, stds = humps_given(two_humps(), step.x, step.now.sigma)
    hump = (torch.rand_like(step.x) > weights[:, :1]).long()  # [B, 1] 0 for the left, 1 the right
    x0 = means.gather(1, hump) + stds[hump] * step.noise()  # [B, 1]
    return ddpm(step._replace(x0=x0))


def steer_humps(K: int, total: int = 65_536) -> tuple[Tensor, float]:
    """`total` particles [total, 1], steered in groups of K for 30 steps; and the evidence."""
    denoise = denoiser(exact_model(two_humps(), EDM), EDM)
    path = levels(EDM, EDM.timesteps(30))
    x = 80 * torch.randn(total, 1, dtype=torch.float64)
    end, log_mean = steer(denoise, x, path, exact_step, near(Y, NOISE, s=0.5), K)
    left_out = 1 / math.sqrt(2 * math.pi * NOISE**2)  # the constant that our likelihood lacks
    return end, left_out * log_mean.exp().mean().item()


if __name__ == "__main__":
    run.section("P(left), by the number of particles in a group")
    particles = {}
    for K in (1, 4, 16, 256):
        particles[K], evidence = steer_humps(K)
        left = (particles[K] < EDGE).double().mean()
        run.report({f"K = {K}: P(left), evidence": [left, evidence]})
    run.check("P(left), at K = 256", left, truth, tolerance=0.02)
    run.check("evidence, at K = 256", evidence, exact_evidence(), tolerance=0.005)
    run.show("posterior", figures.posterior(particles, partial(log_density, posterior)))
    run.remark(
        "One particle is the plain sampler. More find the posterior, with the very potential that "
        "made guidance erase the right hump.",
        "In steer_humps, set s to 2. Does the answer for K = 256 move, as guidance's did?",
    )

# %% [markdown]
# ## Inpainting, with no gradient
#
# Now Lecture 4's image model, told the class, with DDPM's steps. (The steps must add noise, or the
# copies of a particle would stay the same for ever.) We observe the top half of a drawing.
#
# No particle will match hundreds of pixels exactly, so we ask only that it be near: we pretend that
# the observation has noise of 0.5. Nothing pushes the particles, and nothing is pasted in. Each
# answer is a drawing that the model made by itself, and that happened to fit.


# %% 06. Steering the image model
def steer_images(
    model: ImageModel, labels: Tensor, log_potential: LogPotential, K: int, steps: int
) -> Tensor:
    """One image [G, C, H, W] for each of the `labels` [G], from K particles each."""
    check_particles(len(labels) * K, model.shape)
    at_once = images_at_once(model.settings.size, labels.device)
    each_label = labels.repeat_interleave(K)  # [G K]
    told = asked_in_parts(model, each_label, at_once)  # told(x, t) is model(x, t, each_label)
    path = levels(model.scheduler, model.scheduler.timesteps(steps))
    x = path[0].sigma * torch.randn(len(labels) * K, *model.shape, device=labels.device)
    end, _ = steer(denoiser(told, model.scheduler, clip=1.0), x, path, ddpm, log_potential, K)
    one_of_each = K * torch.arange(len(labels)) + torch.randint(K, labels.shape)  # [G]
    return end[one_of_each]


if __name__ == "__main__":
    run.section("The top half of eight drawings")
    model = shared_model(run)  # Lecture 4's model: loaded, or trained now if none is saved
    images, labels = (ten[:8] for ten in examples(run, model))  # [8, C, H, W] and [8]
    observed = keep_top(images)  # [8, C, H, W]
    rows = {"truth": images, "observed": observed}
    for K in sorted({1, min(8, run.args.samples), run.args.samples}):
        # A large s, since neighbouring pixels err together: they are not as many witnesses.
        fits = near(observed.repeat_interleave(K, dim=0), noise=0.5, s=2.0, project=keep_top)
        answers = steer_images(model, labels, fits, K, run.args.steps)
        halves = (answers - images).chunk(2, dim=2)  # the errors of the top, and of the bottom
        run.report({f"K = {K}: RMS error, top and bottom": [rms(half) for half in halves]})
        rows[f"K = {K}"] = answers
    run.show("inpainting", sheet_of_rows("More particles, a closer fit", rows))
    run.remark(
        "With more particles the top fits better, and the bottom goes with it. But Section 5.4 "
        "needed only one sample: in many dimensions, choosing costs far more than pushing.",
        "Set s to 0.1, so that the first steps kill nearly all. Is the fit better, or worse?",
    )

# %% [markdown]
# ## A reward with no gradient
#
# Nothing required $h$ to be a likelihood. For any **reward** $r$, the potential $h = e^{r}$ steers
# towards the law $p(x_0)\,e^{r(x_0)}$, scaled to sum to 1: the model's own drawings, but the
# well rewarded ones more often. The reward may be any program at all.
#
# Ours counts the pixels that are not black, and pays for each. A count has no slope to follow.
# The rival uses the same number of samples, but chooses among them only at the end.


# %% 07. Large drawings
def lit_pixels(images: Tensor) -> Tensor:
    """How many pixels of each image [B, C, H, W] are visibly brighter than black: [B]."""
    return (images.mean(dim=1) > -0.8).sum(dim=(1, 2)).float()


def reward_all_along(x0: Tensor, sigma: float, pay: float) -> Tensor:
    return pay * lit_pixels(x0)  # at 1/16, sixteen more pixels make a drawing e times as likely


def reward_at_the_end(x0: Tensor, sigma: float, pay: float) -> Tensor:
    reward = reward_all_along(x0, sigma, pay)  # [B]
    return reward if sigma == 0 else torch.zeros_like(reward)


if __name__ == "__main__":
    run.section("The mean number of lit pixels")
    draw = partial(steer_images, model, labels, steps=run.args.steps)
    rows = {"not steered": draw(partial(reward_all_along, pay=0), K=1)}
    for name, pay in {"mild": 1 / 16, "strong": 1 / 4}.items():
        rows[f"{name}, at the end"] = draw(partial(reward_at_the_end, pay=pay), run.args.samples)
        rows[f"{name}, all along"] = draw(partial(reward_all_along, pay=pay), run.args.samples)
    run.report({name: lit_pixels(drawn).mean() for name, drawn in rows.items()}, places=1)
    run.show("reward", sheet_of_rows("Rewarded for many lit pixels", rows))
    run.remark(
        "For a mild reward the two ways agree: they aim at one law. For a strong one, choosing "
        "at the end can do no better than the best of its samples, while steering goes on.",
        "Pay -1/8 for a pixel. Are the small drawings whole, or are they the model's failures?",
    )
    run.finish()
