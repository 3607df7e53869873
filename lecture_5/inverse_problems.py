# %% [markdown]
"""
# Inverse problems and editing

We have half of an image, or a shrunken copy, and want the whole. That is an *inverse problem*. Many
images fit what we saw, and a trained model knows which are likely: it is the *prior*. We want
samples of the *posterior*, the law of the images that fit, and we want them with no more training.

There are two popular ways, and both are approximations. We try them first on points whose posterior
is known, to measure how wrong they are, and then on images.

Notes: Section 5.4. Run the cells in order, or

```sh
python lecture_5/inverse_problems.py
python lecture_5/inverse_problems.py --image mine.png --mask hole.png
```
"""

# %% 01. Setup
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import per_item
from lecture_3.exact_denoiser import (
    Mixture,
    Model,
    exact_model,
    five_blobs,
    gaussian,
    log_density,
    rms,
)
from lecture_3.helpers.arguments import check_points, require_positive
from lecture_3.noise_schedulers import (
    EDMNoiseScheduler,
    LinearGaussianNoiseScheduler,
    convert,
    weights_at,
)
from lecture_3.ode_solvers import dpm_solver_2m_sde
from lecture_3.sampling import generate, sample
from lecture_4.guidance import classifier_free
from lecture_4.helpers.image_runs import add_checkpoint_flag
from lecture_4.helpers.wrappers import bound_to, gradients_at, widened
from lecture_4.image_diffusion import SCHEDULER, shared_model
from lecture_5.helpers import inverse_figures as figures
from lecture_5.helpers.corrections import even_in_pure_noise, with_condition
from lecture_5.helpers.example_images import examples
from lecture_5.helpers.observations import observed
from lecture_5.helpers.own_image import (
    add_own_image_flags,
    check_own_image_flags,
    own_problem,
    save_completions,
)
from lecture_5.helpers.training_data import add_data_flag, check_data_flag

if __name__ == "__main__":
    steps = Count(100, "solver steps; 50 or fewer also skips long training", most=10_000, least=2)
    samples = Count(4000, "posterior samples of the points", least=2)
    parser = lecture_parser("inverse_problems", "Sampling a posterior", steps, samples)
    add_checkpoint_flag(parser)
    add_data_flag(parser)
    add_own_image_flags(parser)
    run = Run(parser, flags="")
    check_data_flag(run)
    check_own_image_flags(run)
    run.introduce()
    run.remark(
        "No model learns anything about our observations: we only change how it is sampled.",
        'Write flags="--checkpoint runs/mine/model.pt" to use an image model of your own.',
    )

# %% [markdown]
# ## What we observe
#
# Of the clean data $x_0$ we see only $y = P x_0$. Here $P$ is a *projection*: it keeps a part, and
# sets the rest to 0, so applying it twice does no more than once. We need two kinds. One keeps some
# coordinates or pixels. The other keeps the mean of each block of pixels, as shrinking does.

# %% 02. Two projections
Projection = Callable[[Tensor], Tensor]  # P: from a batch to one of the same shape


def keep_first(x: Tensor) -> Tensor:
    """Of points [B, 2], keep the first coordinate."""
    return x * torch.tensor([1.0, 0.0])


def keep_top(x: Tensor) -> Tensor:
    """Of images [B, C, H, W], keep the top rows: a little under half, so that doubt remains."""
    height = x.shape[2]
    is_kept = torch.arange(height, device=x.device) < 0.45 * height  # [H]
    return x * is_kept[:, None]


def block_average(x: Tensor, side: int = 4) -> Tensor:
    """In images [B, C, H, W], each pixel becomes the mean of its block."""
    height, width = x.shape[2:]
    means = F.avg_pool2d(x, side, ceil_mode=True)  # [B, C, H / side, W / side], rounded up
    blocks = F.interpolate(means, scale_factor=side)  # each mean fills its block again
    return blocks[:, :, :height, :width]


if __name__ == "__main__":
    run.section("Block averages of a row of pixels")
    ramp = torch.arange(4.0).reshape(1, 1, 1, 4)
    once = block_average(ramp, side=2)
    twice = block_average(once, side=2)
    run.report({"x": ramp.flatten(), "P x": once.flatten(), "P P x": twice.flatten()})
    run.remark(
        "The second projection changes nothing. What the first took away is what we must guess.",
        "Find another row of four pixels with the same P x. How many are there?",
    )

