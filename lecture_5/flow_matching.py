# %% [markdown]
"""
# Flow matching

Join each data point to a noise point by a straight line, and train a network to give the velocity
along it. To sample, start from noise and follow the network back. For us that is one more scheduler
and one more kind of prediction: Lecture 3's loss and sampling loop do not change. Training again on
the model's own pairs, called reflow, straightens its paths, so that a single step will do.

Notes: Section 5.2. Run the cells in order, or

```sh
python lecture_5/flow_matching.py
python lecture_5/flow_matching.py --model outputs/flow_matching/model.pt
```
"""

# %% 01. Setup
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cis6270.data import ImageSet
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import per_item
from cis6270.training import Trainer
from lecture_3.dsm_loss import MLP, MSEDSMLoss
from lecture_3.exact_denoiser import Model, exact_model, five_blobs, gaussian, log_density
from lecture_3.helpers.times import continuous_dtype, takes_times
from lecture_3.noise_schedulers import (
    EDMNoiseScheduler,
    LinearGaussianNoiseScheduler,
    convert,
    end_at_zero,
    fractions,
)
from lecture_3.ode_solvers import dpm_solver_2m_sde
from lecture_3.sampling import Recorder, generate, sample
from lecture_4.helpers.image_runs import add_checkpoint_flag
from lecture_4.helpers.image_settings import Settings
from lecture_4.helpers.saved_models import add_model_flag, take_folder
from lecture_4.image_diffusion import (
    STEPS,
    ImageModel,
    draw_batch,
    pixel_loss,
    prepare,
    shared_model,
)
from lecture_5.fid import yardstick
from lecture_5.helpers import flow_figures as figures
from lecture_5.helpers.comparison import Comparison, sheet_of_rows, show_saved
from lecture_5.helpers.flow_times import on_the_line
from lecture_5.helpers.generators import ImageGenerator, load_generator
from lecture_5.helpers.training_data import add_data_flag, check_data_flag

if __name__ == "__main__":
    steps = Count(STEPS, "training steps of each model; the default is the image model's")
    samples = Count(500, "images scored", most=100_000, least=2)
    parser = lecture_parser("flow_matching", "Flow matching", steps, samples)
    add_checkpoint_flag(parser)
    add_model_flag(parser)
    add_data_flag(parser)
    run = Run(parser, flags="")
    check_data_flag(run)
    take_folder(run, "flow_matching", trains_others=True)
    run.introduce()
    run.remark(
        "Cells 07 and 09 train: two networks on points in a plane, and one on images.",
        'For a quick look, write flags="--steps 20" in this cell and run it again.',
    )

# %% [markdown]
# ## The straight path
#
# What is the simplest way from a data point $x_0$ to standard noise $\epsilon$? A straight line,
# at constant speed. In Lecture 3's terms the signal is $a = 1 - t$ and the noise is $\sigma = t$:
#
# $$x = (1 - t)\,x_0 + t\,\epsilon, \qquad \frac{dx}{dt} = \epsilon - x_0 .$$
#
# Time 0 is clean data, as everywhere in the course; many papers on flows run time the other way.
#
# **Flow matching** trains a network $u(x, t)$ on the squared error of this velocity. Lecture 3's
# loss measures the error in $x_0$ instead, times a weight $w(t)$. Since $x_0 = x - t\,u$, that
# error is $t$ times the velocity's. So with $w(t) = 1 / t^2$ the two losses are the same.


