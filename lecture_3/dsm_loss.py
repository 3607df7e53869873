# %% [markdown]
"""
# Denoising score matching

How is a diffusion model trained? Add noise to the data, ask a network for the clean data back, and
square its error. That is all. The best possible answer is the exact denoiser of Section 3.4, which
also gives the *score*, the direction in which noisy data grows more likely. Hence the loss's name:
denoising score matching, or DSM.

We write the loss, find that it cannot fall to zero but only to a floor, and train a small network
down to that floor. Then comes the general form that later scripts use, and last, two ways to learn
a score without adding noise.

We borrow two things, and you need not have read their scripts. A *scheduler*
(`noise_schedulers.py`) says how much noise belongs to each time, and at which times to train. A
*preconditioner* (`preconditioning.py`) rescales what goes into a network and what comes out. Their
`edm_coefficients` and `split_prediction` are two formulas of Section 3.5.

Notes: Sections 3.5 and 3.6. Run the cells in order, or

```sh
python lecture_3/dsm_loss.py
```
"""

# %% 01. Setup
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cis6270.console import whole_number
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import per_item, require_floats
from cis6270.training import Trainer
from lecture_3.exact_denoiser import (
    Mixture,
    Model,
    exact_model,
    five_blobs,
    gaussian,
    log_density,
    mixture_score,
    posterior_mean,
)
from lecture_3.helpers import dsm_figures as figures
from lecture_3.helpers.arguments import check_model_inputs, check_points
from lecture_3.helpers.calls import with_condition
from lecture_3.helpers.losses import check_loss_settings, draw_times, mean_in_parts, reduce
from lecture_3.helpers.quadrature import normal_points, sign_points
from lecture_3.helpers.weights import checked_weight
from lecture_3.noise_schedulers import (
    EDMNoiseScheduler,
    LinearGaussianNoiseScheduler,
    convert,
    require_prediction,
)
from lecture_3.preconditioning import EDMPreconditioner

# This scheduler is from the paper "Elucidating the Design Space of Diffusion-Based Generative
# Models" (EDM). It keeps the signal whole, a = 1, and its time is the noise level, sigma = t.
# For training it draws log sigma at random, from a Gaussian with the mean P_mean.
# sigma_data is the data's standard deviation: 1.2 for our blobs, about twice that of images. So we
# also double the usual noise: the median sigma is exp(P_mean) = 0.6.
SCHEDULER = EDMNoiseScheduler(sigma_data=1.2, P_mean=-0.5)

if __name__ == "__main__":
    steps = Count(1500, "training steps")
    samples = Count(100_000, "fresh draws on which losses are measured", least=2)
    run = Run(lecture_parser("dsm_loss", "Down to the floor", steps, samples), flags="")

    data = five_blobs()  # five Gaussian blobs in the plane
    best_model = exact_model(data, SCHEDULER)  # their exact denoiser, which nothing can beat
    run.introduce()
    run.report({"one point of the data": data.sample(1)[0]})
    run.remark(
        "Our data are points in the plane, so training takes seconds. Images take the same loss.",
        'In a notebook, flags go in this cell: write flags="--steps 100" for a shorter training.',
    )

# %% [markdown]
# ## The loss
#
# Give each clean item $x_0$ a random time $t$ and standard noise $\epsilon$. The scheduler says how
# much signal $a$ and noise $\sigma$ belong to that time. The model sees only the mix and the time,
# and returns its estimate $\hat x_0$:
#
# $$x = a\,x_0 + \sigma\,\epsilon, \qquad \hat x_0 = \text{model}(x, t), \qquad
# L = \operatorname{mean}\big[\,w(t)\ (\hat x_0 - x_0)^2\,\big].$$
#
# Under little noise a good model errs little. The scheduler's weight $w(t)$ is large there, so that
# those times still count. Ours is $w = 1/\sigma^2 + 1/s^2$, where $s$ is `sigma_data`.