# %% [markdown]
# ## A problem whose answer we know
#
# Think of an image of two pixels, $x_1$ and $x_2$: standard normals with the correlation $0.8$.
# (So $x_0$ is the whole clean pair, and 1 and 2 number its pixels.) We observe $x_1 = y$. The
# posterior of the hidden $x_2$ is then Gaussian:
#
# $$\text{mean } 0.8\,y, \qquad \text{variance } 1 - 0.8^2 .$$
#
# The exact denoiser is known too, so no error can be blamed on a network. These data have the
# variance $v = 1.8$ along the diagonal $(1, 1)$, and $v = 0.2$ across it. Under noise of size
# $\sigma$, the best estimate keeps the share $v / (v + \sigma^2)$ of each of those two parts.
#
# A model is told a time $t$, and not $\sigma$. A *scheduler* links the two: it gives $a$ and
# $\sigma$ at each $t$, and so fixes the *path* $x = a\,x_0 + \sigma \epsilon$ from data to noise.
# We use the path with $a = 1$ and $\sigma = t$. It is called EDM, after the paper *Elucidating the
# Design Space of Diffusion-Based Generative Models*.


# %% 03. Two correlated pixels
def gaussian_posterior(correlation: float, y: float) -> tuple[float, float]:
    """The mean and variance of x_2, given x_1 = y."""
    return correlation * y, 1 - correlation**2


def correlated_denoiser(x: Tensor, t: Tensor, condition: Any = None) -> Tensor:
    """The exact estimate of x0 from x = x0 + sigma eps [B, 2], for the correlation 0.8."""
    # A model's `condition` is a class label (not our y). These points have none, so it is None.
    check_points("correlated_denoiser", x, condition, dimensions=2)
    sigma = per_item(t, x)  # [B, 1] on EDM's path, the time is the noise level
    along = x.mean(dim=1, keepdim=True)  # [B, 1] the part that the two pixels share
    across = x - along  # [B, 2] and the part in which they differ
    kept_along = 1.8 / (1.8 + sigma**2)  # [B, 1] the share v / (v + sigma^2), with v = 1.8
    kept_across = 0.2 / (0.2 + sigma**2)  # [B, 1] and with v = 0.2
    return kept_along * along + kept_across * across


if __name__ == "__main__":
    run.section("The slow way to a posterior: draw many pairs, and keep those that fit")
    x_1, z = torch.randn(2, 100_000)
    x_2 = 0.8 * x_1 + 0.6 * z  # of variance 0.8^2 + 0.6^2 = 1
    kept = x_2[(x_1 - 1).abs() < 0.05]  # where x_1 is about 1
    run.report({"pairs kept, of 100,000": len(kept)})
    # Some 2400 are kept, so chance moves both numbers by about 0.012. We allow five times that.
    found = [kept.mean(), kept.var()]
    run.check("their mean and variance", found, gaussian_posterior(0.8, 1.0), tolerance=0.06)
    run.remark(
        "One pair in forty fits one observed pixel. No draw would ever fit half of an image.",
        "Keep the pairs whose x_1 is about 3. How many are left?",
    )

# %% [markdown]
# ## Correcting a model
#
# At every step a sampler asks the model for $\hat x_0$, its estimate of the clean data. Both
# methods step in just there: they *correct* $\hat x_0$ with what we observed.
#
# A model may predict something else, such as the noise. Every kind of prediction is
# $p\,x_0 + q\,\epsilon$, with weights $p$ and $q$ that Lecture 3 tabulates. So we convert the
# prediction to $\hat x_0$, correct that, and convert it back. Lecture 3's `convert` is given a
# prediction and the name of *its* kind, and always returns the pair $(\hat x_0, \hat\epsilon)$.

# %% 04. From a correction to a model
Denoiser = Callable[[Tensor, Tensor], Tensor]  # from a state x and a time t, to the estimate x0
# A correction goes from a denoiser, x and t, to a better x0.
Correction = Callable[[Denoiser, Tensor, Tensor], Tensor]


