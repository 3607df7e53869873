# %% [markdown]
"""
# Forward diffusion

A diffusion model learns to undo noise, so it needs a way to add it. A thousand small doses of noise
turn any image into a standard Gaussian, and one formula jumps to any dose at once. `first_model.py`
took that formula on trust. Here we build it for images, find its continuous limit, and measure that
it is right.

In a shape such as `# [B, C, H, W]`, the letters are the batch's size and an image's channels,
height and width. Some functions are exercises: the student's handout leaves their last lines blank.

Notes: Sections 3.2 and 3.3. Run the cells in order, or

```sh
python lecture_3/forward_diffusion.py --steps 20
python lecture_3/forward_diffusion.py --data my_photos/
```

The process always has 1000 steps. `--steps` is at how many of them the last cell measures it.
"""

# %% 01. Setup
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from cis6270.data import add_image_flags, image_source
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import in_parts
from lecture_3.helpers import forward_figures as figures
from lecture_3.helpers.forward_checks import (
    levels_to_measure,
    require_draws,
    require_levels,
    require_signal,
)

# What stands under this `if` runs when you run the script or a cell, and not when it is imported.
if __name__ == "__main__":
    steps = Count(16, "noise levels at which the corruption law is measured", most=1000)
    samples = Count(1024, "draws at each level", least=2)
    title = "The variance-preserving corruption"
    parser = lecture_parser("forward_diffusion", title, steps, samples)
    add_image_flags(parser, size=40)
    run = Run(parser, flags="")  # it prints, checks and saves what the cells find

    data = image_source(run.args.data, run.args.size, run.args.channels, limit=10, labelled=False)
    images = data.images[-4:]  # [4, C, H, W], from -1 (black) to 1 (white)
    run.introduce()
    run.report({"images: count, channels, height, width": list(images.shape)})
    run.remark(
        "Pixels run from -1 to 1, so an image is about as large as standard noise.",
        'In a notebook, flags go in this cell: write flags="--steps 20" and run it again.',
    )

# %% [markdown]
# ## The schedule
#
# Step $k$ keeps a share $\alpha_k = 1 - \beta_k$ of the variance, and fills the rest with noise.
# After $k$ steps the share that is left of the original is the product of those shares:
#
# $$\bar\alpha_k = \alpha_1 \alpha_2 \cdots \alpha_k .$$
#
# A size is the square root of a variance, so the signal and the noise then have the sizes
#
# $$a_k = \sqrt{\bar\alpha_k}, \qquad \sigma_k = \sqrt{1 - \bar\alpha_k}.$$


# %% 02. The schedule
def noise_tables(step_betas: Tensor) -> Tensor:
    """From beta_1..beta_K, the five rows beta, alpha, abar, a, sigma: [5, K + 1].

    Each row is indexed by k itself. Entry 0 is the clean data, to which no noise has been added.
    """
    beta = torch.cat([step_betas.new_zeros(1), step_betas])  # [K + 1] the noise that step k adds
    alpha = 1 - beta  # [K + 1] the share that step k keeps
    abar = alpha.cumprod(dim=0)  # [K + 1] the share that steps 1 to k keep
    a = abar.sqrt()  # [K + 1] the size of the signal
    sigma = (1 - abar).sqrt()  # [K + 1] the size of the noise
    return torch.stack([beta, alpha, abar, a, sigma])


def linear_betas(num_steps: int) -> Tensor:
    """beta_1..beta_K for K = `num_steps`, rising evenly: [K]."""
    # Ho et al. chose these ends for 1000 steps: each step is small, and together they erase all.
    # We work in float64, since in float32 the first 1 - abar would keep only three digits.
    for_1000_steps = torch.linspace(1e-4, 0.02, num_steps, dtype=torch.float64)
    return for_1000_steps * (1000 / num_steps)  # fewer steps must each add more


K = 1000
betas, alphas, alphas_cumprod, a, sigma = noise_tables(linear_betas(K)).float()  # [K + 1] each