# %% 02. One more scheduler
@dataclass
class FlowNoiseScheduler(LinearGaussianNoiseScheduler):
    """The straight path, as a scheduler: all that Lecture 3's loss and sampler ask about a path.

    `takes_times` makes t a tensor, and `on_the_line` checks that it is in [0, 1].
    `continuous_dtype` picks a floating-point type for the times.
    """

    @takes_times
    def alpha(self, t: Tensor) -> Tensor:
        """a, the size of the signal."""
        return 1 - on_the_line(t)

    @takes_times
    def sigma(self, t: Tensor) -> Tensor:
        """The size of the noise."""
        return on_the_line(t)

    @takes_times
    def loss_weight(self, t: Tensor) -> Tensor:
        """w(t), which turns the squared error of x0 into that of the velocity."""
        return 1 / on_the_line(t) ** 2

    def timesteps(self, num_steps: int, *, device: Any = None, dtype: Any = None) -> Tensor:
        """The times of sampling, in N = `num_steps` equal steps from noise to data: [N + 1]."""
        evenly = fractions(num_steps)  # [N] from 0 to 1, with both ends included
        travelled = evenly * (num_steps - 1) / num_steps  # [N] 0, 1/N, ..., 1 - 1/N
        starts = 1 - travelled  # [N] 1, 1 - 1/N, ..., 1/N: the time at which each step begins
        return end_at_zero(starts, device, continuous_dtype(dtype))  # [N + 1] with a 0 appended

    def sample_time(self, N: int, *, device: Any = None, dtype: Any = None) -> Tensor:
        """The times of training, drawn uniformly, but never quite at an end: [N]."""
        uniform = torch.rand(N, device=device, dtype=continuous_dtype(dtype))  # [N] in [0, 1)
        t = 1 - 0.9999 * uniform  # never 0, where the weight is infinite
        # Nor 1. A velocity is fine there, but this scheduler may also train a model that predicts
        # the noise, and at t = 1 a guess of the noise says nothing of x0.
        just_below_1 = 1 - torch.finfo(t.dtype).eps
        return t.clamp(max=just_below_1)


FLOW = FlowNoiseScheduler()

if __name__ == "__main__":
    run.section("The line from the noise eps = -2 back to the data x0 = 2")
    times = FLOW.timesteps(4)  # [5]
    line = FLOW.alpha(times) * 2 + FLOW.sigma(times) * -2  # [5]
    run.report({"t": times, "x on the line": line})
    run.remark(
        "Equal steps in t are equal steps in x: the velocity is eps - x0 = -4 all the way.",
        "Print FLOW.alpha(times)**2 + FLOW.sigma(times)**2. Is this path variance preserving?",
    )

# %% [markdown]
# ## What the network learns
#
# The network sees $x$ and $t$, but not the pair that made them, and many pairs' lines pass through
# the same $x$. The guess with the least squared error is the average of their velocities,
# $u(x, t) = E[\epsilon - x_0 \mid x]$. Section 3.8 shows that following this average carries the
# noise to the data. A velocity is a denoiser in another form; a hat marks a guess:
#
# $$\hat x_0 = x - t\,u, \qquad \hat\epsilon = x + (1 - t)\,u, \qquad
# \text{score} = -\hat\epsilon / t .$$
#
# The *score* is the gradient of the noisy data's log density at $x$: it points to likelier $x$.

# %% 03. A velocity, and what it stands for
if __name__ == "__main__":
    run.section("The exact velocity, for data N(0, 1/4)")
    exact_velocity = exact_model(gaussian(), FLOW, "velocity")  # what a perfect network would learn
    x = torch.tensor([[1.0]])  # [1, 1] one point, of one coordinate
    t = torch.tensor([0.5])  # [1]
    u = exact_velocity(x, t)  # [1, 1]
    x0_hat, eps_hat = convert(u, x, t, FLOW, "velocity")  # [1, 1] each, by Lecture 3's converter
    score = -eps_hat / t  # [1, 1]
    meanings = [u.item(), x0_hat.item(), eps_hat.item(), score.item()]
    run.report({"x = 1, t = 1/2: velocity, x0, eps, score": meanings})
    run.remark(
        "As the formulas say, x0 = 1 - 0.5 * 1.2 = 0.4 and eps = 1 + 0.5 * 1.2 = 1.6.",
        "Set t to 1, pure noise. Why is the guess of x0 then 0, whatever x is?",
    )

# %% [markdown]
# ## How low can the loss go?
#
# Not to zero: a pair's own velocity differs from the average, and no network can know by how much.
# The least loss, its *floor*, is the variance of the velocity given $x$, averaged over $t$. For
# data $N(0, s^2)$ the notes work it out:
#
# $$\int_0^1 \frac{s^2}{(1 - t)^2 s^2 + t^2}\ dt = \frac{\pi s}{2} .$$


# %% 04. The floor of the loss
def loss_floor(std: float) -> float:
    """The integral above for s = `std`, as a mean over many times."""
    t = (torch.arange(10_000, dtype=torch.float64) + 0.5) / 10_000  # the middles of equal stretches
    variance_of_x = (1 - t) ** 2 * std**2 + t**2  # [10000]
    variance_of_velocity = std**2 / variance_of_x  # [10000] among the lines through one x
    return variance_of_velocity.mean().item()


