# %% [markdown]
"""
# Scoring a reconstruction

A conditional model often rebuilds something that was also measured: the *target*. How close did it
come? Three common scores (L1, PSNR and SSIM) compare one prediction with one target. Where the
target is uncertain, they can favour a cautious average over a true sample. A fourth, CRPS, scores
several samples together, and is best when they vary as much as the truth does. Last, a rank
histogram shows whether they vary too little or too much.

Real targets have gaps, so we score only the pixels that were observed.

Notes: Section 4.4. Run the cells in order, or

```sh
python lecture_4/reconstruction_metrics.py
```
"""

# %% 01. Setup
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cis6270.data import toy_images
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import per_item
from lecture_4.helpers import metric_figures as figures
from lecture_4.helpers.field_checks import (
    checked_ensemble,
    checked_mask,
    checked_range,
    comparable,
    observed_cases,
)
from lecture_4.helpers.windows import observed_level, observed_pixels

if __name__ == "__main__":
    steps = Count(13, "ensemble spreads tried", most=1000)
    samples = Count(20_000, "forecasts scored at each spread", least=2)
    parser = lecture_parser("reconstruction_metrics", "Scoring a reconstruction", steps, samples)
    run = Run(parser, flags="")
    run.introduce()
    run.remark(
        "Both settings are for the last cells. No model is needed: we make the errors ourselves.",
        'Write flags="--samples 100" in this cell. How far do the last two figures stray?',
    )

# %% [markdown]
# ## An average over what was observed
#
# A *mask* is true at the observed pixels. The others may hold anything, even NaN (not a number).
# For images [B, C, H, W] it has their shape, or a 1 where it is shared: one of [B, 1, H, W] serves
# all the channels, and a plain [H, W] all the images too.
#
# $$\text{masked mean} = \frac{\text{sum of the observed values}}{\text{number of them}} .$$
#
# With nothing observed this is $0 / 0$, which is NaN, and rightly so: no score is not a perfect
# score. Our first score, **L1**, is the masked mean of $|\text{prediction} - \text{target}|$.