def corrected(
    model: Model, correct: Correction, scheduler: LinearGaussianNoiseScheduler, kind: str
) -> Model:
    """A model that predicts the same `kind` as this one, with the estimate that `correct` gives."""

    @wraps(model, updated=())  # it keeps the model's name, and a link back to the model
    def corrected_model(x: Tensor, t: Tensor, condition: Any = None, **options: Any) -> Tensor:
        # predict(x, t) is the model, with the class label `condition` and any further keywords,
        # `options`, filled in. This x tells it the caller's precision and use of gradients.
        predict = with_condition(model, x, condition, options)
        x = widened(x)  # half precision is too coarse for what follows

        def denoise(x: Tensor, t: Tensor) -> Tensor:
            prediction = predict(x, t)  # [B, ...] of the model's own kind
            x0, _eps = convert(prediction, x, t, scheduler, kind)
            return x0

        x0 = correct(denoise, x, t)  # [B, ...]
        # Now we hand in an "x0", to get its eps: whatever of x it does not explain is noise.
        _x0, eps = convert(x0, x, t, scheduler, "x0")  # [B, ...]
        _a, _sigma, p, q = weights_at(t, x, scheduler, kind)  # [B, 1, ..., 1] each
        return p * x0 + q * eps

    return corrected_model


EDM = EDMNoiseScheduler()  # the path x = x0 + sigma eps, for our points

if __name__ == "__main__":
    run.section("A correction that adds 1, at the state (0, 0) and sigma = 1")
    state = torch.zeros(1, 2)
    time = torch.ones(1)
    shifted = corrected(correlated_denoiser, lambda denoise, x, t: denoise(x, t) + 1, EDM, "x0")
    run.report({"the model's estimate": correlated_denoiser(state, time)[0]})
    run.report({"the corrected model's": shifted(state, time)[0]})
    run.remark(
        "The result is called just as the model is, so every solver of Lecture 3 can use it.",
        "Print generate(shifted, EDM, (1000, 2), 20).mean(). Why is it more than 1?",
    )

# %% [markdown]
# ## The first method: replacement
#
# We know a part of $x_0$, so why guess it? Take that part out of the estimate, and put $y$ in:
#
# $$\hat x_0 \leftarrow \hat x_0 - P \hat x_0 + y .$$
#
# This is the step of DDNM, the denoising diffusion null-space model.


# %% 05. Replacement
def replace_observed(x0: Tensor, y: Tensor, project: Projection) -> Tensor:
    """The estimate x0 with its observed part, `project(x0)`, exchanged for y.

    x0 and y are [B, ...], and P y = y. P may be any projection: not only one that keeps pixels.
    """
    # BEGIN SOLUTION
    hidden_part = x0 - project(x0)  # [B, ...] 0 in all that was observed
    return hidden_part + y
    # END SOLUTION


def replacement(
    model: Model,
    y: Tensor,
    project: Projection,
    scheduler: LinearGaussianNoiseScheduler,
    prediction_type: str = "x0",
) -> Model:
    """The model, with the observed part of its estimate set to y: one y for all, or one each."""

    def correct(denoise: Denoiser, x: Tensor, t: Tensor) -> Tensor:
        x0 = denoise(x, t)  # [B, ...]
        each_y = observed(y, project, x)  # [B, ...] y, checked and repeated for each item
        return replace_observed(x0, each_y, project)

    replaced = corrected(model, correct, scheduler, prediction_type)
    # The same model with the same answers, but a sampler that is given another path or another
    # kind of prediction now raises an error: our conversions would be wrong for it.
    return bound_to(replaced, "replacement", scheduler, prediction_type)


if __name__ == "__main__":
    run.section("Replacement, at the same state, when we saw x_1 = 1")
    seen = torch.tensor([1.0, 0.0])  # y
    replaced = replacement(correlated_denoiser, seen, keep_first, EDM)
    run.report({"the estimate, replaced": replaced(state, time)[0]})
    run.remark(
        "x_2 has not moved, though it goes with x_1. It will hear of y only through later states.",
        "Observe x_1 = 100. Does the estimate of x_2 care?",
    )