if __name__ == "__main__":
    run.section("The floor, for data N(0, 1/4)")
    run.check("floor, by integration", loss_floor(0.5), math.pi / 4, tolerance=1e-6)
    exact_loss = MSEDSMLoss(exact_velocity, FLOW, "velocity")  # Lecture 3's loss, unchanged
    measured = exact_loss(gaussian().sample(200_000))
    # A mean over 200,000 draws errs by about 0.003. We allow five times that.
    run.check("loss of the exact velocity", measured, math.pi / 4, tolerance=0.015)
    run.remark(
        "Even the perfect model has a loss of 0.79. A loss that stops falling need not be a fault.",
        "Print loss_floor(0.01). Why is the velocity easy to guess when the data is one point?",
    )

# %% [markdown]
# ## The loss, on pairs of our choosing
#
# Lecture 3's loss draws its own noise, independently of the data. Soon we shall want to say which
# noise goes with which data point; such a rule is called a *coupling*. So here is flow matching
# written out, for given pairs:
#
# $$x = (1 - t)\,x_0 + t\,\epsilon, \qquad
# \mathcal L = \operatorname{mean}\,\big(u(x, t) - (\epsilon - x_0)\big)^2 .$$


# %% 05. Training on pairs
def pair_loss(model: Model, x0: Tensor, eps: Tensor, t: Tensor) -> Tensor:
    """The mean squared error of `model(x, t)` as the velocity dx/dt of the line from x0 to eps.

    x0 and eps are [B, ...]. t is [B], as the model wants it; `per_item(t, x0)` shapes it to
    multiply them. The loss is a scalar tensor: the mean over all items and all their entries.
    """
    # BEGIN SOLUTION
    along = per_item(t, x0)  # [B, 1, ..., 1] how far along its line each point is
    x = (1 - along) * x0 + along * eps  # [B, ...]
    velocity = eps - x0  # [B, ...] the same all along the line
    error = model(x, t) - velocity  # [B, ...]
    return (error**2).mean()
    # END SOLUTION


def train_flow(run: Run, draw_pairs: Callable[[int], tuple[Tensor, Tensor]]) -> Model:
    """A small network for points in the plane. `draw_pairs(B)` gives x0 and eps, [B, 2] each."""
    network = MLP().to(run.device)  # a multilayer perceptron; below it is `trainer.network`
    trainer = Trainer(network, lr=1e-2, seed=run.args.seed)  # twice the usual rate

    def batch_loss() -> Tensor:
        x0, eps = draw_pairs(256)  # [B, 2] each
        t = torch.rand(len(x0), device=run.device)  # [B]
        return pair_loss(trainer.network, x0.to(run.device), eps.to(run.device), t)

    # `fit` takes an optimiser step on each batch_loss(). It returns a frozen copy of the network,
    # in evaluation mode, whose weights are an average over the recent steps.
    return trainer.fit(batch_loss, run.args.steps, run.args.quiet)


if __name__ == "__main__":
    run.section("The exact velocity again, on two lines through x = 1 at t = 1/2")
    halfway = torch.tensor([0.5])
    for data_end, noise_end in [(0.4, 1.6), (1.0, 1.0)]:
        x0_of_line = torch.tensor([[data_end]])  # [1, 1]
        eps_of_line = torch.tensor([[noise_end]])  # [1, 1]
        missed_by = pair_loss(exact_velocity, x0_of_line, eps_of_line, halfway)
        run.report({f"loss for x0 = {data_end}, eps = {noise_end}": round(missed_by.item(), 6)})
    run.remark(
        "The lines meet with the velocities 1.2 and 0. One answer, here 1.2, cannot suit both.",
        "Add the pair (0.0, 2.0), which passes through the same x. Foretell its loss.",
    )