if __name__ == "__main__":
    run.section("The schedule")
    run.report({"abar_207": alphas_cumprod[207], "a_500": a[500]})
    mostly_noise = torch.arange(K + 1)[sigma > a]  # the steps at which the noise is the larger
    run.report({"first k with more noise than signal": mostly_noise[0]})
    total_variance = a**2 + sigma**2  # [K + 1] of noised data whose own variance is 1
    run.check("largest a^2 + sigma^2", total_variance.max(), 1.0, tolerance=1e-6)
    run.check("smallest a^2 + sigma^2", total_variance.min(), 1.0, tolerance=1e-6)
    run.remark(
        "The total variance is 1 at every step: that is why it is called variance preserving.",
        "Halve the last beta, 0.02. How much signal, a[K], is then left at the end?",
    )

# %% [markdown]
# ## The slow way: one step at a time
#
# Each step shrinks the last result a little, and adds fresh standard noise $z_k$:
#
# $$x_k = \sqrt{\alpha_k}\ x_{k-1} + \sqrt{\beta_k}\ z_k .$$
#
# If the tables are right, then after $k$ steps a pixel has the mean $a_k x_0$ and the standard
# deviation $\sigma_k$.


# %% 03. Step by step
def noise_step_by_step(x_0: Tensor, k: int) -> Tensor:
    """x_k, by taking all k steps. It has the shape of `x_0`."""
    x = x_0
    for step in range(1, k + 1):
        z = torch.randn_like(x)  # fresh noise for every step
        x = alphas[step].sqrt() * x + betas[step].sqrt() * z
    return x


if __name__ == "__main__":
    run.section("207 steps, from 10,000 copies of the pixel 0.5")
    copies = noise_step_by_step(torch.full([10_000], 0.5), 207)  # [10000]
    # The mean of 10,000 draws errs by about sigma / 100 = 0.006. We allow five times that.
    run.check("their mean, against a_k x_0", copies.mean(), a[207] * 0.5, tolerance=0.03)
    run.check("their deviation, against sigma_k", copies.std(), sigma[207], tolerance=0.03)
    run.remark(
        "The tables foretell where 207 random steps lead, without taking any of them.",
        "Take all 1000 steps, from 0.5 and from -1. Can you still tell the two starts apart?",
    )

# %% [markdown]
# ## The quick way: any level in one jump
#
# A sum of independent Gaussian noises is one Gaussian noise. So a single draw $\epsilon$ does the
# work of all $k$ steps:
#
# $$x_k = a_k x_0 + \sigma_k \epsilon, \qquad \epsilon \sim N(0, I).$$
#
# Papers write the law of $x_k$ as $q(x_k \mid x_0)$, which gives `q_sample` its name. In training
# every image of a batch has its own $k$, and `extract` looks up its $a_k$ and $\sigma_k$.