# %% [markdown]
# ## Which way should the hidden part move?
#
# The denoiser knows which pixels go together: nudge one pixel of its input $x$, and it changes its
# estimate of the others. Those slopes form its *Jacobian*, the matrix
# $J_{ij} = \partial \hat x_{0,i} / \partial x_j$. Send the *misfit* $y - P \hat x_0$ back through
# it, and every pixel learns which way to move:
#
# $$J^\top (y - P \hat x_0) = -\nabla_x\ \tfrac12 \|y - P \hat x_0\|^2 .$$
#
# The right side is a gradient, so one backward pass finds it, and we never build $J$.


# %% 06. The pull of the observation
def pull(x0: Tensor, x: Tensor, y: Tensor, project: Projection) -> Tensor:
    """J^T (y - P x0), shaped like x, where x0 was computed from x with gradients on.

    P is `project`. Since P is symmetric and P y = y, this is also minus the gradient, with respect
    to x, of half the summed squares of y - P x0.
    Nobody goes back through x0 again, so you may free its graph. The result needs no gradient.
    """
    # BEGIN SOLUTION
    misfit = y - project(x0)  # [B, ...]
    loss = (misfit**2).sum() / 2
    (gradient,) = torch.autograd.grad(loss, x)  # [B, ...] back through the denoiser
    return -gradient
    # END SOLUTION


if __name__ == "__main__":
    run.section("The pull at the same state, with J and without")
    J = torch.autograd.functional.jacobian(partial(correlated_denoiser, t=time), state)
    J = J.reshape(2, 2)
    run.report({"J, first row": J[0], "J, second row": J[1]})
    misfit = seen - keep_first(correlated_denoiser(state, time))[0]  # [2]
    tracked = state.clone().requires_grad_()
    by_gradient = pull(correlated_denoiser(tracked, time), tracked, seen, keep_first)[0]  # [2]
    run.check("the pull, against J^T misfit", by_gradient, J.T @ misfit, tolerance=1e-6)
    run.remark(
        "The misfit is in x_1 alone, and yet the pull reaches x_2.",
        "Set time to torch.tensor([0.1]). Why does so little reach x_2 when the noise is low?",
    )

# %% [markdown]
# ## The second method: posterior guidance
#
# How far should we follow the pull? Pretend that the true $x_0$ is Gaussian about the estimate,
# with the variance $\rho^2$ in every pixel. Bayes' rule then gives the step, as the notes show:
#
# $$\hat x_0 \leftarrow \hat x_0 + \frac{\sigma^2}{a\,\rho^2}\,J^\top (y - P \hat x_0), \qquad
# \rho^2 = \frac{\sigma^2}{a^2 + \sigma^2 / s^2} .$$
#
# As always, $x = a\,x_0 + \sigma \epsilon$. This $\rho^2$ would be exact for independent pixels
# of standard deviation $s$. After the step we replace too, so that the observed part is exact.
#
# Some paths reach pure noise, $a = 0$, where the step is $0 / 0$. There `even_in_pure_noise` takes
# the step from a slightly lower level that has some signal. On EDM's path it changes nothing.


# %% 07. Posterior guidance
@even_in_pure_noise
def estimate_and_step(
    denoise: Denoiser,
    x: Tensor,
    t: Tensor,
    scheduler: LinearGaussianNoiseScheduler,
    y: Tensor,
    project: Projection,
    s: float,
) -> tuple[Tensor, Tensor]:
    """The model's own estimate x0, and the step that the formula adds to it: [B, ...] each."""
    with gradients_at(x) as tracked:  # samplers turn gradients off, and the pull needs them
        x0 = denoise(tracked, t)  # [B, ...]
        direction = pull(x0, tracked, y, project)  # [B, ...] J^T (y - P x0)
    a, sigma = scheduler.curves(t, x)  # [B, 1, ..., 1] each
    rho_squared = sigma**2 / (a**2 + sigma**2 / s**2)  # how unsure the estimate still is
    step = sigma**2 / (a * rho_squared) * direction
    return x0.detach(), step