# %% 02. The loss
def denoising_loss(model: Model, scheduler: LinearGaussianNoiseScheduler, x0: Tensor) -> Tensor:
    """The loss of a model on the clean batch x0 [B, ...]: one number."""
    t = scheduler.sample_time(len(x0), device=x0.device)  # [B] draw a time for each item
    a, sigma = scheduler.curves(t, x0)  # [B, 1, ...] each, shaped to multiply x0
    eps = torch.randn_like(x0)  # [B, ...]
    x = a * x0 + sigma * eps  # [B, ...] add noise
    x0_hat = model(x, t)  # [B, ...] denoise
    w = per_item(scheduler.loss_weight(t), x0)  # [B, 1, ...] weigh
    return (w * (x0_hat - x0) ** 2).mean()  # average


def do_nothing(x: Tensor, t: Tensor, condition: Any = None) -> Tensor:
    """The laziest model: it hands the noisy x back as its estimate."""
    return x


if __name__ == "__main__":
    run.section("Two models, scored on 4,000 points")
    points = data.sample(4000)  # [4000, 2]
    run.report({"loss of doing nothing": denoising_loss(do_nothing, SCHEDULER, points)})
    run.report({"loss of the best model": denoising_loss(best_model, SCHEDULER, points)})
    run.remark(
        "The better denoiser has the lower loss. But even the best one is far from zero.",
        "Score a model that always answers 0: lambda x, t: 0 * x. Which times cost it the most?",
    )

# %% [markdown]
# ## The floor
#
# Why is the best loss not zero? Many pairs $(x_0, \epsilon)$ mix to the same $x$. No model can tell
# them apart, so the best that it can answer is their average, and the error that remains is a
# *floor*.
#
# An estimate of the data implies one of the noise, which makes the same mistake, rescaled:
#
# $$\hat\epsilon = \frac{x - a\,\hat x_0}{\sigma}, \qquad
# \hat\epsilon - \epsilon = -\frac{a}{\sigma}\,(\hat x_0 - x_0) .$$
#
# So the squared error in the noise is our loss with another weight, $w = a^2 / \sigma^2$. Its floor
# is the simplest to write. At one level, for data $N(0, s^2)$, with $E$ for the average over draws:
#
# $$\min E(\hat\epsilon - \epsilon)^2 = \frac{a^2 s^2}{a^2 s^2 + \sigma^2}.$$


# %% 03. The floor of a Gaussian
def noise_loss_floor(a: float, sigma: float, std: float) -> float:
    """The least mean squared error in predicting eps from a x0 + sigma eps, x0 ~ N(0, std^2)."""
    # BEGIN SOLUTION
    signal_variance = (a * std) ** 2
    total_variance = signal_variance + sigma**2  # of x
    return signal_variance / total_variance
    # END SOLUTION


def best_noise_loss(a: float, sigma: float, std: float, n: int) -> float:
    """The same error, measured: that of the exact denoiser, on n draws."""
    data = gaussian(std=std)  # a mixture of one blob
    eps = torch.randn(n, 1)  # [n, 1]
    x = a * data.sample(n) + sigma * eps  # [n, 1]
    x0_hat = posterior_mean(data, x, a, sigma)  # [n, 1] the exact denoiser's answer
    eps_hat = (x - a * x0_hat) / sigma  # [n, 1]
    return ((eps_hat - eps) ** 2).mean().item()


if __name__ == "__main__":
    run.section("Data N(0, 1/4) at a = 0.8, sigma = 0.6")
    n = run.args.samples
    std = 0.5  # s
    by_formula = noise_loss_floor(0.8, 0.6, std)
    measured = best_noise_loss(0.8, 0.6, std, n)
    # A mean of n squares errs by sqrt(2 / n) of itself. We allow 8 / sqrt(n), 5.7 times that.
    allowed = 8 * by_formula / math.sqrt(n)
    run.check("noise loss of the exact denoiser", measured, by_formula, tolerance=allowed)
    run.remark(
        "A perfect model still loses 0.31. So a loss that stalls above zero is no sign of trouble.",
        "Set std to 0.01, so that the data is nearly one point. Why does the floor all but vanish?",
    )