# %% [markdown]
# ## How bent is a path?
#
# The training lines are straight, but the paths that we sample along are not: they follow the
# *average* velocity, which turns wherever lines cross. A solver's step is straight, so a bent path
# needs many steps. We measure the bend by how far the velocity $v_t$ strays from the chord, the
# straight line from the path's start to its end:
#
# $$S = \operatorname{mean}_t \big\| v_t - (x_\text{end} - x_\text{start}) \big\|^2 .$$
#
# Here $v_t$ is taken in the direction of travel, like the chord. Sampling runs from $t = 1$ down to
# 0, so on its paths $v_t = -dx/dt$.
#
# Papers call $S$ the *straightness*, though it is 0 for a straight path at constant speed. Then a
# single step is exact.


# %% 06. The bend
def bend(states: Tensor) -> Tensor:
    """S, averaged over paths [T + 1, B, D] recorded at even times that span an interval of 1.

    The velocity in each of the T steps is its displacement over its duration. The norm is over
    the D coordinates, and the result is a scalar tensor.
    """
    # BEGIN SOLUTION
    duration = 1 / (len(states) - 1)  # of one step
    velocities = (states[1:] - states[:-1]) / duration  # [T, B, D]
    chord = states[-1] - states[0]  # [B, D]
    squared_gaps = ((velocities - chord) ** 2).sum(dim=2)  # [T, B]
    return squared_gaps.mean()
    # END SOLUTION


def trace(model: Model, eps: Tensor, steps: int = 50) -> Tensor:
    """Follow the model from the noise `eps` [B, D] to the data. All states: [steps + 1, B, D]."""
    film = Recorder(steps, frames=steps)  # it keeps every step that the loop takes
    # Lecture 3's loop. On this path its default step goes straight along the velocity.
    end = sample(model, FLOW, eps, FLOW.timesteps(steps), prediction_type="velocity", watch=film)
    before_each_step = [step.x for step in film.steps]
    return torch.stack([*before_each_step, end]).cpu()


if __name__ == "__main__":
    run.section("Two ways from (0, 0) to (1, 1)")
    diagonal = torch.tensor([[[0.0, 0.0]], [[0.5, 0.5]], [[1.0, 1.0]]])  # [3, 1, 2]
    corner = torch.tensor([[[0.0, 0.0]], [[1.0, 0.0]], [[1.0, 1.0]]])  # [3, 1, 2]
    run.report({"S: the diagonal, round the corner": [bend(diagonal), bend(corner)]})
    run.remark(
        "Round the corner the velocities are (2, 0) and (0, 2), and both miss the chord (1, 1).",
        "Move the diagonal's middle point to (0.9, 0.9). It is still straight: why is S not 0?",
    )

# %% [markdown]
# ## Reflow
#
# Can we choose pairs whose lines cross less? A trained flow offers some. It has one velocity for
# each $x$ and $t$, so two of its paths are never in the same place *at the same time*. (Drawn on
# one page, they may still cross.) **Reflow**, the second round of the method called **rectified
# flow**, uses that:
#
# 1. Train a flow on independent pairs.
# 2. Follow it from many noises, and pair each noise with the point where it ends.
# 3. Train a second flow on the straight lines between those pairs.
#
# We judge samples by the mean of the data's true $\log p$ at them. It should be *near* that of
# real points. Higher is not better: samples that all sat on one peak would have the highest.


# %% 07. Reflow
def independent_pairs(n: int) -> tuple[Tensor, Tensor]:
    """n points of the five blobs, and n noises that have nothing to do with them."""
    x0 = five_blobs().sample(n)  # [n, 2]
    eps = torch.randn(n, 2)  # [n, 2]
    return x0, eps


def from_store(x0: Tensor, x1: Tensor) -> Callable[[int], tuple[Tensor, Tensor]]:
    """A function that draws n of these pairs."""

    def draw_pairs(n: int) -> tuple[Tensor, Tensor]:
        rows = torch.randint(len(x0), (n,))  # [n] the same rows of both, so that pairs stay pairs
        return x0[rows], x1[rows]

    return draw_pairs


def reflow(run: Run) -> tuple[Model, Model]:
    """The flows before and after reflow."""
    eps = torch.randn(8192, 2)  # [8192, 2] the noises that will be given partners
    first = train_flow(run, independent_pairs)
    x0 = trace(first, eps.to(run.device))[-1]  # [8192, 2] where the first flow takes each
    second = train_flow(run, from_store(x0, eps))
    return first, second