def posterior_guidance(
    model: Model,
    y: Tensor,
    project: Projection,
    scheduler: LinearGaussianNoiseScheduler,
    prediction_type: str = "x0",
    spread: float = 1.0,
) -> Model:
    """The model, with its whole estimate moved towards y and then replaced; `spread` is s."""
    require_positive(spread=spread)

    def correct(denoise: Denoiser, x: Tensor, t: Tensor) -> Tensor:
        each_y = observed(y, project, x)  # [B, ...]
        x0, step = estimate_and_step(denoise, x, t, scheduler, each_y, project, s=spread)
        return replace_observed(x0 + step, each_y, project)

    guided = corrected(model, correct, scheduler, prediction_type)
    return bound_to(guided, "posterior_guidance", scheduler, prediction_type)


METHODS: dict[str, Callable] = {"replacement": replacement, "guidance": posterior_guidance}

if __name__ == "__main__":
    run.section("Posterior guidance, at the same state")
    guided = posterior_guidance(correlated_denoiser, seen, keep_first, EDM)
    run.report({"the estimate, guided": guided(state, time)[0]})
    # Given x_1 = 1, x_2 is Gaussian. The state is one more look at it, with noise of variance t^2.
    mean, variance = gaussian_posterior(0.8, 1.0)
    trust = variance / (variance + time[0] ** 2)  # how far that look moves us
    run.report({"the best estimate of x_2": mean + trust * (state[0, 1] - mean)})
    run.remark(
        "Replacement left x_2 at 0. Guidance takes it most of the way to the best estimate.",
        "Pass spread=0.825. The pretence is then right: compare the two estimates.",
    )

# %% [markdown]
# ## A harder problem whose answer we know
#
# A Gaussian prior flatters a method that pretends things are Gaussian. So we also take Lecture 3's
# five round blobs. Within one blob $x_1$ says nothing about $x_2$. So observing $x_1 = y$ changes
# only how likely each blob is. Blob $i$ has weight $\pi_i$, mean $\mu_i$ and deviation $s_i$:
#
# $$\text{new } \pi_i \ \propto\ \pi_i\ N(y;\ \mu_{i,1},\ s_i^2).$$


# %% 08. The posterior of a mixture
def mixture_posterior(data: Mixture, y: float) -> Mixture:
    """The law of x_2, given x_1 = y."""
    law_of_x_1 = torch.distributions.Normal(data.means[:, 0], data.stds)  # one for each blob
    log_weights = data.weights.log() + law_of_x_1.log_prob(torch.tensor(y))  # [blobs]
    weights = log_weights.softmax(dim=0)  # out of logarithms, and scaled to sum to 1
    return Mixture(weights, data.means[:, 1:], data.stds)


def mean_and_variance(law: Mixture) -> list[Tensor]:
    """Of a mixture in one dimension."""
    centres = law.means[:, 0]  # [blobs]
    mean = (law.weights * centres).sum()
    within_blobs = (law.weights * law.stds**2).sum()
    between_blobs = (law.weights * (centres - mean) ** 2).sum()
    return [mean, within_blobs + between_blobs]


if __name__ == "__main__":
    run.section("Five blobs, when we saw x_1 = 1.25")
    blobs = five_blobs()
    run.report({"x_1 of each blob's centre": blobs.means[:, 0], "its weight before": blobs.weights})
    run.report({"its weight after": mixture_posterior(blobs, 1.25).weights})
    run.remark(
        "Only the two blobs near x_1 = 1.25 keep any weight. No one Gaussian fits two blobs.",
        "Observe x_1 = -1.5 instead. Which blobs are left?",
    )

# %% [markdown]
# ## Both methods against the truth
#
# Now we sample with each corrected model, and compare its $x_2$ with the exact posterior. The
# denoisers are exact, so a gap that more steps and samples do not close is the method's own *bias*.
#
# Lecture 3's `generate` starts from pure noise and steps down to samples, by a rule called a
# *solver*. Ours is `dpm_solver_2m_sde`, the one that Lecture 4's image model uses. It refines each
# estimate with the one before, and swaps some of the noise for fresh noise at every step.


