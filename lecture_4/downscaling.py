# %% [markdown]
"""
# Downscaling

To *downscale* is to make a fine map from a coarse one: local weather from a global forecast, say.
Many fine maps fit one coarse map, so this is a job for samples. We take a random field for which
the law of those maps is known exactly. With it we see why the best single guess is blurry, and how
to tell whether an ensemble is honest. Then we hold the model of Section 4.7 to the exact answer.

In a shape, B counts maps, M the members of an ensemble, and H and W a map's rows and columns. Laid
out in one row, a map has D = H W pixels.

Notes: Section 4.8. Run the cells in order, or

```sh
python lecture_4/downscaling.py
python lecture_4/downscaling.py --steps 20
```

`examples/etopo_downscaling.py` does the same with the Earth's mountains.
"""

# %% 01. Setup
import math

import torch
from torch import Tensor
from torch.nn import functional
from torch.special import ndtr, ndtri

from cis6270.console import InputError
from cis6270.field_settings import PRESETS
from cis6270.runner import Count, Run, lecture_parser
from lecture_4.conditional_diffusion import Process, train
from lecture_4.helpers import downscaling_figures as figures
from lecture_4.helpers.experiments import Experiment, experiment_from
from lecture_4.helpers.fields import Batch, Fields, in_batches
from lecture_4.helpers.metric_figures import rank_figure
from lecture_4.reconstruction_metrics import crps, gaussian_crps, rank_histogram

SIDE = 16  # pixels along a fine map: few enough that a D x D matrix is small
BLOCK = 4  # pixels along a block, of which the coarse map keeps only the average
MEMBERS = 9  # so that the truth has ten possible ranks among them