# %% [markdown]
# ## A network for points
#
# For points, a multilayer perceptron (MLP) is enough: linear layers, with a smooth bend (SiLU)
# between them. It must know how noisy its input is. Networks make poor use of one raw number, so we
# give it the time as eight waves, slow and fast:
#
# $$\sin(f t) \quad \text{and} \quad \cos(f t), \qquad f = 1, 2, 4, 8 .$$
#
# A network also learns best when its numbers are of size 1, and $x$ grows with the noise. So we
# wrap it in an `EDMPreconditioner`, which scales $x$ to size 1, hands the MLP $\log(\sigma) / 4$ as
# its time, and returns $\hat x_0$ as a weighted sum of $x$ and the MLP's output. Its factors are
# such that an output of 0 has a loss of about 1, at every level.


# %% 04. A network for points
class MLP(nn.Module):
    """From points x [B, D] and their times t [B] to a prediction [B, D]. It takes no condition."""

    def __init__(self, dimensions: int = 2, width: int = 96) -> None:
        super().__init__()
        self.dimensions = whole_number("dimensions", dimensions, least=1)
        width = whole_number("width", width, least=1)
        # The layers could be made in any order. That only decides which first weights a seed gives
        # them, and this order gives the numbers in the notes.
        second = nn.Linear(width, width)
        third = nn.Linear(width, width)
        first = nn.Linear(dimensions + 8, width)  # the point, and the eight waves
        last = nn.Linear(width, dimensions)
        self.layers = nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), third, nn.SiLU(), last)

    def forward(self, x: Tensor, t: Tensor, condition: Any = None) -> Tensor:
        check_points("MLP", x, condition, self.dimensions)
        check_model_inputs(x, t, condition)
        frequencies = 2 ** torch.arange(4, device=t.device)  # [4] 1, 2, 4, 8
        angles = t[:, None] * frequencies  # [B, 4]
        features = torch.cat([x, angles.sin(), angles.cos()], dim=1)  # [B, D + 8]
        return self.layers(features.to(x.dtype))  # [B, D]


if __name__ == "__main__":
    run.section("The network, before training")
    network = EDMPreconditioner(MLP(), SCHEDULER.sigma_data)  # network(x, t) is x0_hat
    run.report({"parameters": sum(weights.numel() for weights in network.parameters())})
    run.report({"loss before training": denoising_loss(network, SCHEDULER, points).item()})
    run.remark(
        "It starts near 1, as the wrapper and the weight w(t) were designed to make it.",
        "Score a bare MLP() in its place. How much was the wrapper worth?",
    )

# %% [markdown]
# ## Training
#
# Draw a batch, compute its loss, move the weights a little downhill, and repeat. Nothing about that
# is special to diffusion, so `Trainer` does it for us. It also keeps a running average of the
# weights, which smooths out the jitter of the last steps, and that is the model that we use.


# %% 05. Training
def train_on(data: Mixture, run: Run) -> tuple[Model, list[float]]:
    """Train a new network on this data. Return it, and the loss at each step."""
    network = EDMPreconditioner(MLP(), SCHEDULER.sigma_data).to(run.device)
    trainer = Trainer(network, lr=1e-2, seed=run.args.seed)  # a high rate, for a short run

    def batch_loss() -> Tensor:
        x0 = data.sample(512).to(run.device)  # [512, 2] points are cheap, so every batch is new
        return denoising_loss(trainer.network, SCHEDULER, x0)

    trainer.fit(batch_loss, run.args.steps, run.args.quiet)
    return trainer.ema.model.cpu(), trainer.losses  # ema: the exponential moving average


if __name__ == "__main__":
    run.section("An MLP on five blobs")
    trained, losses = train_on(data, run)
    run.report({"losses of the first five batches": losses[:5]})
    run.report({"losses of the last five batches": losses[-5:]})
    run.remark(
        "Each batch has its own times and noise, so its loss jumps about. One batch says little.",
        "Train on batches of 32 in place of 512. How large are the jumps then?",
    )

# %% [markdown]
# ## Did it reach the floor?
#
# With $m(x)$ for the exact denoiser's answer, any model's loss is a sum of two parts:
#
# $$L = \underbrace{E\,w\,(m - x_0)^2}_{\text{the floor}} +
# \underbrace{E\,w\,(\hat x_0 - m)^2}_{\text{still to learn}} .$$
#
# For the blobs we know $m$, so we can measure the floor, on the same draws as the network. We can
# also compare scores, the gradients of $\log p_t(x)$. By Tweedie's formula (Section 3.4), an
# estimate $\hat x_0$ stands for the score $(a\,\hat x_0 - x) / \sigma^2$.