# %% 09. Measuring the bias
def second_coordinate(method: Callable, model: Model, y: float, n: int, steps: int) -> Tensor:
    """n samples of x_2, given x_1 = y, by this method: [n]."""
    conditioned = method(model, torch.tensor([y, 0.0]), keep_first, EDM)
    points = generate(conditioned, EDM, shape=(n, 2), num_steps=steps, solver=dpm_solver_2m_sde)
    return points[:, 1]


if __name__ == "__main__":
    run.section("Observing x_1")
    n = run.args.samples
    mean, variance = gaussian_posterior(0.8, 1.0)
    cases = {  # the prior's denoiser, y, and the exact posterior
        "correlated": (correlated_denoiser, 1.0, gaussian(mean, math.sqrt(variance))),
        "five blobs": (exact_model(blobs, EDM), 1.25, mixture_posterior(blobs, 1.25)),
    }
    panels = {}
    for prior, (denoiser, y, exact) in cases.items():
        case = f"{prior}, y = {y:g}"
        run.report({f"{case}: mean, variance": mean_and_variance(exact)})
        drawn = {}
        for name, method in METHODS.items():
            drawn[name] = second_coordinate(method, denoiser, y, n, run.args.steps)  # [n]
            run.report({f"  {name}, {prior}": [drawn[name].mean(), drawn[name].var()]})
        if prior == "correlated":
            # Guidance is about 0.04 off here. We allow 0.1, and five times what chance adds.
            bias = (drawn["guidance"].mean() - mean).abs()
            run.require("  its bias in the mean", bias, most=0.1 + 3 / math.sqrt(n))
        panels[case] = (partial(log_density, exact), drawn)
    run.show("posteriors", figures.posteriors(panels))
    run.remark(
        "On the Gaussian, guidance is close and replacement is not. On the blobs, both are off.",
        "Run with --steps 1000. Do smaller steps cure either method?",
    )

# %% [markdown]
# ## Completing an image
#
# The same two methods, around Lecture 4's model. Filling in a hidden part is called *inpainting*;
# undoing a shrinking is enlarging, or *super-resolution*. We report the root mean square (RMS) of
# the gap to the true image, though the truth is only one good answer.
#
# We tell the model each drawing's class, as one tells a photo editor what to paint in. That leaves
# it to find the place, the size and the tilt. One more row shows guidance without that help.
#
# Guidance's $s$ stands for our doubt about a pixel. Lecture 4's Gaussian guess missed a pixel by
# about 0.4, so we take $s = 0.4$. That pulls harder than the $s = 1$ of our points.
#
# Pixels run from -1 (black) to 1 (white). `SCHEDULER` is the image model's scheduler: EDM's path
# again, with a range of noise levels of its own.


# %% 10. Inpainting and enlarging
IMAGE_METHODS: dict[str, Callable] = {
    "replacement": replacement,
    "guidance": partial(posterior_guidance, spread=0.4),
}


def solve(
    method: Callable, model: Model, y: Tensor, project: Projection, labels: Tensor, steps: int
) -> Tensor:
    """An image for each of the `labels` [B], which fits its observation in y [B or 1, C, H, W]."""
    conditioned = method(model, y, project, SCHEDULER)
    return generate(
        conditioned,
        SCHEDULER,
        (len(labels), *y.shape[1:]),
        num_steps=steps,
        solver=dpm_solver_2m_sde,
        condition=labels,
        device=y.device,
        clip=1.0,  # the model clips its own estimate, but a correction can push it out again
    )


if __name__ == "__main__":
    run.section("Images")
    model = shared_model(run)  # Lecture 4's model: loaded, or trained now if none is saved
    images, labels = examples(run, model)  # [10, C, H, W] and [10]
    no_labels = torch.full_like(labels, model.any_class)  # [10] the label that means "any"
    ways = {name: (method, labels) for name, method in IMAGE_METHODS.items()}
    ways["guidance, no label"] = (IMAGE_METHODS["guidance"], no_labels)
    rows = {"truth": images}
    for task, project in {"inpainting": keep_top, "4 x enlarging": block_average}.items():
        observations = project(images)  # [10, C, H, W] y: all that the methods see of the images
        rows[f"{task}\nobserved"] = observations
        for name, (method, told) in ways.items():
            answers = solve(method, model, observations, project, told, run.args.steps)
            run.report({f"RMS error, {task} by {name}": rms(answers - images)})
            rows[f"{task}\n{name}"] = answers  # [10, C, H, W]
    run.show("completions", figures.completions(rows))
    run.remark(
        "Guidance finds a whole drawing that fits. Replacement fits too, but more often bends the "
        "shape to do so. With no label, the hidden half may belong to another class.",
        "In keep_top, keep 0.3 of the height. Do the samples stray further?",
    )

