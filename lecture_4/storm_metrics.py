# %% [markdown]
"""
# Scoring a storm

A tropical cyclone has a calm *eye*, ringed by its strongest wind, the *eyewall*. A forecaster asks
in metres per second: how calm is the eye, how strong is the eyewall, and how far out is it? We
measure those where the radar saw the wind, a strip called its *swath*. We compare with ERA5, a
weather model's coarse estimate, which any useful model must beat. The storms are synthetic.

In the scores' names, `mae` is the mean absolute error, `mse` the mean squared error and `rmse` its
root; `_ms` means metres per second.

Notes: Section 4.5. Run the cells in order, or

```sh
python lecture_4/storm_metrics.py
```
"""

# %% 01. Setup
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cis6270.runner import Count, Run, lecture_parser
from lecture_4.helpers import field_figures as figures
from lecture_4.helpers.batches import as_batch, fit_scales
from lecture_4.helpers.field_checks import checked_ensemble
from lecture_4.helpers.field_report import by_channel, one_channel
from lecture_4.helpers.fields import Batch, in_chunks, to_unit
from lecture_4.helpers.geometry import in_radians, pixel_coordinates
from lecture_4.helpers.storms import synthetic_storms
from lecture_4.reconstruction_metrics import box_mean, crps, l1, masked_mean, rank_histogram, ssim

if __name__ == "__main__":
    steps = Count(64, "pixels on a side of each storm", most=512, least=16)
    samples = Count(32, "synthetic storms scored", most=10_000)
    run = Run(lecture_parser("storm_metrics", "Scoring a storm", steps, samples), flags="")

    # No network runs here, so we keep its inputs small: one infrared band of the clouds, and no
    # channels from ERA5. ERA5's wind speed, which we score, comes with every storm all the same.
    size = run.args.steps
    storms: Any = synthetic_storms(run.args.samples, size, bands=1, era5=False, seed=run.args.seed)
    first = storms.first(1)  # a batch of the first storm alone
    radar = first.target  # [1, 1, H, W] the wind in m/s, and NaN outside the swath
    swath = radar.isfinite()  # [1, 1, H, W] True where the radar saw
    coarse = first.era5_wind_speed  # [1, 1, H, W] ERA5's wind
    whole = first.truth  # [1, 1, H, W] the wind everywhere, known only as we made it up
    run.introduce()
    run.report({"first storm's top wind: true, ERA5": [whole.max(), coarse.max()]})
    run.remark(
        "ERA5 makes the storm too weak. The scores below say where, and by how much.",
        'Write flags="--seed 1" in this cell for other storms.',
    )

# %% [markdown]
# ## Where is each pixel?
#
# Pixels have a latitude and a longitude, and so has the storm's centre: $\text{lat}_0$ and
# $\text{lon}_0$. Near the centre the Earth, of radius $R$, is flat enough. With angles in radians,
#
# $$\text{east} = R\,(\text{lon} - \text{lon}_0) \cos \text{lat}_0, \qquad
# \text{north} = R\,(\text{lat} - \text{lat}_0).$$
#
# The cosine is there because the meridians draw together towards the poles. We hold a *place* as
# one complex number, $\text{east} + i\,\text{north}$. Then `place.abs()` is its distance $r$ from
# the centre, and `(one - other).abs()` the distance between two places.

# %% 02. Places in km
EARTH_RADIUS = 6371  # km


def offsets_km(bounds: Tensor, center: Tensor, shape: Sequence[int]) -> Tensor:
    """Each pixel's place, east + i north of the centre: [B, 1, H, W], complex.

    `bounds` [B, 4] are the map's edges and `center` [B, 2] the storm's centre, both in degrees.
    """
    lat, lon = pixel_coordinates(bounds, shape)  # [B, 1, H, 1] and [B, 1, 1, W], in radians
    lat0, lon0 = in_radians(center)  # [B, 1, 1, 1] each
    turn = (lon - lon0 + math.pi) % (2 * math.pi) - math.pi  # lon - lon0, the short way round
    east = EARTH_RADIUS * turn * lat0.cos()  # [B, 1, 1, W]
    north = EARTH_RADIUS * (lat - lat0)  # [B, 1, H, 1]
    return east + 1j * north