# %% 06. Against the exact answer
@torch.no_grad()
def fresh_loss(model: Model, data: Mixture, n: int, seed: int) -> float:
    """The loss on n draws that depend on the seed alone, so that models meet the same ones."""
    torch.manual_seed(seed)
    x0 = data.sample(n)  # [n, 2]
    loss_of_batch = partial(denoising_loss, model, SCHEDULER)
    return mean_in_parts(loss_of_batch, x0, size=10_000)  # a part at a time, to spare memory


def learned_score(model: Model, x: Tensor, sigma: float) -> Tensor:
    """The score that a model implies at the points x [B, 2], on the path a = 1, sigma = t."""
    t = torch.full([len(x)], sigma)  # [B]
    x0_hat = model(x, t)  # [B, 2]
    return (x0_hat - x) / sigma**2


if __name__ == "__main__":
    run.section("The network against the exact denoiser")
    reached = fresh_loss(trained, data, n, run.args.seed)
    floor = fresh_loss(best_model, data, n, run.args.seed)
    run.report({"loss of the network": reached, "loss of the exact denoiser": floor})
    # We ask for 3% above the floor at most, and allow more where few draws leave much to chance.
    run.require("loss over floor", reached / floor, most=1.03 + 30 / n)

    level = 0.5  # the sigma at which the scores are drawn
    figure = figures.training(
        losses,
        floor,
        level,
        density=partial(log_density, data, sigma=level),
        exact=partial(mixture_score, data, sigma=level),
        learned=partial(learned_score, trained, sigma=level),
    )
    run.show("training", figure)
    run.remark(
        "The network was never shown a score. Yet once it nears the floor, its arrows are right.",
        "Draw the scores at level = 0.1. Where are they wrong? Did training see points there?",
    )

# %% [markdown]
# ## A weight for each element
#
# Real data has holes: a sea temperature has no value on land, and is stored there as NaN (not a
# number). So we let each element have a weight $W \ge 0$ of its own, which is 0 in a hole:
#
# $$\text{error} = W\,(\hat x_0 - x_0)^2 .$$
#
# Multiplying is not enough, because 0 times NaN is NaN, in the gradient too.