# %% [markdown]
# ## Editing
#
# To turn an image into another class, go up the noise levels, and come down with the new label.
# There are two ways up. *Noising* adds fresh noise, and so forgets a part of the image at random.
# *Inversion* runs the sampler backwards.
#
# So in place of `generate` we call `sample`, which carries a given state through given levels, up
# or down. We also change the solver, to `sample`'s default, DDIM (denoising diffusion implicit
# models). It draws no random numbers, so coming down with the old label undoes the way up.
#
# The state still shows the old shape, and a new label alone is often too weak to overrule it. So
# we strengthen the label by classifier-free guidance (Section 4.1).

# %% 11. Noising against inversion
if __name__ == "__main__":
    run.section("Editing")
    top = 3.0  # the sigma at which we turn: the class can change, and some layout stays
    down = replace(SCHEDULER, sigma_max=top).timesteps(run.args.steps)  # from `top` to 0
    up = down[:-1].flip(0)  # the same levels, rising. No step can start from sigma = 0
    new_labels = (labels + 1) % max(1, len(model.settings.classes))  # each asks for the next class
    insistent = classifier_free(model, scale=3)
    carry = partial(sample, clip=1.0)  # that guidance can push an estimate past black or white

    inverted = carry(model, SCHEDULER, images, up, condition=labels)  # [10, C, H, W]
    noised = images + top * torch.randn_like(images)  # [10, C, H, W]
    edits = {
        "inverted, same label": carry(model, SCHEDULER, inverted, down, condition=labels),
        "inverted, new label": carry(insistent, SCHEDULER, inverted, down, condition=new_labels),
        "noised, new label": carry(insistent, SCHEDULER, noised, down, condition=new_labels),
    }
    for name, edited in edits.items():
        run.report({f"RMS change, {name}": rms(edited - images)})
    run.show("editing", figures.editing(images, edits, new_labels, model.settings.classes, top))
    run.remark(
        "The old label brings the image back, and a new one changes its class. Inversion keeps "
        "more of the old drawing than noising does.",
        "Turn at top = 1.0, or set the scale to 1. Does the new label still get its way?",
    )

# %% [markdown]
# ## An image of your own
#
# Give a picture as `--image`, and as `--mask` another of the same proportions: **white where the
# image is missing**, and black where it is known. Or erase a part of the picture, so that it is
# transparent there, and give no mask. `--label` names the class that the result should have.
#
# The picture is cropped and shrunk to the model's size. A mask is one more projection: it keeps
# the known pixels.


# %% 12. Completing your own image
def complete(
    method: Callable, model: Any, y: Tensor, is_kept: Tensor, label: int, steps: int
) -> Tensor:
    """Seven images [7, C, H, W] that agree with y [1, C, H, W] wherever `is_kept` [1, 1, H, W]."""

    def keep_known(x: Tensor) -> Tensor:
        return x * is_kept

    labels = torch.full([7], label, device=y.device)  # [7] the number after the last class is "any"
    return solve(method, model, y, keep_known, labels, steps)


if __name__ == "__main__":
    run.section("Your own image")
    if run.args.image:
        known, is_kept, label = own_problem(run, model)  # `known` is our y
        completions = {}
        for name, method in IMAGE_METHODS.items():
            completions[name] = complete(method, model, known, is_kept, label, run.args.steps)
        save_completions(run, known, completions)  # as files, and as a figure
    else:
        run.report({"your own image": "skipped: give --image and --mask"})
    run.remark(
        "The model can only fill in what it has learned, so the picture should be like its data.",
        'Write flags="--image mine.png --mask hole.png" in the first cell. Then add a --label.',
    )
    run.finish()