if __name__ == "__main__":
    run.section("The first storm's pixels")
    places = offsets_km(first.bounds, first.center, (size, size))  # [1, 1, H, W]
    corner = places[0, 0, 0, 0]  # of the top left pixel
    below = places[0, 0, 1, 0]
    run.report({"top left pixel: km east, km north": [corner.real, corner.imag]})
    run.report({"km from one row to the next": (corner - below).abs()})
    run.remark(
        "The top left pixel is west and north of the centre, so its east is negative.",
        "Find the km from one column to the next. Why is it less than from row to row?",
    )

# %% [markdown]
# ## The radial profile
#
# A storm is nearly round, so one curve says most of it: the mean wind at each distance $r$. We
# average in 20 rings, each 10 km wide. Ring $j$ holds the observed pixels with
#
# $$10\,j \le r < 10\,(j + 1).$$
#
# The profile's peak is the eyewall, and the peak's distance is the radius of maximum wind (RMW).


# %% 03. Rings
def radial_profile(wind: Tensor, r: Tensor, mask: Tensor) -> Tensor:
    """[B, 20]: entry j is the mean wind over pixels in the mask with 10 j <= r < 10 (j + 1).

    The inputs are all [B, 1, H, W]. A ring with fewer than 4 such pixels is NaN.
    The mask is True or False. Winds outside it, even NaN, have no effect.
    """
    # BEGIN SOLUTION
    ring = (r / 10).int()  # [B, 1, H, W] the number of each pixel's ring
    means = []
    for j in range(20):
        in_ring = (ring == j) & mask  # [B, 1, H, W]
        count = in_ring.sum(dim=(1, 2, 3))  # [B]
        total = torch.where(in_ring, wind, 0).sum(dim=(1, 2, 3))  # [B]
        means.append(torch.where(count >= 4, total / count, math.nan))
    return torch.stack(means, dim=1)
    # END SOLUTION


if __name__ == "__main__":
    run.section("The first storm's profile")
    by_radar = radial_profile(radar, places.abs(), swath)[0]  # [20]
    by_era5 = radial_profile(coarse, places.abs(), swath)[0]  # [20]
    run.show("profile", figures.profiles({"radar": by_radar, "ERA5": by_era5}))
    run.report({"rings with enough pixels, of 20": by_radar.isfinite().sum()})
    run.remark(
        "The radar's wind climbs steeply from the eye. ERA5's peak is lower, and further out.",
        "Use swath & (places.real > 0) as the mask, and then < 0. Is the storm quite round?",
    )

# %% [markdown]
# ## Where is the eye?
#
# The eye is the calmest place near the centre. One pixel can be calm by chance, so we first
# average each $3 \times 3$ window. The score is the distance from the target's eye to the
# prediction's.
#
# That distance means something only if the radar saw most of the core, and saw a real eye in it.
# Otherwise the score is NaN. So it is with every score here: NaN says "this storm cannot tell",
# and is later left out of the average.
#
# We borrow two functions from Section 4.4. `box_mean(x, 3)` is the mean of every sliding window of
# that size, so it loses a pixel on each side. `masked_mean(values, mask)` is each storm's mean of
# the values inside the mask, and NaN if the mask is empty.

# %% 04. The eye's place
GALE = 17  # m/s: from this wind on, a cyclone is called a tropical storm
CORE = 100  # km: the inner core. This and the limits below are geo2wf's, the system that we rebuild