# %% 07. Weights and holes
def weighted_error(prediction: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """weight * (prediction - target)^2 for each element. `weight` holds floats, and broadcasts.

    Where the weight is zero, the result and its gradient are zero, even if the target is NaN.
    """
    # BEGIN SOLUTION
    counts = weight > 0
    error = torch.where(counts, prediction - target, 0)  # select first, and square after
    return weight * error**2
    # END SOLUTION


if __name__ == "__main__":
    run.section("Estimates of 0 for the targets 1, NaN, 3, with the weights 1, 0, 2")
    estimates = torch.zeros(3)
    targets = torch.tensor([1.0, math.nan, 3.0])
    W = torch.tensor([1.0, 0.0, 2.0])
    run.report({"by multiplying, the total is a number": (W * targets**2).sum().isfinite()})
    run.report({"weighted_error": weighted_error(estimates, targets, W)})
    run.remark(
        "One hole spoils the plain product's total. In weighted_error it just counts for nothing.",
        "Give the hole a weight of 0.001. Is a small weight as good as none?",
    )

# %% [markdown]
# ## The same loss, for any model
#
# Later scripts need more freedom than `denoising_loss` gives. A model may take a `condition`, such
# as a class label. It may predict something other than the data, as its `prediction_type` says: the
# noise (`"epsilon"`), the `"score"`, or a blend of data and noise (`"v"` or `"velocity"`). Given
# $x$, each determines $\hat x_0$, and `convert`, from `noise_schedulers.py`, solves for it. And the
# elements may have weights:
#
# $$L = \operatorname{mean}\big[\,w(t)\ W\ (\hat x_0 - x_0)^2\,\big].$$
#
# The recipe stays the same, and you will find its five stages in `_loss`. Use it through one of two
# classes, where MSE stands for mean squared error: `loss = MSEDSMLoss(model, scheduler)`, and then
# `loss(x0)` for each batch.


# %% 08. The general loss
class _DSMLoss:
    """What the two losses share. The model predicts x0 unless `prediction_type` says otherwise.

    Of its scheduler, an x0 or score model needs only sample_time, add_noise and loss_weight. That
    is too little for `convert`, so a score model must come with its own conversion: usually
    `score_to_x0_fn=scheduler.score_to_x0`. The `reduction` is "mean", "sum" or "none".
    """

    def _loss(self, x0: Tensor, weight: Tensor | None, condition: Any) -> Tensor:
        # From here on, model(x, t) means self.model(x, t, condition), and x0 is at least float32.
        model, x0 = with_condition(self.model, x0, condition)
        scheduler = self.noise_scheduler

        t = draw_times(scheduler, x0)  # [B] draw a time for each item
        x = scheduler.add_noise(x0, t)  # [B, ...] add noise
        x0_hat = self._to_x0(model(x, t), x, t)  # [B, ...] denoise
        if weight is not None:  # W, for each element
            squared_error = weighted_error(x0_hat, x0, weight)  # [B, ...]
        else:
            squared_error = (x0_hat - x0) ** 2  # [B, ...]
        w = per_item(scheduler.loss_weight(t), x0)  # [B, 1, ...] weigh
        return reduce(w * squared_error, self.reduction)  # average

    def _to_x0(self, y: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """The estimate of the data that the model's prediction y stands for."""
        if self.prediction_type == "x0":
            return y
        if self.prediction_type == "score":
            assert self.score_to_x0_fn is not None  # __init__ refuses a score model without it
            return self.score_to_x0_fn(y, x, t)
        x0_hat, _ = convert(y, x, t, self.noise_scheduler, self.prediction_type)
        return x0_hat

    def __init__(
        self,
        model: Model,
        noise_scheduler: Any,
        prediction_type: str | None = None,
        score_to_x0_fn: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        reduction: str = "mean",
    ) -> None:
        self.model = model
        self.noise_scheduler = noise_scheduler
        self.prediction_type = "x0" if prediction_type is None else prediction_type
        self.score_to_x0_fn = score_to_x0_fn
        self.reduction = reduction
        require_prediction(self.prediction_type)
        check_loss_settings(model, noise_scheduler, prediction_type, score_to_x0_fn, reduction)


class MSEDSMLoss(_DSMLoss):
    """The loss in which every element counts alike."""

    def __call__(self, x0: Tensor, condition: Any = None) -> Tensor:
        require_floats("x0", x0)
        return self._loss(x0, weight=None, condition=condition)


class WeightedMSEDSMLoss(_DSMLoss):
    """A weight for each element. "mean" divides by all elements, those of weight zero too."""

    def __call__(self, x0: Tensor, weight: Tensor, condition: Any = None) -> Tensor:
        require_floats("x0", x0)
        weight = checked_weight(weight, x0)  # [B, ...] refuses a hole whose weight is not 0
        # weighted_error keeps holes out of the loss, but they must stay out of the model's input
        # too: one convolution would spread a NaN to its neighbours. So fill them before noising.
        filled = x0.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)  # [B, ...]
        return self._loss(filled, weight, condition)


if __name__ == "__main__":
    run.section("The general losses against the plain one, on the same draws")
    noise_model = exact_model(data, SCHEDULER, "epsilon")  # as good, but it predicts the noise
    torch.manual_seed(0)
    plain = denoising_loss(best_model, SCHEDULER, points)
    torch.manual_seed(0)
    general = MSEDSMLoss(noise_model, SCHEDULER, prediction_type="epsilon")(points)
    torch.manual_seed(0)
    doubled = WeightedMSEDSMLoss(best_model, SCHEDULER)(points, weight=torch.tensor([2.0, 2.0]))
    run.check("MSEDSMLoss of a model of the noise", general, plain, tolerance=1e-4)
    run.check("WeightedMSEDSMLoss with W = 2", doubled, 2 * plain, tolerance=1e-4)
    run.remark(
        "Both are the plain loss: the kind of prediction changes nothing, and W only multiplies.",
        "Print the loss for the weights [1, 0] and for [0, 1], each after the seed. Add the two.",
    )

# %% [markdown]
# ## Matching a score without noise
#
# Can a model $S(x)$ of the score be fitted to clean data? We want a small *Fisher divergence*,
# $\frac12 E\,\|S - \nabla \log p_\text{data}\|^2$, but do not know the true score in it.
# Integration by parts (Section 3.6) removes that, and leaves a constant plus the *implicit* loss
#
# $$E\big[\tfrac12 \|S(x)\|^2 + \nabla \cdot S(x)\big], \qquad
# \nabla \cdot S = \sum_j \frac{\partial S_j}{\partial x_j} .$$
#
# The *divergence* $\nabla \cdot S$ is the trace of $J$, the matrix of the derivatives of $S$. It
# costs a backward pass for each of the $D$ dimensions. *Sliced* score matching takes a single one,
# along a random probe $\xi$ with independent entries of mean 0 and variance 1:
#
# $$E\,[\xi^\top J\,\xi] = \nabla \cdot S .$$
#
# We try both on $N(0, \Sigma)$, whose score is $-\Sigma^{-1} x$.

# %% 09. Implicit and sliced score matching
Score = Callable[[Tensor], Tensor]  # from points [B, D] to an arrow at each, [B, D]
COVARIANCE = torch.tensor([[2.0, 1.0], [1.0, 2.0]], dtype=torch.float64)  # Sigma


def sliced_trace(score: Score, x: Tensor, probe: Tensor) -> Tensor:
    """xi^T J xi at each of the points x [B, D], for the probes xi [B, D]: [B]."""
    x = x.detach().requires_grad_()
    along_probe = (score(x) * probe).sum()  # no point affects another, so one pass serves them all
    (slope,) = torch.autograd.grad(along_probe, x, create_graph=True)  # [B, D] xi^T J
    return (slope * probe).sum(dim=1)


def implicit_loss(score: Score, x: Tensor) -> Tensor:
    """The mean of |S|^2 / 2 + div S over the clean points x [B, D]."""
    axes = torch.eye(x.shape[1]).to(x)  # [D, D] a probe along axis j picks out dS_j / dx_j
    diagonal = [sliced_trace(score, x, axis.expand_as(x)) for axis in axes]  # D passes, each [B]
    divergence = torch.stack(diagonal).sum(dim=0)  # [B]
    squared_length = (score(x) ** 2).sum(dim=1)  # [B]
    return (squared_length / 2 + divergence).mean()


def gaussian_score(x: Tensor, gain: float = 1.0) -> Tensor:
    """The score of N(0, Sigma) at x [B, 2], made wrong by any `gain` but 1."""
    return -gain * x @ COVARIANCE.inverse()


def gaussian_implicit_loss(gain: float) -> float:
    """The implicit loss of that model, on data N(0, Sigma)."""
    z = normal_points()  # [36, 2] in place of random draws: averages over these are exact here
    x = z @ torch.linalg.cholesky(COVARIANCE).T  # [36, 2] of covariance Sigma
    return implicit_loss(partial(gaussian_score, gain=gain), x).item()


def gaussian_traces(probes: Tensor) -> Tensor:
    """What each of the probes [B, 2] takes for the divergence of the true score: [B]."""
    x = torch.zeros_like(probes)  # [B, 2] any points will do, since J is the same everywhere
    return sliced_trace(gaussian_score, x, probes).detach()


if __name__ == "__main__":
    run.section("Data N(0, Sigma), where Sigma has the rows (2, 1) and (1, 2)")
    gains = [0.0, 0.5, 1.0, 1.5, 2.0]
    run.report({"gain": gains, "implicit loss": [gaussian_implicit_loss(g) for g in gains]})
    run.check("least implicit loss", gaussian_implicit_loss(1.0), -2 / 3, tolerance=1e-9)
    kinds = {"signs": (sign_points(), 4 / 9), "normals": (normal_points(), 20 / 9)}
    for name, (probes, variance) in kinds.items():
        traces = gaussian_traces(probes)  # [4] or [36]
        run.check(f"mean sliced trace, {name}", traces.mean(), -4 / 3, tolerance=1e-9)
        run.check(f"its variance, {name}", traces.var(correction=0), variance, tolerance=1e-9)
    run.remark(
        "The loss is least at the true score, which it was never told. Signs are the better probe.",
        "Print gaussian_traces(sign_points()). Why are there only two different answers?",
    )
    run.finish()