# %% 02. The masked mean, and L1
def masked_mean(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """For each item of `values` [B, ...], the mean where `mask` is true, [B]; NaN if it never is.

    Values outside the mask, even NaN, have no effect. A NaN inside it makes that item's mean NaN.
    """
    if mask is None:
        return values.flatten(1).mean(dim=1)
    mask = checked_mask(mask, values).expand_as(values)  # [B, ...] True or False for every value
    # BEGIN SOLUTION
    observed = torch.where(mask, values, 0)  # [B, ...] selected, since 0 times NaN is still NaN
    total = observed.flatten(1).sum(dim=1)  # [B]
    count = mask.flatten(1).sum(dim=1)  # [B]
    return total / count
    # END SOLUTION


def l1(prediction: Tensor, target: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The mean absolute error of each item, [B]."""
    prediction, target = comparable(prediction, target, mask)  # as floats, of one shape
    error = prediction - target  # [B, ...]
    return masked_mean(error.abs(), mask)


if __name__ == "__main__":
    run.section("Predicting zeros, where the target is 1, 3 and a gap")
    gappy = torch.tensor([[1.0, 3.0, math.nan]])  # [1, 3]
    zeros = torch.zeros(1, 3)
    run.report({"L1 with no mask": l1(zeros, gappy)[0]})
    run.check("L1 under the mask", l1(zeros, gappy, mask=gappy.isfinite())[0], 2.0, tolerance=1e-6)
    run.remark(
        "One gap spoils a plain mean. The masked mean is (1 + 3) / 2, over two pixels, not three.",
        "Fill the gap with 0 and use no mask. Why is the score then too good?",
    )

# %% [markdown]
# ## Peak signal-to-noise ratio (PSNR)
#
# Is a mean squared error (MSE) of 0.04 small? That depends on the *range* $R$ of the data: the
# greatest value that a pixel may have, less the least. PSNR compares the two, in decibels (dB):
#
# $$\text{PSNR} = 10 \log_{10} \frac{R^2}{\text{MSE}} .$$
#
# Higher is better, and halving every error adds 6 dB.


# %% 03. PSNR
def psnr(
    prediction: Tensor, target: Tensor, *, data_range: float | Tensor, mask: Tensor | None = None
) -> Tensor:
    """The PSNR in dB of each item, [B], from its mean squared error under the mask.

    It is infinite for a perfect prediction, and NaN if nothing was observed.
    """
    prediction, target = comparable(prediction, target, mask)
    data_range = checked_range(data_range, target)  # [1] or [B]: R
    # BEGIN SOLUTION
    error = prediction - target  # [B, ...]
    mse = masked_mean(error**2, mask)  # [B]
    return 10 * torch.log10(data_range**2 / mse)
    # END SOLUTION


if __name__ == "__main__":
    run.section("Zeros against 0.2, in [-1, 1]")
    grey = torch.full((1, 3), 0.2)
    run.check("PSNR", psnr(zeros, grey, data_range=2)[0], 20.0, tolerance=1e-4)
    run.report({"PSNR if the range is taken to be 1": psnr(zeros, grey, data_range=1)[0]})
    run.remark(
        "The same error scores 6 dB less under the wrong range. So R is given, and never guessed.",
        "Print psnr(grey, grey, data_range=2). What does a perfect prediction score?",
    )

# %% [markdown]
# ## Structural similarity (SSIM), in one window
#
# L1 and PSNR look at each pixel alone. SSIM looks at a $7 \times 7$ window of the prediction $x$
# and the same window of the target $y$, and asks two questions. Are their means $\mu_x$ and $\mu_y$
# alike? And do their pixels rise and fall together about those means?
#
# $$\text{SSIM} =
# \underbrace{\frac{2\mu_x\mu_y + C_1}{\mu_x^2 + \mu_y^2 + C_1}}_\text{brightness} \cdot
# \underbrace{\frac{2\operatorname{cov}(x, y) + C_2}
# {\operatorname{var} x + \operatorname{var} y + C_2}}_\text{structure} .$$
#
# Each ratio is 1 for a match, and less otherwise. $C_1 = (0.01 R)^2$ and $C_2 = (0.03 R)^2$ keep a
# black or a flat window from giving $0 / 0$.
#
# The brightness ratio assumes that black is 0: unlike L1 and PSNR, it changes if we add the same
# number to both images. So shift images from $[-1, 1]$ to $[0, 2]$ before you take their SSIM.

# %% 04. SSIM of one window
SIDE = 7  # of a window: scikit-image's default, so that our scores can be compared with others'


def similarity(
    mean_x: Tensor,
    mean_y: Tensor,
    variances: Tensor,
    covariance: Tensor,
    data_range: float | Tensor,
) -> Tensor:
    """The formula above, where `variances` is var x + var y."""
    c1 = (0.01 * data_range) ** 2  # 0.01 and 0.03 are Wang et al.'s choices
    c2 = (0.03 * data_range) ** 2
    brightness = (2 * mean_x * mean_y + c1) / (mean_x**2 + mean_y**2 + c1)
    structure = (2 * covariance + c2) / (variances + c2)
    return brightness * structure


def window_ssim(x: Tensor, y: Tensor, data_range: float) -> Tensor:
    """The SSIM of two windows [7, 7]."""
    mean_x = x.mean()
    mean_y = y.mean()
    variances = x.var() + y.var()
    products = (x - mean_x) * (y - mean_y)  # [7, 7] positive where both stray the same way
    covariance = products.sum() / (x.numel() - 1)  # over 48, not 49, as in torch's `var`
    return similarity(mean_x, mean_y, variances, covariance, data_range)


if __name__ == "__main__":
    run.section("SSIM of a window that runs from black, 0, to white, 1")
    ramp = torch.linspace(0, 1, SIDE).expand(SIDE, SIDE)  # [7, 7]
    run.report({"against itself": window_ssim(ramp, ramp, data_range=1)})
    run.report({"against flat grey": window_ssim(torch.full_like(ramp, 0.5), ramp, data_range=1)})
    run.report({"against its negative": window_ssim(1 - ramp, ramp, data_range=1)})
    run.remark(
        "All three have the right mean. Structure alone takes the score from 1 to about 0 and -1.",
        "Score ramp + 0.5 against ramp. Which of the two ratios falls now?",
    )

# %% [markdown]
# ## SSIM of an image
#
# An image's SSIM is the mean over every window that lies wholly on observed pixels. A loop over
# the windows would be slow. But all that the formula needs can be written as a window's means,
#
# $$\operatorname{cov}(x, y) = \tfrac{49}{48}\,\big(\operatorname{mean}(x y) - \mu_x \mu_y\big),
# \qquad \operatorname{var} x = \operatorname{cov}(x, x),$$
#
# and the means of all windows can be taken at once.
#
# This form has a danger. Our "image" may be a weather map, with air pressures near 101325 pascals.
# A variance is then the small difference of two huge squares, and rounding ruins it. So we first
# subtract each channel's *level*, the mean of its observed pixels, which changes no variance.
# It does change the means, and the brightness ratio needs the true ones.
#
# Windows are not padded, so an image has $(H - 6)(W - 6)$ in each channel. Those that count, of all
# its channels, go into one mean.


# %% 05. All windows at once
def box_mean(x: Tensor, side: int) -> Tensor:
    """The mean of every side x side window that fits in x [..., H, W]."""
    # `unfold` lists, along a new last dimension, each run of `side` neighbours.
    across = x.unfold(-1, side, step=1).sum(dim=-1)  # [..., H, W - side + 1]
    total = across.unfold(-2, side, step=1).sum(dim=-1)  # [..., H - side + 1, W - side + 1]
    return total / side**2


def ssim(
    prediction: Tensor, target: Tensor, *, data_range: float | Tensor, mask: Tensor | None = None
) -> Tensor:
    """For images [B, C, H, W], the mean over wholly observed windows, [B]; NaN if there is none.

    It must be accurate in float32, even if one channel is near 101325 and another near 290.
    You may build it from `box_mean`, `similarity`, `masked_mean` and `observed_level(x, seen)`.
    """
    x, y = comparable(prediction, target, mask, images=True)  # as floats, and 0 in the gaps
    data_range = checked_range(data_range, x)  # [1] or [B]: R
    data_range = per_item(data_range, x)  # [1 or B, 1, 1, 1] reshaped, to serve every window
    seen = observed_pixels(mask, x)  # [1 or B, 1 or C, H, W] all True if there is no mask
    if min(x.shape[-2:]) < SIDE:  # no window fits
        return x.new_full([len(x)], math.nan)

    # BEGIN SOLUTION
    level_x = observed_level(x, seen)  # [B, C, 1, 1]
    level_y = observed_level(y, seen)  # [B, C, 1, 1]
    x = x - level_x  # [B, C, H, W] small numbers, for the variances' sake
    y = y - level_y

    unbiased = SIDE**2 / (SIDE**2 - 1)  # 49 / 48
    mean_x = box_mean(x, SIDE)  # [B, C, H - 6, W - 6] one for each window, as all that follows
    mean_y = box_mean(y, SIDE)
    variances = unbiased * (box_mean(x**2 + y**2, SIDE) - mean_x**2 - mean_y**2)
    covariance = unbiased * (box_mean(x * y, SIDE) - mean_x * mean_y)
    scores = similarity(mean_x + level_x, mean_y + level_y, variances, covariance, data_range)

    if mask is None:
        return masked_mean(scores)
    wholly_observed = box_mean(seen.float(), SIDE) > 0.99  # with one gap, 48 / 49 is only 0.98
    return masked_mean(scores, wholly_observed)
    # END SOLUTION


if __name__ == "__main__":
    run.section("A 9 x 9 image, which has nine windows")
    image = torch.rand(9, 9)
    altered = 0.5 * image + 0.2 * torch.rand(9, 9)
    one_by_one = []
    for top in range(3):
        for left in range(3):
            window = slice(top, top + SIDE), slice(left, left + SIDE)
            one_by_one.append(window_ssim(altered[window], image[window], data_range=1))
    at_once = ssim(altered[None, None], image[None, None], data_range=1)  # [1]
    run.check("SSIM, against window by window", at_once[0], torch.stack(one_by_one).mean(), 1e-5)
    run.remark(
        "The quick form gives the mean of the nine plain scores.",
        "Give ssim the mask image > 0.2, which hides a fifth of the pixels. Is any window left?",
    )

# %% [markdown]
# ## Do the scores agree with the eye?
#
# We spoil one drawing in four ways. Before you run the cell, decide which fault you would mind
# least: noise, blur, a lighter shade, or a shift by one pixel.

# %% 06. Four faults
if __name__ == "__main__":
    run.section("Four faults, on a synthetic drawing")
    drawings = toy_images(n=9, size=48)  # [9, 1, 48, 48] from -1 (black) to 1 (white)
    clean = drawings[-1:]  # [1, 1, 48, 48] the last is the one that we want, a face
    framed = F.pad(clean, (2, 2, 2, 2), value=-1)  # in black, so that the blur keeps the size
    faulty = {
        "noisy": clean + 0.3 * torch.randn_like(clean),
        "blurred": box_mean(framed, 5),
        "brighter": clean + 0.3,
        "moved 1 pixel": clean.roll(1, dims=-1),
    }
    marks = {}
    for name, spoiled in faulty.items():
        decibels = psnr(spoiled, clean, data_range=2).item()
        likeness = ssim(spoiled + 1, clean + 1, data_range=2).item()  # + 1 moves black to 0
        marks[name] = [decibels, likeness]
        run.report({f"{name}: PSNR, SSIM": marks[name]})
    run.show("faults", figures.faults(clean, faulty, marks))
    run.remark(
        "The moved drawing looks perfect, yet its PSNR is lower than the blurred one's.",
        "Move it by 3 pixels. It is as good a drawing as before: what do the scores say?",
    )

# %% [markdown]
# ## Continuous ranked probability score (CRPS)
#
# A diffusion model can give $M$ samples $\hat y_i$ for one target $y$. They are called an
# *ensemble*, and each is a *member*. CRPS charges for the members' error, and gives back half of
# the mean distance between two different members, which measures their spread. Lower is better.
#
# $$\text{CRPS} = \underbrace{\frac1M \sum_i |\hat y_i - y|}_\text{error} -
# \frac12 \cdot \underbrace{\frac{1}{M(M-1)}
# \sum_{i \ne j} |\hat y_i - \hat y_j|}_\text{distance} .$$
#
# Leaving out the pairs $i = j$ makes the score *fair*: on average it is the same for every $M > 1$.


# %% 07. CRPS
def crps(members: Tensor, target: Tensor) -> Tensor:
    """The fair CRPS of `members` [M, ...] at each element of `target` [...]."""
    members, target = checked_ensemble(members, target)
    count = len(members)  # M
    if count == 1:  # a single forecast has no spread
        return (members[0] - target).abs()
    # BEGIN SOLUTION
    error = (members - target).abs().mean(dim=0)  # [...]
    total = torch.zeros_like(error)  # [...] of the distances, with each pair taken once
    for i in range(1, count):
        distances = (members[i] - members[:i]).abs()  # [i, ...] to each earlier member
        total = total + distances.sum(dim=0)
    pairs = count * (count - 1) / 2
    spread = total / pairs  # [...]
    return error - spread / 2
    # END SOLUTION


if __name__ == "__main__":
    run.section("Three members, against the target 2")
    outcome = torch.tensor(2.0)
    # By hand: the errors are 2, 1 and 3, and the distances between members 1, 5 and 4.
    run.check("CRPS of 0, 1, 5", crps(torch.tensor([0.0, 1, 5]), outcome), 1 / 3, tolerance=1e-6)
    run.report({"CRPS of 0, 0, 0": crps(torch.zeros(3), outcome)})
    run.remark(
        "Both ensembles err by 2 on average. The one that was sure of a wrong answer scores worse.",
        "Score the members 3, 4, 5. Does their spread make up for all lying on one side?",
    )

# %% [markdown]
# ## Which score rewards the truth?
#
# Let the target be drawn from $N(0, 1)$, and the members from $N(0, b^2)$. An honest forecast has
# $b = 1$, and $b = 0$ always says the mean. A centred Gaussian of variance $v$ has the mean size
# $\sqrt{2v/\pi}$. A member less the target has $v = 1 + b^2$, and a member less another $v = 2b^2$.
# So on average, with the error first and half the distance second,
#
# $$\text{CRPS} = \sqrt{\frac{2\,(1 + b^2)}{\pi}} - \frac12 \sqrt{\frac{4 b^2}{\pi}} .$$


# %% 08. The best spread
def gaussian_crps(b: float) -> float:
    """The expected CRPS of the forecast N(0, b^2), when the truth is N(0, 1)."""
    error = math.sqrt(2 * (1 + b**2) / math.pi)  # a member's mean distance from the target
    spread = math.sqrt(4 * b**2 / math.pi)  # and from another member: about 1.13 b
    return error - spread / 2


if __name__ == "__main__":
    run.section("Forecasting N(0, 1)")
    N = run.args.samples
    truth = torch.randn(N)  # [N]
    honest = torch.randn(4, N)  # [4, N] four members for each target, with b = 1
    by_chance = 1 / N**0.5  # a score's standard deviation is below 1, so their mean's is below this
    allowed = 4 * by_chance  # chance almost never strays by four standard deviations
    run.check("CRPS of 4 true samples", crps(honest, truth).mean(), gaussian_crps(1), allowed)
    run.report({"CRPS of the mean alone, exact": gaussian_crps(0)})

    deviations = torch.linspace(0, 2, run.args.steps).tolist()  # the values of b
    curves = {
        "error of one member": [(b * honest - truth).abs().mean().item() for b in deviations],
        "CRPS, measured": [crps(b * honest, truth).mean().item() for b in deviations],
        "CRPS, exact": [gaussian_crps(b) for b in deviations],
    }
    run.show("crps", figures.against_spread(deviations, curves))
    run.remark(
        "L1 is least at b = 0, for a model that never varies. CRPS is least at the true b = 1.",
        "Draw 2 members in place of 4. Does the measured curve move away from the exact one?",
    )

# %% [markdown]
# ## The rank histogram
#
# CRPS says that one forecast is worse than another, but not why. So count how many of the $M$
# members lie below the truth. That number, from 0 to $M$, is the truth's *rank*. If the truth is
# drawn from the same law as the members, it is just one more member, and is as likely to take any
# place in their order as any other:
#
# $$P(\text{rank} = r) = \frac{1}{M + 1}, \qquad r = 0, \dots, M .$$
#
# So over many cases the histogram of the ranks is flat. Members that vary too little often leave
# the truth outside them all, which makes a U. Members that vary too much make a dome.
#
# A member may equal the truth, as when both say "no rain". With $n$ such *ties* the truth could
# take any of $n + 1$ ranks, so we give each of them an equal part of that case.


# %% 09. Ranks
def rank_histogram(members: Tensor, truth: Tensor, mask: Tensor | None = None) -> Tensor:
    """The share of the cases in `mask` at each rank, [M + 1], for `members` [M, ...].

    Every share is NaN if there is no such case, or if one has a NaN as a member or as its truth.
    An infinity is ranked like any number, and only exactly equal numbers are ties.
    """
    members, truth = observed_cases(members, truth, mask)  # [M, N] and [N], for N cases
    # BEGIN SOLUTION
    below = (members < truth).sum(dim=0)  # [N] the lowest rank that the truth could take
    ties = (members == truth).sum(dim=0)  # [N]
    highest = below + ties  # [N] and the highest
    part = 1 / (ties + 1).to(members.dtype)  # [N] what each of those ranks gets
    undefined = members.isnan().any(dim=0) | truth.isnan()  # [N] a NaN has no place in an order

    shares = []
    for rank in range(len(members) + 1):
        could_take = (below <= rank) & (rank <= highest)  # [N]
        shares.append((part * could_take).mean())
    return torch.where(undefined.any(), math.nan, torch.stack(shares))
    # END SOLUTION


if __name__ == "__main__":
    run.section("Nine members, against a truth from N(0, 1)")
    N = run.args.samples
    truth = torch.randn(N)  # [N]
    honest = torch.randn(9, N)  # [9, N] so there are ten ranks
    histograms = {
        "too sure: b = 0.5": rank_histogram(0.5 * honest, truth),
        "honest: b = 1": rank_histogram(honest, truth),
        "too unsure: b = 2": rank_histogram(2 * honest, truth),
    }
    outside = [shares[0] + shares[-1] for shares in histograms.values()]  # the two end ranks
    run.report({"truth outside the members: b = 0.5, 1, 2": outside})
    by_chance = (0.2 * 0.8 / N) ** 0.5  # the standard deviation of a share of 2 / 10 in N cases
    run.check("truth outside 9 true samples", outside[1], 2 / 10, 4 * by_chance)
    run.show("ranks", figures.rank_figure(histograms))
    run.remark(
        "Only the true spread is flat. Even then the truth is outside all nine, two times in ten.",
        "Rank the truth among honest + 0.5, which is biased. Which way does the histogram slope?",
    )
    run.finish()