if __name__ == "__main__":
    steps = Count(400, "training steps")
    samples = Count(128, "held-out maps on which the trained model is scored", most=4096, least=2)
    parser = lecture_parser("downscaling", "Fine maps from coarse ones", steps, samples)
    parser.set_defaults(resume=None, precision="auto")  # `train` asks for these two
    run = Run(parser, flags="")
    run.introduce()
    run.report({"numbers in a fine map, and in a coarse one": [SIDE**2, (SIDE // BLOCK) ** 2]})
    run.remark(
        "Of every sixteen numbers we are told one. No method can recover the other fifteen.",
        "When you have run every cell, set BLOCK to 2 and run them again. What becomes easier?",
    )

# %% [markdown]
# ## A random field, and its coarse version
#
# Lay a map's pixels out as one vector $x_0$. In a *Gaussian random field* that vector is normal,
# $x_0 \sim N(0, \mathbf\Sigma)$. We make near pixels alike, and far ones nearly independent:
#
# $$\mathbf\Sigma_{ij} = \exp\big(-\text{distance}(i, j) / \ell\big), \qquad \ell = 8.$$
#
# To draw one, factor $\mathbf\Sigma = \mathbf L \mathbf L^\top$ (Cholesky's factorisation). For
# standard noise $z$, the vector $\mathbf L z$ then has the covariance $\mathbf\Sigma$.
#
# The condition $c$ holds the average of each block. Averaging is linear, so $c = \mathbf A x_0$ for
# a matrix $\mathbf A$. The obvious first guess at $x_0$ is a smooth interpolation of $c$.


# %% 02. The field
def field_covariance(side: int, length: float = 8.0) -> Tensor:
    """Sigma, [D, D]. Pixels that are `length` apart have the correlation 1 / e."""
    ticks = torch.arange(side, dtype=torch.float64)  # [H]
    places = torch.cartesian_prod(ticks, ticks)  # [D, 2] each pixel's row and column
    distance = (places[:, None] - places[None]).norm(dim=2)  # [D, D]
    return torch.exp(-distance / length)


SIGMA = field_covariance(SIDE)  # [D, D]
ROOT = torch.linalg.cholesky(SIGMA)  # [D, D] L


def as_maps(rows: Tensor) -> Tensor:
    """From vectors [..., D] to maps of one channel, [..., 1, H, W]."""
    return rows.unflatten(-1, (1, SIDE, SIDE))


def draw_fields(count: int, generator: torch.Generator | None = None) -> Tensor:
    """Independent maps x0: [count, 1, H, W]."""
    z = torch.randn(count, SIDE**2, dtype=torch.float64, generator=generator)  # [B, D]
    return as_maps(z @ ROOT.T)  # each row is L z


def block_means(maps: Tensor) -> Tensor:
    """The coarse maps c: [B, 1, H / BLOCK, W / BLOCK]."""
    return functional.avg_pool2d(maps, BLOCK)


def interpolate(coarse: Tensor) -> Tensor:
    """The first guess: a smooth surface of cubic pieces through the block means, [B, 1, H, W]."""
    return functional.interpolate(coarse, scale_factor=BLOCK, mode="bicubic")


if __name__ == "__main__":
    run.section("The field")
    # Every cell starts from the same seed. The truth has its own, or a later sample would copy it.
    nature = torch.Generator().manual_seed(run.args.seed + 1)
    truth = draw_fields(2000, nature)  # [B, 1, H, W] so many, that averages are near their limits
    coarse = block_means(truth)  # [B, 1, H / 4, W / 4]
    neighbours = (truth[..., 1:] * truth[..., :-1]).mean()
    run.check("covariance of neighbouring pixels", neighbours, math.exp(-1 / 8), tolerance=0.08)
    run.report({"MAE of the interpolation": (interpolate(coarse) - truth).abs().mean()})
    run.remark(
        "Neighbours are much alike, yet the interpolation is far from the truth: detail is lost.",
        "Print field_covariance(2, length=1.0), for a map of four pixels. Explain each entry.",
    )

# %% [markdown]
# ## The exact answer
#
# What is the law of $x_0$, given $c$? Split the map into a linear guess and a remainder,
# $x_0 = \mathbf G c + \delta$. Choose the *gain* $\mathbf G$ so that $\delta$ is uncorrelated with
# $c$:
#
# $$\operatorname{cov}(\delta, c) = \mathbf\Sigma \mathbf A^\top -
# \mathbf G \mathbf A \mathbf\Sigma \mathbf A^\top = 0, \qquad
# \mathbf G = \mathbf\Sigma \mathbf A^\top (\mathbf A \mathbf\Sigma \mathbf A^\top)^{-1}.$$
#
# Jointly Gaussian vectors that are uncorrelated are independent. So $c$ says nothing of $\delta$,
# and given $c$,
#
# $$x_0 \sim N(\mathbf G c,\ \mathbf\Sigma - \mathbf G \mathbf A \mathbf\Sigma).$$
#
# This law is the *posterior*. Every map's remainder has the same law, so to sample it we borrow the
# remainder of a fresh, unrelated map, and add that to our own mean.


# %% 03. The posterior
def averaging_matrix() -> Tensor:
    """A, [blocks, D]. Its column i is the coarse version of the map that is 1 at pixel i alone."""
    single_pixels = as_maps(torch.eye(SIDE**2, dtype=torch.float64))  # [D, 1, H, W]
    return block_means(single_pixels).flatten(1).T


def gaussian_posterior(covariance: Tensor, averaging: Tensor) -> tuple[Tensor, Tensor]:
    """For x0 ~ N(0, Sigma) and c = A x0: the gain G, and the posterior's covariance."""
    fine_with_coarse = covariance @ averaging.T  # [D, blocks] cov(x0, c)
    coarse_with_coarse = averaging @ fine_with_coarse  # [blocks, blocks] cov(c, c)
    gain = fine_with_coarse @ torch.linalg.inv(coarse_with_coarse)  # [D, blocks]
    explained = gain @ fine_with_coarse.T  # [D, D] G A Sigma, the covariance of the mean G c
    return gain, covariance - explained


GAIN, REMAINING = gaussian_posterior(SIGMA, averaging_matrix())
DEVIATION = as_maps(REMAINING.diagonal().sqrt())  # [1, H, W] each pixel's, given any c


def exact_mean(coarse: Tensor) -> Tensor:
    """G c, which is what a perfect regression would answer: [B, 1, H, W]."""
    c = coarse.flatten(1).double()  # [B, blocks]
    return as_maps(c @ GAIN.T)


def exact_ensemble(coarse: Tensor, members: int) -> Tensor:
    """True samples of the posterior, for each coarse map: [M, B, 1, H, W]."""
    others = draw_fields(members * len(coarse))  # [M B, 1, H, W] unrelated to ours
    remainders = others - exact_mean(block_means(others))  # [M B, 1, H, W] delta
    return exact_mean(coarse) + remainders.unflatten(0, (members, -1))


if __name__ == "__main__":
    run.section("The posterior")
    mean = exact_mean(coarse)  # [B, 1, H, W]
    members = exact_ensemble(coarse, MEMBERS)  # [M, B, 1, H, W]
    run.report({"a pixel's deviation: least, greatest": [DEVIATION.min(), DEVIATION.max()]})
    block_gap = (block_means(members[0]) - coarse).abs().max()
    run.check("largest gap in a sample's block means", block_gap, 0.0, tolerance=1e-9)
    variance = (DEVIATION**2).mean()
    run.check("MSE of the mean", ((mean - truth) ** 2).mean(), variance, tolerance=0.003)
    run.check("variance among the members", members.var(dim=0).mean(), variance, tolerance=0.003)

    columns = {"block means": coarse, "exact mean": mean}
    columns |= {"exact sample": members[0], "another": members[1], "truth": truth}
    first_two = {name: maps[:2] for name, maps in columns.items()}
    run.show("exact", figures.maps("All five have the same block means", first_two))
    run.remark(
        "The samples are as rough as the truth, each in its own way. The mean is far smoother.",
        "Print DEVIATION[0, 4:8, 4:8], one block. Where in a block is the doubt greatest, and why?",
    )

# %% [markdown]
# ## The best possible scores
#
# Given $c$, pixel $i$ is normal with a standard deviation $b_i$. By Section 4.4, no single guess at
# it has a smaller mean absolute error (MAE), and no forecast a smaller continuous ranked
# probability score (CRPS), than
#
# $$\text{MAE} = b_i \sqrt{2 / \pi}, \qquad \text{CRPS} = b_i / \sqrt\pi .$$
#
# Their averages over the pixels are the two *floors*. A single guess's CRPS is its MAE, so the two
# can be compared.


# %% 04. Two floors
def mae_floor() -> float:
    """The least mean absolute error of any regression."""
    return DEVIATION.mean().item() * math.sqrt(2 / math.pi)


def crps_floor() -> float:
    """The least CRPS of any ensemble."""
    return DEVIATION.mean().item() / math.sqrt(math.pi)


if __name__ == "__main__":
    run.section("The best possible scores")
    run.check("MAE of the exact mean", (mean - truth).abs().mean(), mae_floor(), tolerance=0.003)
    run.check("CRPS of exact samples", crps(members, truth).mean(), crps_floor(), tolerance=0.003)
    run.report({"the CRPS floor over the MAE floor": crps_floor() / mae_floor()})
    run.remark(
        "An ensemble can score 29% below the best of all regressions, by saying how unsure it is.",
        "Score one member alone: crps(members[:1], truth).mean(). Why is that the worst of all?",
    )

# %% [markdown]
# ## How much detail is there, at each scale?
#
# The Fourier transform writes a map as a sum of waves. A wave's *frequency* $\nu$ is its cycles per
# pixel, its *wavelength* is $1 / \nu$, and its *power* is its squared size. With our scaling,
# the powers average to the map's mean square (Parseval's identity). To get a *power spectrum*, we
# average over the waves that have about the same wavelength, whatever their direction.
#
# The transform treats a map as one tile of an endless floor. Where the tiles meet there is a cliff,
# which would count as fine detail. So we first fade the map to zero at its edges, by a *window*.


# %% 05. The power spectrum
def fade(length: int) -> Tensor:
    """Hann's window: a smooth hump that is near 0 at both ends, with mean square 1. [length]."""
    place = (torch.arange(length, dtype=torch.float64) + 0.5) / length  # pixels' centres, in (0, 1)
    hump = torch.sin(math.pi * place) ** 2
    return hump / (hump**2).mean().sqrt()  # so that fading loses no power, on average


def windowed(maps: Tensor) -> Tensor:
    """Maps [..., H, W], less their own means, and faded towards their edges."""
    height, width = maps.shape[-2:]
    centred = maps - maps.mean(dim=(-2, -1), keepdim=True)  # a map's overall level is not a wave
    return centred * fade(height)[:, None] * fade(width)


def wave_powers(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Each wave's frequency, and its power averaged over the maps [..., H, W]: [H, W] each."""
    height, width = maps.shape[-2:]
    waves = torch.fft.fft2(windowed(maps), norm="ortho")  # [..., H, W] complex sizes
    power = waves.abs().reshape(-1, height, width) ** 2  # [B, H, W]
    down = torch.fft.fftfreq(height, dtype=torch.float64)  # [H] cycles per pixel, down a column
    across = torch.fft.fftfreq(width, dtype=torch.float64)  # [W] and along a row
    frequency = torch.hypot(down[:, None], across)  # [H, W] in the wave's own direction
    return frequency, power.mean(dim=0)


def power_spectrum(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Wavelengths, from the shorter side down to 2 pixels, and the mean power at each."""
    frequency, power = wave_powers(maps)  # [H, W] each
    side = min(maps.shape[-2:])
    cycles = (frequency * side).round()  # [H, W] how often each wave fits into the side
    counts = torch.arange(1, side // 2 + 1)  # a wave needs two pixels: one up, and one down
    spectrum = [power[cycles == count].mean() for count in counts]
    return side / counts, torch.stack(spectrum)


def fine_power_ratio(maps: Tensor, truth: Tensor) -> float:
    """The power of `maps` at wavelengths of 2 to 4 pixels, over that of `truth`, [B, 1, H, W].

    `maps` has that shape too, or is an ensemble of such. A map with gaps in its truth is left out.
    """
    whole = truth.isfinite().flatten(-2).all(dim=-1)  # [B, 1]
    if not whole.any():
        raise InputError("a spectrum needs a map with no gaps, and the truth has none")
    frequency, power = wave_powers(maps[..., whole, :, :])
    _, true_power = wave_powers(truth[whole])
    finest = (frequency >= 1 / 4) & (frequency <= 1 / 2)  # [H, W]
    return (power[finest].sum() / true_power[finest].sum()).item()


if __name__ == "__main__":
    run.section("The power spectrum")
    _, powers = wave_powers(truth)
    mean_square = (windowed(truth) ** 2).mean()
    run.check("mean power, against the mean square", powers.mean(), mean_square, tolerance=1e-9)
    ripple = torch.sin(2 * math.pi * torch.arange(SIDE) / 4).expand(SIDE, SIDE)  # [H, W] stripes
    wavelengths, spectrum = power_spectrum(ripple)
    run.check("strongest wavelength in the stripes", wavelengths[spectrum.argmax()], 4.0, 1e-6)
    run.remark(
        "The spectrum shares a map's variance out among the scales, and finds the stripes' own.",
        "Print power_spectrum(torch.randn(1000, 16, 16)). Why is such noise called white?",
    )

# %% [markdown]
# ## Why the mean is blurry
#
# The truth is the mean plus a remainder, $x_0 = \mathbf G c + \delta$, and the two are
# uncorrelated. So at every wavelength, on average,
#
# $$\text{power of the truth} = \text{power of the mean} + \text{power of the remainder}.$$
#
# The mean lacks exactly the power of what cannot be known. No training can mend that.
#
# We can have these averages without drawing anything. The map $\mathbf L z$ is the sum of the
# columns of $\mathbf L$, each times its own independent $z_i$ of variance 1. Square that sum, and
# the cross terms average to 0. So the map's average power is the sum of the columns' powers. Our
# spectra take a mean over maps, so we scale the $D$ columns by $\sqrt D$, which is the map's side.


# %% 06. The power that the mean lacks
def typical_maps() -> dict[str, Tensor]:
    """D maps, [D, 1, H, W], whose mean power is exactly the field's; and their two parts."""
    whole = as_maps(ROOT.T) * SIDE  # L's columns, times sqrt(D): their mean power is then the sum
    known = exact_mean(block_means(whole))
    return {"truth": whole, "mean": known, "remainder": whole - known}


if __name__ == "__main__":
    run.section("Why the mean is blurry")
    typical = typical_maps()
    exact = {name: power_spectrum(maps)[1] for name, maps in typical.items()}  # [SIDE / 2] each
    run.report({"wavelength": wavelengths}, places=2)
    run.report({"share of the power that the mean keeps": exact["mean"] / exact["truth"]})
    parts_gap = (exact["mean"] + exact["remainder"] - exact["truth"]).abs().max()
    run.check("largest gap, two parts against the whole", parts_gap, 0.0, tolerance=1e-9)
    _, measured = power_spectrum(members)
    samples_gap = (measured / exact["truth"] - 1).abs().max()
    run.check("samples' spectrum: largest relative gap", samples_gap, 0.0, tolerance=0.1)
    run.report(
        {"finest power of the exact mean": fine_power_ratio(typical["mean"], typical["truth"])}
    )

    lines = {name: (wavelengths, power) for name, power in exact.items()}
    run.show("spectra", figures.spectra("The mean has almost no fine detail", lines, BLOCK))
    run.remark(
        "The mean keeps the broad waves. Of those shorter than a block it keeps almost nothing.",
        "Print fine_power_ratio(members.mean(dim=0), truth). Why is it a little above 1 / 9?",
    )

# %% [markdown]
# ## Is the ensemble honest? Ranks
#
# At a pixel, count the members that lie below the truth: that is the truth's *rank*, from 0 to $M$.
# If the truth is just one more draw from the members' law, each rank is equally likely, and the
# *rank histogram* is flat. If the members are too close together, it is shaped like a U.
#
# That happens even with a perfect network. For data $N(0, 1)$, each of ten DDIM steps multiplies
# the sample by the cosine of a tenth of a right angle, so the members are $N(0, b^2)$ with
# $b = \cos^{10}(\pi / 20)$. A member then lies below the truth $y$ with the chance $F(y / b)$,
# where $F$ (torch's `ndtr`) is the standard normal's distribution function. So the rank is a
# binomial count, whose law we average over $y$.


# %% 07. Rank histograms
def ddim_shrinkage(steps: int) -> float:
    """b: the deviation of DDIM's samples of N(0, 1), after so many steps of equal angle."""
    return math.cos(math.pi / (2 * steps)) ** steps


def exact_ranks(b: float, members: int) -> Tensor:
    """The chance of each rank, [M + 1], of a truth N(0, 1) among members N(0, b^2)."""
    y = torch.linspace(-8, 8, 1601, dtype=torch.float64)  # [Y] a fine grid of truths
    weight = torch.softmax(-(y**2) / 2, dim=0)  # [Y] the normal density, scaled to sum to 1
    below = ndtr(y / b)  # [Y] the chance that one member is below y
    chances = []
    for rank in range(members + 1):
        given_y = math.comb(members, rank) * below**rank * (1 - below) ** (members - rank)  # [Y]
        chances.append((weight * given_y).sum())
    return torch.stack(chances)


def coverage(b: float, promised: float = 0.9) -> float:
    """How often a truth N(0, 1) falls in the central band that holds `promised` of N(0, b^2)."""
    upper_share = torch.tensor((1 + promised) / 2, dtype=torch.float64)  # 0.95, for a band of 0.9
    edge = b * ndtri(upper_share)  # ndtri undoes ndtr
    return (ndtr(edge) - ndtr(-edge)).item()


if __name__ == "__main__":
    run.section("Ranks")
    b = ddim_shrinkage(10)
    run.report({"b, after ten DDIM steps": b, "a 90% band then covers": coverage(b)}, places=6)
    run.report({"CRPS at 1, and at b": [gaussian_crps(1), gaussian_crps(b)]}, places=6)
    ensembles = {
        "exact samples": members,
        "12% too narrow": mean + b * (members - mean),
        "1/4 of a deviation too high": members + DEVIATION / 4,
    }
    ranks = {name: rank_histogram(ensemble, truth) for name, ensemble in ensembles.items()}
    flat, narrow, _ = ranks.values()  # [M + 1] each
    ends = [0, MEMBERS]  # the ranks of a truth that is below all the members, or above them all
    run.check("truth outside exact samples", flat[ends].sum(), 2 / (MEMBERS + 1), tolerance=0.005)
    expected = exact_ranks(b, MEMBERS)[ends].sum()
    run.check("truth outside narrow ones", narrow[ends].sum(), expected, tolerance=0.005, places=6)
    run.show("ranks", rank_figure(ranks))
    run.remark(
        "A spread that is 12% too small costs 0.4% in CRPS. The histogram shows it at a glance.",
        "Print exact_ranks(1.5, 9), for members that are too far apart. What shape is that?",
    )

# %% [markdown]
# ## Is the ensemble honest? Spread against error
#
# By Section 4.4, the mean of $M$ true samples has a mean squared error of $1 + 1 / M$ times their
# variance. So a spread *promises* an error. A useful ensemble keeps that promise in calm places and
# in rough ones, and not just on average. To see whether it does, sort the pixels by their spread,
# cut them into groups, and compare in each group.
#
# There is a trap. A few members may lie close together by luck. A group that is picked for its
# small spread is full of such luck, and so errs more than it promises, even if the ensemble is
# perfect. So some of the members do the sorting, and the others are judged.


# %% 08. Spread against error
def promised_and_measured(members: Tensor, truth: Tensor) -> Tensor:
    """The RMSE that the spread of `members` [M, ...] promises, and the RMSE of their mean: [2]."""
    promised = (1 + 1 / len(members)) * members.var(dim=0).mean()
    measured = ((members.mean(dim=0) - truth) ** 2).mean()
    return torch.stack([promised, measured]).sqrt()  # roots last: it is variances that average


def by_spread(members: Tensor, truth: Tensor, groups: int = 6) -> tuple[Tensor, Tensor]:
    """The same two in equal groups of pixels, from the calmest to the roughest: [groups] each."""
    sorters, judged = members.flatten(1).chunk(2)  # [about M / 2, pixels] each
    truth = truth.flatten()  # [pixels]
    order = sorters.var(dim=0).argsort()  # [pixels]
    pairs = [promised_and_measured(judged[:, rows], truth[rows]) for rows in order.chunk(groups)]
    promised, measured = torch.stack(pairs).T
    return promised, measured


if __name__ == "__main__":
    run.section("Spread against error")
    # Our field is equally rough everywhere. To have plains and mountains, we stretch each map by a
    # height of its own. Its exact mean and its exact samples stretch with it.
    height = torch.logspace(-0.5, 0.5, len(truth)).reshape(-1, 1, 1, 1)  # [B, 1, 1, 1] 0.3 to 3
    typical_height = (height**2).mean().sqrt()
    ensembles = {
        "exact samples": height * members,
        "too narrow": height * (mean + b * (members - mean)),
        "one spread everywhere": height * mean + typical_height * (members - mean),
    }
    lines = {}
    for name, ensemble in ensembles.items():
        promised, measured = promised_and_measured(ensemble, height * truth)
        run.report({f"spread over ideal: {name}": promised / measured})
        lines[name] = by_spread(ensemble, height * truth)
    promised, measured = lines["exact samples"]  # [6] each
    worst = (promised / measured - 1).abs().max()
    run.check("exact samples: largest gap in a group", worst, 0.0, tolerance=0.03)
    run.show("spread", figures.spread_against_error(lines))
    run.remark(
        "One spread everywhere is right on average, but cannot tell plains from mountains.",
        "In by_spread, let all the members both sort and be judged. Do exact samples still pass?",
    )

# %% [markdown]
# ## Training the model
#
# Now we forget $\mathbf\Sigma$, and learn from examples alone. The model is that of Section 4.7,
# as it stands. A regression guesses the mean, and a diffusion model draws the remainder.
# The networks need a condition as large as the target, so we give them the interpolated block
# means. Nothing tells them that a sample should keep those means.


# %% 09. Training
def as_fields(maps: Tensor, name: str) -> Fields:
    """Fine maps [B, 1, H, W] as targets, each with the condition that its block means give."""
    target = maps.float()
    first_guess = interpolate(block_means(target))  # [B, 1, H, W]
    names = [f"{name} {index}" for index in range(len(maps))]  # a name seeds that map's samples
    # `Fields` calls any first guess `era5_wind_speed`, after the storms' own.
    return Fields(names, condition=first_guess, target=target, era5_wind_speed=first_guess)


def train_downscaler(run: Run, experiment: Experiment) -> Process:
    """A new model, trained for --steps. Earlier results in the output folder are kept."""
    run.will_train()
    process = Process(experiment.settings).to(run.device)
    return train(run, process, experiment, saved=None)


if __name__ == "__main__":
    run.section("Training")
    training = as_fields(draw_fields(4096), "training")
    held_out = as_fields(draw_fields(run.args.samples), "held out")
    experiment = experiment_from(PRESETS["small"], training, held_out)
    process = train_downscaler(run, experiment)
    run.report({"parameters": sum(weight.numel() for weight in process.parameters())})
    run.report({"widening, fitted on maps set aside": process.widening})
    run.remark(
        "The model has seen pairs of maps, and neither the covariance nor the matrix of averages.",
        "Draw 200 training maps in place of 4096, and go on from here. What gets worse?",
    )

# %% [markdown]
# ## The model against the exact answer
#
# On held-out maps we ask for the posterior's mean, its variance at each pixel, and its CRPS. The
# mean of $M$ members misses the mean of their own law by chance, with $1 / M$ of their variance. We
# subtract that from its squared gap to the exact mean, and what is left is the model's *bias*.


# %% 10. Results
@torch.no_grad()
def downscale(process: Process, batch: Batch, members: int) -> tuple[Tensor, Tensor]:
    """The regression's maps, [B, 1, H, W], and an ensemble, [M, B, 1, H, W], in physical units."""
    device = next(process.parameters()).device
    means, ensembles = [], []
    for part in in_batches(batch, process.settings.batch_size):
        part = part.to(device)
        mean, _ = process.regress(part)  # we do not need its guess of the error's size
        means.append(part.scale.to_physical(mean).cpu())
        ensembles.append(part.scale.to_physical(process.sample(part, members)).cpu())
    return torch.cat(means), torch.cat(ensembles, dim=1)


def against_exact(members: Tensor, truth: Tensor) -> dict[str, float]:
    """An ensemble [M, B, 1, H, W] for the block means of `truth`, beside the exact posterior."""
    coarse = block_means(truth)  # [B, 1, H / 4, W / 4]
    true_variance = DEVIATION**2  # [1, H, W]
    deviation = true_variance.mean().sqrt()  # a typical pixel's: the unit of the gaps below
    variance = members.var(dim=0).mean(dim=0)  # [1, H, W] averaged over the maps

    squared_gap = ((members.mean(dim=0) - exact_mean(coarse)) ** 2).mean()
    by_chance = variance.mean() / len(members)
    bias = (squared_gap - by_chance).clamp(min=0).sqrt()
    variance_gap = ((variance / true_variance - 1) ** 2).mean().sqrt()
    own_coarse = torch.stack([block_means(member) for member in members])  # [M, B, 1, H / 4, W / 4]
    block_gap = ((own_coarse - coarse) ** 2).mean().sqrt()
    return {
        "bias": (bias / deviation).item(),
        "variance": (variance.mean() / true_variance.mean()).item(),
        "variance_gap": variance_gap.item(),
        "crps": crps(members, truth).mean().item() / crps_floor(),
        "block_gap": (block_gap / deviation).item(),
    }


if __name__ == "__main__":
    run.section("The model against the exact answer")
    fine = held_out.target  # [B, 1, H, W]
    regression, drawn = downscale(process, experiment.held_out, MEMBERS)
    found = against_exact(drawn, fine)
    enough = run.args.samples >= 128  # with fewer maps, chance alone could break these bounds
    run.require("bias, in deviations", found["bias"], most=0.2, when=enough)
    run.require("variance over the exact one", found["variance"], 0.85, 1.15, when=enough)
    run.require("a pixel's variance: relative gap", found["variance_gap"], most=0.2, when=enough)
    run.require("CRPS over its floor", found["crps"], most=1.1, when=enough)
    run.require("gap in the block means, in deviations", found["block_gap"], most=0.15, when=enough)
    finest = fine_power_ratio(drawn, fine)
    run.require("finest power of the samples", finest, 0.75, 1.25, when=enough)
    run.report({"finest power of the regression": fine_power_ratio(regression, fine)})
    run.report({"regression's MAE over its floor": (regression - fine).abs().mean() / mae_floor()})

    columns = {"block means": block_means(fine), "regression": regression}
    columns |= {"sample": drawn[0], "another": drawn[1], "truth": fine}
    first_two = {name: maps[:2] for name, maps in columns.items()}
    run.show("trained", figures.maps("The trained model, on held-out maps", first_two))
    spread = drawn.var(dim=0).mean(dim=0, keepdim=True).sqrt()  # [1, 1, H, W]
    columns = {"the model's": spread, "exact": DEVIATION[None]}
    run.show("deviation", figures.maps("Each pixel's deviation", columns, colours="viridis"))
    run.show("trained_ranks", rank_figure({"the trained model": rank_histogram(drawn, fine)}))
    run.remark(
        "After a full run the ensemble is near the CRPS floor, which no single guess can approach.",
        "Score regression + DEVIATION * torch.randn_like(drawn). Which tests give it away?",
    )
    run.finish()