if __name__ == "__main__":
    run.section("Five blobs")
    before, after = reflow(run)
    fresh = torch.randn(1000, 2).to(run.device)  # noise that neither flow was trained on
    log_p = partial(log_density, five_blobs())
    run.report({"mean log p of real points": log_p(five_blobs().sample(10_000)).mean()})

    real_points, noises = independent_pairs(60)
    panels = {"the first training lines": torch.stack([noises, real_points])}
    filmed = {}
    for name, flow in {"before": before, "after": after}.items():
        paths = trace(flow, fresh, steps=50)  # [51, 1000, 2]
        filmed[f"{name} reflow"] = paths
        one_step = trace(flow, fresh, steps=1)  # [2, 1000, 2]
        fits = [log_p(paths[-1]).mean(), log_p(one_step[-1]).mean()]
        run.report({f"{name}: bend S": bend(paths), f"{name}: mean log p, 50 steps and 1": fits})
        panels[f"{name} reflow: S = {bend(paths):.2g}"] = paths
    run.show("reflow", figures.reflow(panels, log_p))
    run.show("film", figures.film(filmed))
    run.remark(
        "The training lines cross, and so the first flow bends. After a full run the second is "
        "straight, and one step of it is nearly as good as fifty.",
        "After a full run, print trace(before, fresh, steps=1)[-1]. Why is each near the centre?",
    )

# %% [markdown]
# ## An image network on the straight path
#
# Lecture 4's image model owes much to its first guess, the exact denoiser of a Gaussian. That was
# written for the path $x_0 + \sigma\epsilon$ of EDM (Karras et al., *Elucidating the Design Space
# of Diffusion-Based Generative Models*). Must we derive it again? No: divide our $x$ by $1 - t$.
#
# $$\frac{x}{1 - t} = x_0 + \frac{t}{1 - t}\,\epsilon .$$
#
# That is a point of EDM's path, at the level $t / (1 - t)$. So any denoiser for that path serves on
# ours, and its guess gives the velocity, $u = (x - \hat x_0) / t$.


# %% 08. From a denoiser to a velocity
def velocity_from(denoiser: Model, x: Tensor, t: Tensor, condition: Any = None) -> Tensor:
    """u at x [B, ...] and the times t [B] > 0, from a denoiser for x0 + sigma eps."""
    # At t = 1 the level is infinite. We stop at 100, where x says next to nothing of x0.
    a = FLOW.alpha(t).clamp(min=0.01)  # [B] 1 - t
    rescaled = x / per_item(a, x)  # [B, ...] x0 + level * eps
    level = t / a  # [B]
    x0_hat = denoiser(rescaled, level, condition)  # [B, ...]
    return (x - x0_hat) / per_item(t, x)


if __name__ == "__main__":
    run.section("EDM's exact denoiser of N(0, 1/4), at x = 1 and t = 1/2")
    edm_denoiser = exact_model(gaussian(), EDMNoiseScheduler())
    borrowed = velocity_from(edm_denoiser, torch.tensor([[1.0]]), halfway)  # [1, 1]
    run.check("its velocity", borrowed.item(), 1.2, tolerance=1e-5)
    run.remark(
        "This is the velocity of cell 03, from a denoiser that has never met the straight path.",
        "Ask edm_denoiser itself about x = 2 at sigma = 1. Why does it give cell 03's x0?",
    )

# %% [markdown]
# ## Images
#
# Does the straight path make better images? We train a new model of Lecture 4's kind, with the same
# batches, optimiser and number of steps. Its loss is Lecture 4's `pixel_loss` too, which forgives
# blacker than black; with our weight $1 / t^2$, the error in it is the velocity's. Lecture 4's own
# model, "EDM", is the rival. All that differs is what a scheduler decides: the noise levels that
# training visits, their weights, and the levels at which sampling stops.
#
# Both get ten evaluations of the network, and the same solver, or rule for a step: Lecture 4's
# usual one, `dpm_solver_2m_sde`, and not the straight step of `trace`. It belongs to the family
# DPM-Solver (for diffusion probabilistic models). "2M" says that it refines each guess of $x_0$
# with the one before, and "SDE" (stochastic differential equation) that it swaps some of the noise
# for fresh noise at each step.
#
# The *distance* is Section 5.1's: a fixed network, `edges`, turns images into features, and we
# compare those of generated images with those of real ones. `yardstick` sets that up. Lower is
# better, but even real images are not at 0: their distance, the floor, depends on their number.
#
# The trained flow is saved as `model.pt`. `load_model` reads it back, and so does `--model`.