# %% 04. One jump
def q_sample(x_0: Tensor, k: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Corrupt item i of the batch `x_0` [B, ...] to level `k[i]`; return x_k and the noise used.

    The tables `a` and `sigma` are indexed by k itself: level 0 is clean.
    """
    k = torch.as_tensor(k, device=x_0.device)  # [B]
    if noise is None:
        noise = torch.randn_like(x_0)  # [B, ...] epsilon
    # BEGIN SOLUTION
    a_k = extract(a, k, x_0.shape)  # [B, 1, ..., 1]
    sigma_k = extract(sigma, k, x_0.shape)  # [B, 1, ..., 1]
    x_k = a_k * x_0 + sigma_k * noise  # [B, ...]
    return x_k, noise
    # END SOLUTION


def extract(schedule: Tensor, k: Tensor, shape: Sequence[int]) -> Tensor:
    """The entries `schedule[k]`, one for each item of a batch, ready to multiply that batch.

    `k` is [B] and `shape` is the batch's shape, (B, ...). The result is [B, 1, ..., 1], with as
    many dimensions as `shape`: torch repeats a dimension of length 1 to fit the other factor.
    """
    require_levels(k, last=len(schedule) - 1)
    schedule = schedule.to(k.device)
    # BEGIN SOLUTION
    entries = schedule[k]  # [B]
    ones = [1] * (len(shape) - 1)  # a 1 for each dimension after the batch's
    return entries.reshape(-1, *ones)  # [B, 1, ..., 1]
    # END SOLUTION


if __name__ == "__main__":
    run.section("One jump")
    pixel, _ = q_sample(torch.tensor([0.5]), torch.tensor([207]), noise=torch.tensor([-1.0]))
    run.report({"x_207 for x_0 = 0.5, eps = -1": pixel[0]})

    shared_noise = torch.randn_like(images)  # the same at every level, so that only k changes
    noised = {}
    for level in (0, 25, 50, 100, 175, 260, 400, 600, 1000):
        level_of_each = torch.full([len(images)], level)  # [4]
        noised[level], _ = q_sample(images, level_of_each, shared_noise)  # [4, C, H, W]
    run.show("corruption", figures.corruption(noised, signal=a))
    run.remark(
        "At k = 260, with as much noise as signal, the shapes still show. By 600 they are gone.",
        "Give --data a folder of your own photographs. At which k do you lose them?",
    )

# %% [markdown]
# ## The continuous curve
#
# Write $t = k / K$, and let the steps grow ever finer. Step $k$ then adds $\beta(t) / K$, where
# $\beta(t)$ is a rate. The logarithm of the product $\bar\alpha_k$ is a sum, which becomes an
# integral:
#
# $$\beta(t) = 0.1 + 19.9\,t, \qquad B(t) = \int_0^t \beta(\tau)\,d\tau = 0.1\,t + 9.95\,t^2,
# \qquad a_t = e^{-B(t)/2}.$$


# %% 05. Continuous time
def continuous_signal(t: Tensor | float) -> Tensor:
    """a_t = exp(-B(t) / 2), shaped like t, where B(t) is `integrated_rate(t)`, for any t >= 0."""
    if not isinstance(t, Tensor):
        t = torch.tensor(t, dtype=torch.float64)
    # BEGIN SOLUTION
    integral = integrated_rate(t)  # B(t)
    return torch.exp(-integral / 2)
    # END SOLUTION


def noising_rate(t: Tensor | float) -> Tensor | float:
    """beta(t), the rate at which noise replaces signal."""
    return 0.1 + 19.9 * t  # K times the schedule's betas: from 0.1 at t = 0 to 20 at t = 1


def integrated_rate(t: Tensor, beta_min: float = 0.1, beta_d: float = 19.9) -> Tensor:
    """B(t), the integral from 0 to t of a rate that starts at `beta_min` and has slope `beta_d`."""
    return beta_min * t + beta_d * t**2 / 2


def curve_tables() -> tuple[Tensor, Tensor]:
    """a and sigma of the continuous curve, at the schedule's times k / K: [K + 1] each."""
    t = torch.arange(K + 1, dtype=torch.float64) / K
    a_t = continuous_signal(t)
    sigma_t = (1 - a_t**2).sqrt()
    return a_t, sigma_t


def gap_to_curve() -> Tensor:
    """How far the schedule's a_k lies from the curve, at each k: [K + 1]."""
    # The tables again, in float64: float32's rounding would move the k of the largest gap.
    _, _, _, a_k, _ = noise_tables(linear_betas(K))
    a_t, _ = curve_tables()
    return (a_k - a_t).abs()


if __name__ == "__main__":
    run.section("The schedule's grid of steps, against the curve")
    a_curve, sigma_curve = curve_tables()
    run.report({"a_207: grid, curve": [a[207], a_curve[207]]})
    run.report({"sigma_207: grid, curve": [sigma[207], sigma_curve[207]]})
    run.report({"a_1000: grid, curve": [a[K], a_curve[K]]})
    gap = gap_to_curve()
    run.report({"largest gap in a, and its k": [gap.max(), gap.argmax()]})
    run.show("schedule", figures.schedule(grid=(a, sigma), curve=(a_curve, sigma_curve)))
    run.remark(
        "The dots of the grid sit on the curve, to within a thousandth.",
        "Print gap[[10, 100, 600, 1000]]. Why does the gap shrink again towards the end?",
    )

# %% [markdown]
# ## From a level back to its time
#
# When has the signal fallen to a given $a_t$? By the last formula, when $B(t) = -2 \log a_t$. That
# is a quadratic equation in $t$, and we want the root that is not negative:
#
# $$9.95\,t^2 + 0.1\,t - B = 0, \qquad
# t = \frac{\sqrt{0.1^2 + 4 \cdot 9.95\,B} - 0.1}{2 \cdot 9.95}.$$


# %% 06. The time of a level
def level_time(a_t: float) -> dict[str, float]:
    """When does the curve fall to the signal `a_t`, where 0 < a_t <= 1?

    Return that time, the noise level and the noising rate there, under the keys "t", "sigma_t"
    and "beta_t". The time is the root t >= 0 of B(t) = -2 log a_t, and may be above 1.
    All three are floats, with all their digits: Python's own, or NumPy's float64.
    """
    require_signal(a_t)
    # BEGIN SOLUTION
    integral = -2 * math.log(a_t)  # B(t)
    discriminant = 0.1**2 + 4 * 9.95 * integral
    t = (math.sqrt(discriminant) - 0.1) / (2 * 9.95)
    sigma_t = math.sqrt(1 - a_t**2)
    return {"t": t, "sigma_t": sigma_t, "beta_t": float(noising_rate(t))}
    # END SOLUTION


if __name__ == "__main__":
    run.section("When the signal reaches four sizes")
    signals = [0.98, 0.8, 0.35, 0.04]
    run.report({"a_t": signals})
    for name in ("t", "sigma_t", "beta_t"):
        run.report({name: [level_time(signal)[name] for signal in signals]})
    halfway = level_time(math.sqrt(0.5))  # signal and noise each have half of the variance
    run.report({"t where a_t = sigma_t = 0.7071": halfway["t"]}, places=5)
    there_and_back = continuous_signal(level_time(0.8)["t"])
    run.check("a_t at the time found for 0.8", there_and_back, 0.8, tolerance=1e-9)
    run.remark(
        "Noise overtakes the signal at t = 0.26, so three quarters of the process is mostly noise.",
        "Ask for level_time(0.001). Why is its time later than 1?",
    )

# %% [markdown]
# ## One training example by hand
#
# A network will see $x_k$ and guess the noise in it; a hat marks a guess. Its loss is
# $\operatorname{mean}\,(\hat\epsilon - \epsilon)^2$. Solving $x_k = a_k x_0 + \sigma_k \epsilon$
# for $x_0$ turns its guess of the noise into a guess of the clean data:
#
# $$\hat x_0 = (x_k - \sigma_k \hat\epsilon) / a_k .$$
#
# The same noise also gives $-\epsilon / \sigma_k$, the gradient of $\log q(x_k \mid x_0)$, which
# points from $x_k$ back towards $a_k x_0$. We report it as the *score target*. Nothing depends on
# it until Section 3.4.

# %% 07. A worked batch
Numbers = Tensor | Sequence[float]


def worked_batch(abar: float, x_0: Numbers, epsilon: Numbers, predicted: Numbers) -> dict:
    """Every quantity of one training step, at a level that keeps `abar` of the variance."""
    x_0 = torch.as_tensor(x_0, dtype=torch.float64)  # [3] clean pixels
    epsilon = torch.as_tensor(epsilon, dtype=torch.float64)  # [3] the noise that is added
    predicted = torch.as_tensor(predicted, dtype=torch.float64)  # [3] a network's guess of it

    a_k = math.sqrt(abar)
    sigma_k = math.sqrt(1 - abar)
    x_k = a_k * x_0 + sigma_k * epsilon  # [3] what the network sees
    loss = ((predicted - epsilon) ** 2).mean()
    x_0_hat = (x_k - sigma_k * predicted) / a_k  # [3] the clean pixels that its guess implies
    score = -epsilon / sigma_k  # [3]
    return {
        "a_k": a_k,
        "sigma_k": sigma_k,
        "x_k": x_k.tolist(),
        "loss": loss.item(),
        "score_targets": score.tolist(),
        "x_0_hat": x_0_hat.tolist(),
    }


# The example of the notes: abar, x_0, epsilon, and the network's guess of epsilon.
EXAMPLE = 0.8, (2.0, -1.0, 0.5), (0.5, -0.2, 1.0), (0.4, -0.1, 0.8)

if __name__ == "__main__":
    run.section("A worked batch at abar = 0.8")
    run.report(worked_batch(*EXAMPLE))
    run.remark(
        "The guess of the noise is a little off, and so x_0_hat is a little off (2, -1, 0.5).",
        "Lower abar to 0.01. The loss stays the same; what happens to x_0_hat?",
    )

# %% [markdown]
# ## Measuring the law
#
# Noise one image $R$ times. Each pixel's mean should be near $a_k x_0$, and its variance near
# $\sigma_k^2$. Near, not equal: chance alone leaves a gap. A pixel's mean errs by a normal amount
# of standard deviation $\sigma_k / \sqrt R$. The variance, averaged over $D$ pixels, errs by one of
# $\sigma_k^2 \sqrt{2 / (D (R - 1))}$. The absolute value of a normal amount is on average
# $\sqrt{2 / \pi}$ times its standard deviation, so the two gaps are on average
#
# $$\sigma_k \sqrt{\frac{2}{\pi R}} \qquad \text{and} \qquad
# \sigma_k^2 \sqrt{\frac{4}{\pi D (R - 1)}} .$$


# %% 08. The law, measured
def mean_and_variance(
    pixels: Tensor, k: int, repeats: int, generator: torch.Generator | None = None
) -> Tensor:
    """Noise the `pixels` [D] to level k, R = `repeats` times. Each one's two moments: [D, 2]."""
    copies = pixels.expand(repeats, -1)  # [R, D]
    noise = torch.randn(repeats, len(pixels), generator=generator)  # [R, D]
    x_k, _ = q_sample(copies, torch.full([repeats], k), noise)  # [R, D]
    mean = x_k.mean(dim=0)  # [D] over the R draws
    variance = ((x_k - mean) ** 2).sum(dim=0) / (repeats - 1)  # [D] x_k.var(dim=0), but quicker
    return torch.stack([mean, variance], dim=1)


def measure_law(
    x_0: Tensor, levels: int | Sequence[int], repeats: int, generator: torch.Generator | None = None
) -> dict[str, float]:
    """The largest gaps in the mean and in the variance, over several levels.

    `levels` is a list of k, or a count of levels, which are then spread evenly from K down to 1.
    """
    require_draws(repeats)
    pixels = x_0.detach().cpu().flatten()  # [D]
    mean_gaps, variance_gaps = [], []
    for k in levels_to_measure(levels, last=K):
        measure = partial(mean_and_variance, k=k, repeats=repeats, generator=generator)
        # This is measure(pixels), but a part of them at a time, so that many draws fit in memory.
        moments = in_parts(measure, pixels, size=max(1, 2**21 // repeats))  # [D, 2]
        mean = moments[:, 0]  # [D]
        variance = moments[:, 1]  # [D]
        mean_gaps.append((mean - a[k] * pixels).abs().mean())  # each pixel has a mean of its own
        variance_gaps.append((variance.mean() - sigma[k] ** 2).abs())  # all share one variance
    # torch's max keeps a NaN. Python's could drop it, and a broken q_sample would look perfect.
    return {
        "mean_gap": torch.stack(mean_gaps).max().item(),
        "variance_gap": torch.stack(variance_gaps).max().item(),
    }


def expected_gap(repeats: int) -> float:
    """The gap that chance leaves in a pixel's mean at sigma = 1, the noisiest level."""
    return math.sqrt(2 / (math.pi * repeats))


if __name__ == "__main__":
    run.section("The law, measured")
    R = run.args.samples
    D = images[0].numel()
    gaps = measure_law(images[0], levels=run.args.steps, repeats=R)
    # The largest gaps come from the noisiest levels, so we compare with chance at sigma = 1.

    # mean_gap is an average of D gaps. It should be close to the expected one, on either side:
    # within about 1 / sqrt(D) of its size. We allow six times that.
    allowed = 6 * expected_gap(R) / math.sqrt(D)
    run.check("mean_gap", gaps["mean_gap"], expected_gap(R), tolerance=allowed)

    # variance_gap is a single gap, so luck can make it tiny, and only a large one means a fault.
    # Eight times the average gap is six standard deviations again.
    by_chance = math.sqrt(4 / (math.pi * D * (R - 1)))
    run.check("variance_gap", gaps["variance_gap"], 0.0, tolerance=8 * by_chance)
    run.report({"variance_gap by chance, at one level": by_chance})

    counts = [4, 16, 64, 256, 1024]
    measured = [measure_law(images[0], [K], count)["mean_gap"] for count in counts]
    run.show("gap", figures.gap(counts, measured, [expected_gap(count) for count in counts]))
    run.remark(
        "mean_gap is not zero, and is just as large as chance should make it. variance_gap is the "
        "largest over the levels, so it can be a few times one level's.",
        "In q_sample, multiply the noise by sigma_k**2 in place of sigma_k. Which check misses?",
    )
    run.finish()