def calmest_point(wind: Tensor, place: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The least smoothed wind within the core, and its place: [B] each."""
    border = (1, 1, 1, 1)  # a pixel of zeros on each side, so that every pixel has a window
    share_seen = box_mean(F.pad(mask.float(), border), 3)  # [B, 1, H, W] of each window
    zero_in_gaps = torch.where(mask, wind, 0)
    window_mean = box_mean(F.pad(zero_in_gaps, border), 3)  # [B, 1, H, W] sum / 9
    smooth = window_mean / share_seen  # (sum / 9) / (count / 9): the mean of what was seen

    eligible = (place.abs() <= CORE) & (share_seen > 7.5 / 9)  # 8 or 9 of the 9 pixels were seen
    candidates = torch.where(eligible, smooth, math.inf).flatten(1)  # [B, H W]
    calm, pixel = candidates.min(dim=1)  # [B] the least wind, and which pixel has it
    storm = torch.arange(len(wind))  # [B]
    return calm, place.flatten(1)[storm, pixel]


def eye_displacement(prediction: Tensor, target: Tensor, place: Tensor, mask: Tensor) -> Tensor:
    """The km between the two winds' calmest points, [B]. The inputs are all [B, 1, H, W]."""
    calm, true_eye = calmest_point(target, place, mask)
    _, found_eye = calmest_point(prediction, place, mask)
    distance = (found_eye - true_eye).abs().float()  # [B]

    r = place.abs()
    wall = (r >= 20) & (r < 60)  # [B, 1, H, W] where an eyewall is expected
    one_if_seen = mask.float()  # [B, 1, H, W] its mean over a region is the share that was seen
    core_seen = masked_mean(one_if_seen, mask=r <= CORE)  # [B]
    wall_seen = masked_mean(one_if_seen, mask=wall)  # [B]
    wall_wind = masked_mean(target, mask=mask & wall)  # [B] m/s
    well_seen = (core_seen >= 0.8) & (wall_seen >= 0.8)
    real_eye = (wall_wind >= GALE) & (wall_wind - calm >= 5) & (true_eye.abs() <= 50)
    return torch.where(well_seen & real_eye, distance, math.nan)


if __name__ == "__main__":
    run.section("The first storm, moved two rows south")
    moved = whole.roll(2, dims=2)  # [1, 1, H, W]
    everywhere = torch.ones_like(swath)
    western_half = places.real < 0
    run.report({"km, if all was seen": eye_displacement(moved, whole, places, everywhere)[0]})
    run.report({"km, if half was seen": eye_displacement(moved, whole, places, western_half)[0]})
    run.remark(
        "The eye has moved by two rows' worth of km. With half of the core unseen, we cannot tell.",
        "Score 0.5 * whole in place of the moved storm. What is this score blind to?",
    )

# %% [markdown]
# ## The storm's structure
#
# Most of a map is mild wind, so a small average error can hide a missing eye. Five errors look at
# the parts that matter: the eye ($r < 25$ km), the inner core ($r < 100$ km), the profile, the
# radius of maximum wind, and the *contrast*, which is the profile's peak minus the eye's mean wind.
# One number sums them up:
#
# $$\text{total} = \tfrac12\,\text{eye} + \text{core} + \text{profile} +
# \tfrac1{10}\,\text{RMW} + \text{contrast}.$$
#
# The weights are geo2wf's. The RMW is in km, so missing it by one ring costs as much as 1 m/s.


# %% 05. Structure
def eyewall(profile: Tensor) -> tuple[Tensor, Tensor]:
    """The peak of a profile [B, 20] in m/s, and its distance in km: [B] each."""
    peak, ring = profile.nan_to_num(-math.inf).max(dim=1)  # an undefined ring is never the peak
    radius = 10 * ring + 5.0  # the middle of that ring
    has_a_shape = profile.isfinite().sum(dim=1) >= 2  # one ring alone has no peak to speak of
    return torch.where(has_a_shape, peak, math.nan), torch.where(has_a_shape, radius, math.nan)


def structure_scores(
    prediction: Tensor, target: Tensor, place: Tensor, mask: Tensor
) -> dict[str, Tensor]:
    """The scores of each storm, [B] each. The inputs are [B, 1, H, W], with winds in m/s."""
    r = place.abs()  # [B, 1, H, W] km
    eye = mask & (r < 25)
    core = mask & (r < CORE)
    eye_mae = l1(prediction, target, mask=eye)  # the mean absolute error; NaN if none was seen
    core_mae = l1(prediction, target, mask=core)
    eye_bias = masked_mean(prediction - target, eye)  # above 0 if the eye is too windy

    found_profile = radial_profile(prediction, r, mask)  # [B, 20]
    true_profile = radial_profile(target, r, mask)  # [B, 20]
    found_peak, found_radius = eyewall(found_profile)
    true_peak, true_radius = eyewall(true_profile)
    profile_mae = (found_profile - true_profile).abs().nanmean(dim=1)  # over the defined rings
    profile_mae = torch.where(true_peak.isnan(), math.nan, profile_mae)  # it too needs two rings
    rmw_error = (found_radius - true_radius).abs()
    # (found peak - found eye) - (true peak - true eye), where found eye - true eye is `eye_bias`.
    contrast_error = (found_peak - true_peak - eye_bias).abs()

    total = eye_mae / 2 + core_mae + profile_mae + rmw_error / 10 + contrast_error
    return {
        "eye_mae_ms": eye_mae,
        "inner_core_mae_ms": core_mae,
        "radial_profile_mae_ms": profile_mae,
        "rmw_error_km": rmw_error,
        "eye_to_eyewall_contrast_error_ms": contrast_error,
        "eye_structure_score": total,
        "eye_mean_wind_error_ms": eye_bias.abs(),
        "eye_center_displacement_km": eye_displacement(prediction, target, place, mask),
    }


if __name__ == "__main__":
    run.section("The first storm, with its eye filled in at 30 m/s")
    eyeless = torch.where(places.abs() < 25, 30, whole)  # [1, 1, H, W]
    structure = structure_scores(eyeless, whole, places, everywhere)
    run.report({"error over the whole map": l1(eyeless, whole)[0]})
    run.report({"error in the eye": structure["eye_mae_ms"][0]})
    run.report({"total of the five errors": structure["eye_structure_score"][0]})
    run.remark(
        "Over the whole map this forecast looks nearly perfect. The structure gives it away.",
        "Print structure. Which of the five errors see the missing eye, and which do not?",
    )

# %% [markdown]
# ## Averaging over many batches
#
# A validation set comes in batches, and a mean of their means would depend on how it was cut. So
# each storm hands in a value and a weight, and we average only once, at the end:
#
# $$\text{score} = \frac{\sum \text{weight} \cdot \text{value}}{\sum \text{weight}}.$$
#
# At weight 1 every storm counts alike. Weighed by the number of its observed pixels, every pixel
# does. Roots, logarithms and ratios are taken after that average. One such ratio is the *skill*,
# the share of ERA5's error that a forecast removes:
#
# $$\text{skill} = 1 - \text{MAE} / \text{MAE}_\text{ERA5}.$$
#
# The next cell makes the scores that `summarise` knows by name. In shapes, $G$ is the number of
# channels that a model generates; a wind speed has $G = 1$.

# %% 06. Values and weights
Scores = dict[str, Tensor]  # for each name, rows of a value and its weight: [B, 2]


def weighed(value: Tensor, weight: Tensor | None = None) -> Tensor:
    """Values [B] beside their weights: [B, 2]. By default a value weighs 1, and a NaN nothing."""
    if weight is None:
        weight = value.isfinite()
    value = torch.where(weight > 0, value, 0)  # since 0 times NaN would still be NaN
    return torch.stack([value.cpu().double(), weight.cpu().double()], dim=1)


def pooled(errors: Tensor, mask: Tensor) -> Tensor:
    """Each storm's mean of `errors` [B, G, H, W] in the mask, weighed by its pixels: [B, 2]."""
    pixels = mask.expand_as(errors).sum(dim=(1, 2, 3))  # [B]
    return weighed(masked_mean(errors, mask), pixels)


def roots_and_ratios(means: dict[str, Tensor]) -> dict[str, Tensor]:
    """The scores that are made from averages. Each takes the place of what it is made from."""
    if "mse" in means:  # of maps in [0, 1]; it gives Section 4.4's peak signal-to-noise ratio
        means["psnr"] = -10 * means.pop("mse").log10()
    if "mse_ms" in means:  # of winds in m/s
        means["reconstruction_rmse_ms"] = means.pop("mse_ms").sqrt()
    if "variance_ms" in means:  # among the M winds drawn for one storm
        means["spread_ms"] = means.pop("variance_ms").sqrt()
        ratio = means["spread_ms"] / means["reconstruction_rmse_ms"]
        ideal = 1 / (1 + 1 / means.pop("members")).sqrt()  # that ratio for M true samples
        means["spread_over_ideal"] = ratio / ideal
    if "era5_mae_ms" in means:  # "mae_beside_era5" is the forecast's MAE on the same pixels
        means["mae_skill_vs_era5"] = 1 - means.pop("mae_beside_era5") / means["era5_mae_ms"]
    return means


def summarise(batches: Sequence[Scores]) -> dict[str, float]:
    """One number for each score, from the rows of all batches."""
    rows: dict[str, list[Tensor]] = {}
    for scores in batches:
        for name in scores:
            rows.setdefault(name, []).append(scores[name])

    summary = {}
    for name in rows:
        value, weight = torch.cat(rows[name]).unbind(dim=1)  # one entry for each storm
        if name == "raw_sample_min":  # the least and greatest value drawn are not averaged
            summary[name] = value.min()
        elif name == "raw_sample_max":
            summary[name] = value.max()
        else:
            summary[name] = (weight * value).sum() / weight.sum()

    return by_channel(roots_and_ratios, summary)  # for each channel of the target, if several


if __name__ == "__main__":
    run.section("One pixel that errs by 4, and three that err by 0")
    narrow = {"error": weighed(torch.tensor([4.0]), weight=torch.tensor([1]))}
    wide = {"error": weighed(torch.tensor([0.0]), weight=torch.tensor([3]))}
    run.report({"their mean error": summarise([narrow, wide])["error"]})
    run.remark(
        "Four pixels share an error of 4. The mean of the two storms' means would have been 2.",
        "Leave both weights out, and then make the 4 a math.nan.",
    )

# %% [markdown]
# ## Scoring an ensemble
#
# A diffusion model can draw many winds for one storm: an *ensemble* of $M$ *members*. They come in
# the network's range, $[-1, 1]$. Most scores judge the members' mean. Three, from Section 4.4,
# judge how they vary: their *spread*, or standard deviation, the continuous ranked probability
# score (CRPS), and the rank histogram. What they are judged against comes in a `Batch`:
#
# | Field | What it holds | May be None? |
# |---|---|---|
# | `target`, `target_mask` | the radar's wind in $[-1, 1]$, and True where it saw | no |
# | `scale` | the rule between the target's m/s and $[-1, 1]$ | no |
# | `target_physical`, `era5_physical` | the radar's wind and ERA5's, in m/s | yes |
# | `truth` | the wind everywhere, in m/s too | yes |
# | `bounds`, `center` | the map's edges and the storm's centre, in degrees | yes |
#
# The three groups below need more and more from the data: a target, its physical units, and a
# storm's centre. `batch_scores` gives those that a batch allows. Two channels may have different
# units, so each is scored alone, under names such as `crps_ms/0` and `crps_ms/1`. A model may also
# bring a *regression*, a single best guess (Section 4.7), whose error is the one for CRPS to beat.
#
# `range_scores` stands apart, as it needs no target: Section 4.7's validation calls it on the *raw*
# members, not yet turned into m/s. The training data span $[-1, 1]$, so a value at or beyond
# $\pm 1$ equals or breaks a record. A few may be right; many mean that the model overshoots.


# %% 07. An ensemble's scores
def image_scores(members: Tensor, batch: Batch) -> Scores:
    """Section 4.4's scores for the mean of members [M, B, G, H, W], taken on [0, 1] by custom."""
    target = batch.target  # [B, G, H, W]
    if batch.target_physical is not None:  # the real truth: a network's copy may have been clipped
        target = batch.scale.normalise(batch.target_physical)
    members, target = checked_ensemble(members, target)  # as floats; refuses unfit shapes
    mean = to_unit(members.mean(dim=0))  # [B, G, H, W] from [-1, 1] to [0, 1]
    target = to_unit(target)  # [B, G, H, W]
    seen = batch.target_mask
    return {
        "l1": pooled((mean - target).abs(), seen),
        "mse": pooled((mean - target) ** 2, seen),
        "ssim": weighed(ssim(mean, target, data_range=1, mask=seen)),  # structural similarity
    }


def ensemble_scores(winds: Tensor, target: Tensor, seen: Tensor) -> Scores:
    """How two or more members [M, B, 1, H, W] vary about a target [B, 1, H, W], both in m/s."""
    count = len(winds)  # M
    members_error = (winds - target).abs().mean(dim=0)  # [B, 1, H, W] of a typical member
    variance = ((winds - winds.mean(dim=0)) ** 2).sum(dim=0) / (count - 1)  # [B, 1, H, W]
    scores = {
        "member_mae_ms": pooled(members_error, seen),
        "crps_ms": pooled(crps(winds, target), seen),
        "variance_ms": pooled(variance, seen),
        "members": weighed(torch.tensor([count])),  # the ideal spread depends on it
    }
    pixels = seen.sum()[None]  # [1] the whole batch hands in one histogram, of this weight
    for rank, share in enumerate(rank_histogram(winds, target, seen)):
        scores[f"rank_{rank}"] = weighed(share[None], pixels)
    return scores


def wind_scores(winds: Tensor, target: Tensor, batch: Batch) -> Scores:
    """The errors of members [M, B, 1, H, W] against a target [B, 1, H, W], both in m/s."""
    seen = batch.target_mask
    mean = winds.mean(dim=0)  # [B, 1, H, W]
    error = (mean - target).abs()  # [B, 1, H, W]
    scores = {"reconstruction_mae_ms": pooled(error, seen), "mse_ms": pooled(error**2, seen)}
    if len(winds) > 1:
        scores |= ensemble_scores(winds, target, seen)
    if batch.era5_physical is not None:
        both = seen & batch.era5_physical.isfinite()  # a fair race is run on the same pixels
        scores["era5_mae_ms"] = pooled((batch.era5_physical - target).abs(), both)
        scores["mae_beside_era5"] = pooled(error, both)
    if batch.truth is not None:
        scores["outside_swath_mae_ms"] = pooled((mean - batch.truth).abs(), ~seen)
    return scores


def storm_scores(wind: Tensor, target: Tensor, place: Tensor, seen: Tensor) -> Scores:
    """The error in gales, and the structure. The inputs are [B, 1, H, W], with winds in m/s."""
    scores = {"high_wind_mae_ms": pooled((wind - target).abs(), seen & (target >= GALE))}
    for name, value in structure_scores(wind, target, place, seen).items():
        scores[name] = weighed(value)
    return scores


def batch_scores(members: Tensor, batch: Batch, regression: Tensor | None = None) -> Scores:
    """The groups above that this batch allows, for an ensemble [M, B, G, H, W].

    The members, and a regression's guess [B, G, H, W] if there is one, are in the network's range.
    """
    members = members.cpu()
    batch = batch.to("cpu")
    scores = image_scores(members, batch)
    if batch.target_physical is None:
        return scores

    winds = batch.scale.to_physical(members)  # [M, B, G, H, W] m/s
    channels = winds.shape[2]  # G
    for g in range(channels):
        target = batch.target_physical[:, [g]]  # [B, 1, H, W] m/s; the list keeps the dimension
        alone = one_channel(batch, g)  # the masks and the first guess of this channel
        found = wind_scores(winds[:, :, [g]], target, alone)
        if regression is not None:
            guess = batch.scale.to_physical(regression.cpu())[:, [g]]  # [B, 1, H, W] m/s
            found["regression_mae_ms"] = pooled((guess - target).abs(), alone.target_mask)
        suffix = f"/{g}" if channels > 1 else ""
        scores |= {name + suffix: rows for name, rows in found.items()}

    is_a_speed = channels == 1
    if is_a_speed and batch.bounds is not None and batch.center is not None:
        place = offsets_km(batch.bounds, batch.center, winds.shape[3:])
        scores |= storm_scores(winds.mean(dim=0), batch.target_physical, place, batch.target_mask)
    return scores


def range_scores(members: Tensor) -> Scores:
    """How far an ensemble [M, B, ...] reaches, and its share at or beyond the ends of [-1, 1]."""
    values = members.transpose(0, 1).flatten(1)  # [B, M G H W] all that was drawn for each storm
    at_an_end = values.abs() >= 1 - 1e-6  # to within rounding
    return {
        "raw_sample_min": weighed(values.amin(dim=1)),
        "raw_sample_max": weighed(values.amax(dim=1)),
        "saturation_fraction": weighed(at_an_end.float().mean(dim=1)),
    }


if __name__ == "__main__":
    run.section("Two members: 3 m/s too weak, and 3 m/s too strong")
    scales = fit_scales(storms)  # rules into [-1, 1], by name; `as_batch` applies them
    pair = torch.stack([whole - 3, whole + 3])  # [2, 1, 1, H, W] m/s
    of_pair = summarise([wind_scores(pair, radar, as_batch(first, scales))])
    run.report({"error of a member": of_pair["member_mae_ms"]})
    run.report({"error of their mean": of_pair["reconstruction_mae_ms"]})
    run.report({"their spread": of_pair["spread_ms"]})
    run.remark(
        "The members' errors cancel in their mean, which is why we draw several.",
        "Make both 3 m/s too strong. Does the spread warn you of the error now?",
    )

# %% [markdown]
# ## Two forecasts with known faults
#
# Before a score judges a model, try it on forecasts whose faults we know. One is ERA5, whose core
# is too weak and too wide. The other is the true wind, made 2 m/s too strong everywhere.

# %% 08. ERA5, and a biased truth
if __name__ == "__main__":
    run.section("All the storms")
    of_era5, of_biased = [], []
    for few in in_chunks(storms):  # a few storms at a time, to spare memory
        few_batch = as_batch(few, scales)
        # A forecast takes the target's rule from m/s to [-1, 1], and `batch_scores` undoes it.
        era5_member = scales["target"].normalise(few.era5_wind_speed)  # [B, 1, H, W]
        biased_member = scales["target"].normalise(few.truth + 2)  # [B, 1, H, W]
        of_era5.append(batch_scores(era5_member[None], few_batch))  # an ensemble of one
        of_biased.append(batch_scores(biased_member[None], few_batch))
    era5 = summarise(of_era5)
    biased = summarise(of_biased)

    run.report({"forecast": ["ERA5", "truth + 2"]})
    run.report({key: [era5[key], biased[key]] for key in era5})
    run.check("skill of ERA5 against itself", era5["mae_skill_vs_era5"], 0.0, tolerance=1e-5)
    run.check("MAE of truth + 2", biased["reconstruction_mae_ms"], 2.0, tolerance=1e-4)
    run.remark(
        "The biased wind has the right shape: its RMW, its contrast and its eye's place are exact.",
        "Score few.truth * 1.1 instead. The last check will miss; what else now changes?",
    )
    run.finish()