# %% 09. Against Lecture 4's model
class ImageFlow(ImageGenerator):
    """An image model on the straight path. Its base class adds `draw(labels)` and `save`."""

    kind = "flow_matching"

    def __init__(self, settings: Settings, network: Model) -> None:
        super().__init__(settings)
        self.network = network

    def draw_part(self, labels: Tensor, steps: int = 10) -> Tensor:
        """An image for each of the `labels` [B]. `draw` hands them over a batch at a time."""
        return generate(
            partial(velocity_from, self.network),
            FLOW,
            (len(labels), *self.shape),  # [B, C, H, W]
            num_steps=steps,
            solver=dpm_solver_2m_sde,
            prediction_type="velocity",
            condition=labels,
            clip=1.0,  # every guess of x0 is kept to the range of a pixel
            device=labels.device,
        )


def image_flow_loss(denoiser: Model, x0: Tensor, labels: Tensor) -> Tensor:
    """Flow matching on clean images x0 [B, C, H, W], scored as Lecture 4 scores pixels."""
    t = FLOW.sample_time(len(x0), device=x0.device)  # [B] uniform
    along = per_item(t, x0)  # [B, 1, 1, 1]
    x = (1 - along) * x0 + along * torch.randn_like(x0)  # [B, C, H, W]
    u = velocity_from(denoiser, x, t, labels)  # [B, C, H, W]
    x0_hat = x - along * u  # where that velocity leads: only there can we tell what is past black
    return pixel_loss(x0_hat, x0, FLOW.loss_weight(t))


def train_image_flow(run: Run, settings: Settings, data: ImageSet) -> ImageFlow:
    """A new image model, trained on the straight path."""
    # Lecture 4's trainer, of an untrained network and a fitted Gaussian. We bring our own loss.
    trainer, _ = prepare(settings, data, run.device, run.args.seed)
    loss: Callable[[Tensor, Tensor], Tensor] = partial(image_flow_loss, trainer.network)
    if settings.plain:  # a rival that was trained with --plain had Lecture 3's loss, so we do too
        loss = MSEDSMLoss(partial(velocity_from, trainer.network), FLOW, "velocity")
    data = data.kept_on(run.device)  # so that a GPU need not wait for each batch

    def batch_loss() -> Tensor:
        x0, labels = draw_batch(data, run.device, settings.batch_size, settings.flips)
        return loss(x0, labels)

    trained = trainer.fit(batch_loss, run.args.steps, run.args.quiet)
    return ImageFlow(settings, trained).to(run.device)


def load_model(path: str | Path, device: torch.device | str = "cpu") -> ImageFlow:
    """The flow that a run saved, ready to `draw`."""

    def untrained(settings: Settings) -> ImageFlow:
        return ImageFlow(settings, ImageModel(settings))

    return load_generator(path, ImageFlow.kind, untrained, device)


if __name__ == "__main__":
    run.section("Images, scored with the edges network")
    if run.args.model:  # saved by an earlier run: we only draw with it
        image_flow = load_model(run.args.model, run.device)
        show_saved(run, image_flow, yardstick)
    else:
        # Lecture 4's model: loaded, or trained now if none is saved. It can `draw` an image for
        # each label.
        edm = shared_model(run)
        contest = Comparison(run, edm, yardstick)  # the same labels, data and distance for both
        image_flow = train_image_flow(run, contest.settings, contest.data)
        image_flow.save(run)
        by_edm = edm.draw(contest.labels)  # [samples, C, H, W]
        by_flow = image_flow.draw(contest.labels)  # the same shape
        drawn = {"EDM": by_edm, "flow": by_flow}
        contest.score(drawn)
        contest.score({f"{len(contest.real)} real images": contest.real})
        run.show("images", sheet_of_rows("The same model, trained on two paths", drawn))
    run.remark(
        "After a full run the two are about level: flow matching is diffusion on another path.",
        "Give image_flow.draw steps=2. This flow has had no reflow: do two steps suffice?",
    )
    run.finish()
