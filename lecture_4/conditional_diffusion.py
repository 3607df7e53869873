# %% [markdown]
"""
# Conditional diffusion for masked fields

Now the parts come together: the UNet of Section 4.3, the scores of Section 4.5 and the loss of
Section 4.6. The *target* is a storm's wind, of which a radar saw only a strip. The *condition* is
what we always have: the clouds, and ERA5, a weather model's coarse estimate. One network guesses
the wind from the condition. A second, a diffusion model, learns the gusts that the guess must miss.
Then we draw whole winds for storms that neither has seen.

The default storms are synthetic; `--data` takes your own *fields*, that is, maps of any quantity.

Notes: Section 4.7. Run the cells in order, or

```sh
python lecture_4/conditional_diffusion.py
python lecture_4/conditional_diffusion.py --data my_fields/
python lecture_4/conditional_diffusion.py --data ocean.nc --target SALT --condition TEMP
python lecture_4/conditional_diffusion.py --checkpoint model.pt --predict new_fields/
```
"""

# %% 01. Setup
import hashlib
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cis6270.checkpoints import Checkpoint
from cis6270.console import progress, whole_number
from cis6270.field_settings import Settings
from cis6270.runner import Count, Run, lecture_parser, user_path
from cis6270.tensors import per_item
from lecture_3.helpers.weights import checked_weight
from lecture_3.noise_schedulers import DDPMNoiseScheduler, convert, weights_at
from lecture_3.ode_solvers import SOLVERS
from lecture_3.sampling import generate
from lecture_4.conditional_unet import UnetConvNextBlock
from lecture_4.guidance import classifier_free
from lecture_4.helpers import field_runs
from lecture_4.helpers.batches import storm_batch
from lecture_4.helpers.dictionaries import AnyBatch, typed_batch
from lecture_4.helpers.experiments import Experiment
from lecture_4.helpers.field_flags import add_field_flags
from lecture_4.helpers.field_models import FieldModel, open_model
from lecture_4.helpers.field_results import predict_to_files, report_validation
from lecture_4.helpers.field_training import monitored
from lecture_4.helpers.fields import Batch, in_batches, to_unit
from lecture_4.helpers.limits import member_groups
from lecture_4.helpers.linear_start import LinearStart
from lecture_4.helpers.no_gradients import without_gradients
from lecture_4.helpers.saved_schedule import SavedWithSchedule
from lecture_4.helpers.tiles import tiled
from lecture_4.helpers.widening import fit_widening
from lecture_4.masked_loss import fill_from_era5, masked_mse, min_snr_factor
from lecture_4.storm_metrics import Scores, batch_scores, range_scores, summarise, weighed

if __name__ == "__main__":
    steps = Count(600, "training steps in all")
    samples = Count(64, "samples held out (with --data, every file)", most=10_000)
    parser = lecture_parser("conditional_diffusion", "Rebuilding masked fields", steps, samples)
    add_field_flags(parser)
    parser.add_argument("--predict", type=user_path, help="new conditions, for --checkpoint")
    run = Run(parser, flags="")

    # A `Batch` holds maps in [-1, 1], and masks that are True where something was observed.
    storms = storm_batch(4, size=16, gusts=1)  # four small ones, on which to try each part
    run.introduce()
    run.report({"storms.condition: B, C, H, W": list(storms.condition.shape)})
    run.report({"storms.target: B, G, H, W": list(storms.target.shape)})
    run.remark(
        "For each of B storms, C channels of condition go in, and G = 1 of wind is generated.",
        "Print storms.scale.to_physical(storms.target).max(), the strongest wind in m/s.",
    )

# %% [markdown]
# ## First, a regression
#
# Most of the wind can be read off the condition $c$, and for that we need no diffusion. A
# *regression* is a network that maps $c$ straight to its best guess, $\mu$. Ours also says, at each
# pixel, how far off it expects to be: a *size* $b > 0$. One loss teaches both:
#
# $$L_\text{regression} = \frac{(x_0 - \mu)^2}{2b} + \frac b2 ,$$
#
# where $x_0$ is the true wind. Whatever $b$ is, the best $\mu$ is the mean of $x_0$ given $c$. Then
# set the derivative in $b$ to zero: $-\mathbb E(x_0 - \mu)^2 / 2b^2 + 1/2 = 0$. So the best $b$ is
# the standard deviation of $x_0$ given $c$.
#
# The network need not start from nothing. Before training we fit a straight line from each pixel's
# channels to its wind, by least squares. The network learns a correction to that line, in units of
# the line's own error, so that its output should be of size 1 whatever the data are.


# %% 02. A mean, and the size of its error
class Regression(nn.Module):
    """From a condition [B, C + 1, H, W] to mu and b, [B, G, H, W] each."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        channels, generated = settings.condition_channels, settings.generated_channels
        self.line = LinearStart(channels, generated)  # fitted once, by `self.line.fit(batch)`
        self.unet = make_unet(settings, channels, outputs=2 * generated)
        self.tile = settings.tile

    def forward(self, condition: Tensor) -> tuple[Tensor, Tensor]:
        condition = self.line.standardise(condition)  # each channel to mean 0 and deviation 1
        no_step = condition.new_zeros(len(condition))  # [B] there is no noise, and so no level
        unet = tiled(self.unet, self.tile)  # it sees a large map square by square
        output = unet(condition, no_step, None)  # [B, 2 G, H, W] None: it has no further input
        output = output.to(condition.dtype)  # training may have run it in half precision
        correction, raw_size = output.chunk(2, dim=1)  # [B, G, H, W] each
        unit = self.line.error  # [G, 1, 1] the line's root mean squared error
        mean = self.line(condition) + unit * correction  # [B, G, H, W]
        positive = F.softplus(raw_size)  # [B, G, H, W] softplus is a smooth max(0, x)
        size = unit * (positive + 0.01)  # never quite 0, since we shall divide by it
        return mean, size


def make_unet(settings: Settings, channels: int, outputs: int) -> UnetConvNextBlock:
    """Section 4.3's network. Under `residual` it starts by answering 0, a good first guess."""
    unet = UnetConvNextBlock(
        settings.dim, outputs, settings.dim_mults, channels, top_skip=settings.top_skip
    )
    if settings.residual:
        for weight in unet.out.parameters():  # of its last layer
            nn.init.zeros_(weight)
    return unet


def regression_loss(mean: Tensor, size: Tensor, x0: Tensor, weight: Tensor) -> Tensor:
    """The loss above, averaged over the pixels that have a weight. All are [B, G, H, W]."""
    pixel_loss = (x0 - mean) ** 2 / (2 * size) + size / 2  # [B, G, H, W]
    total_weight = weight.sum().clamp(min=1e-12)  # with nothing seen, the loss is 0
    return (weight * pixel_loss).sum() / total_weight


if __name__ == "__main__":
    run.section("Winds drawn from N(3, 2^2): which mu and b have the least loss?")
    winds = 3 + 2 * torch.randn(20_000)
    everywhere = torch.ones_like(winds)
    grid = torch.cartesian_prod(torch.arange(1.0, 6), torch.arange(1.0, 6))  # [25, 2] pairs mu, b
    losses = torch.stack([regression_loss(mu, b, winds, everywhere) for mu, b in grid])  # [25]
    run.check("the best mu and b", grid[losses.argmin()], [3.0, 2.0], tolerance=0)
    run.remark(
        "The loss finds the mean and the standard deviation together.",
        "Print losses.min(). Put b = 2 into the formula to see why it is about 2.",
    )

# %% [markdown]
# ## The process
#
# The regression gives one smooth wind, and an error bar at each pixel. It cannot show what a real
# wind looks like, with gusts and streaks. That is left to diffusion, which models the *residual*:
#
# $$x_\text{res} = \frac{x_0 - \mu}{b}, \qquad \text{so that} \qquad x_0 = \mu + b\,x_\text{res}.$$
#
# If the regression is right, it has mean 0 and variance 1 at every pixel. All that remains to
# learn is its *pattern*: which pixels stray together. With `residual=False` there is no regression,
# and we diffuse $x_0$ itself. We call that the *plain* process; it is the recipe of geo2wf, the
# system that we rebuild.
#
# The class below holds a noise schedule and the networks. For the rest it is a table of contents:
# each method calls a function that one of the next cells defines. Every choice, from the width to
# the solver, is a field of `Settings`, and a *preset* is a set of such choices. `typed_batch` lets
# the library's users give a dictionary of maps in $[0, 1]$ in place of a `Batch`.


# %% 03. A schedule and two networks
class DenoisingDiffusionConditionalProcess(SavedWithSchedule):
    """A conditional diffusion model, as a torch module. Keywords change its `Settings`."""

    widening: Tensor  # [G]

    def __init__(self, settings: Settings | None = None, **changes: Any) -> None:
        super().__init__()
        settings = (settings or Settings()).changed(**changes)
        self.settings = settings
        self.model_channels = settings.model_channels  # in: the noisy wind, condition and mask
        self.model_out_dim = settings.model_out_dim  # out: G
        self.scheduler = DDPMNoiseScheduler(settings.num_timesteps, settings.schedule)
        if settings.residual:
            self.regression = Regression(settings)
            self.register_buffer("widening", torch.ones(self.model_out_dim))  # see `calibrate`
        hints = 2 * self.model_out_dim if settings.residual else 0  # it is also told mu and b
        self.model = make_unet(settings, self.model_channels + hints, outputs=self.model_out_dim)

    def prepare(self, training: AnyBatch) -> None:
        """Before training, start the regression from the least-squares line of these samples."""
        if self.settings.residual:
            self.regression.line.fit(typed_batch(training, self.settings))

    def regress(self, batch: AnyBatch) -> tuple[Tensor, Tensor]:
        """The regression's mean and size: [B, G, H, W] each, on the scale of [-1, 1]."""
        batch = typed_batch(batch, self.settings, need_target=False)
        return self.regression(batch.condition_and_mask())

    def forward(self, batch: AnyBatch) -> Tensor:
        """The loss of one training step."""
        return training_loss(self, typed_batch(batch, self.settings))

    def sample(self, batch: AnyBatch, members: int | None = None) -> Tensor:
        """So many winds for each condition: [members, B, G, H, W], on the scale of [-1, 1]."""
        if members is None:
            members = self.settings.ensemble_size
        batch = typed_batch(batch, self.settings, need_target=False)
        return draw_ensemble(self, batch, whole_number("members", members, least=1))

    def reconstruct(self, batch: AnyBatch, members: int | None = None) -> Tensor:
        """The same on the scale of [0, 1], the range of the library's dictionaries."""
        return to_unit(self.sample(batch, members))

    def calibrate(self, unseen: AnyBatch) -> None:
        """After training, widen the ensembles until they match their error on these samples."""
        if self.settings.residual:
            self.widening.fill_(1)
            self.widening.copy_(shortfall(self, typed_batch(unseen, self.settings)))

    def validate(self, batch: AnyBatch, in_full: bool = True) -> Scores:
        """A loss that repeats from run to run and, if `in_full`, the scores of samples."""
        return validation_scores(self, typed_batch(batch, self.settings), in_full)


Process = DenoisingDiffusionConditionalProcess

if __name__ == "__main__":
    run.section("A small process, untrained")
    tiny: dict[str, Any] = {"dim": 8, "dim_mults": [1], "sampling_steps": 4}
    untrained = Process(preset="small", **tiny).requires_grad_(False)
    untrained.prepare(storms)
    run.report({"channels into the regression": untrained.regression.unet.channels})
    run.report({"channels into the denoiser": untrained.model.channels})
    run.remark(
        "Both read the condition and its mask. The denoiser adds the noisy residual, mu and b.",
        "Print untrained.settings to see every choice that the preset makes.",
    )

# %% [markdown]
# ## What stands in the gaps?
#
# A pixel that the radar missed has no weight in the loss, but it is still part of the noisy
# *input*. Filled with a constant, it shows the network a strip with sharp edges, and when we sample
# there is no such strip. So `--fill` has three choices:
#
# - `middle`: the constant 0, the middle of $[-1, 1]$.
# - `era5`: ERA5's wind, at a small weight, as in Section 4.6.
# - `model`, the default: the model's own guess of the clean wind $x_0$.
#
# With a regression, that guess is at hand: it is $\mu$. The plain process must ask its denoiser.
#
# Recall that step $k$ of the $K$ noise steps holds $x_k = a_k x_0 + \sigma_k \epsilon$, where
# $\epsilon$ is standard noise. We ask for the guess where only a tenth of the signal is left,
# $a_k \approx 0.1$, and set $\epsilon$ to its mean, 0. The strip is then still sharp, but faint
# beside the noise that the network expects at that step, where it must lean on the condition.
#
# The network's answer $\hat y$ need not be $x_0$ itself. By `prediction_type` it is $x_0$, the
# noise $\epsilon$, or their blend $v = a \epsilon - \sigma x_0$. Given $x_k$, any of the three
# fixes both $x_0$ and $\epsilon$, and Lecture 3's `convert` solves for that pair.


# %% 04. Filling the gaps
def known_target(batch: Batch, settings: Settings) -> tuple[Tensor, Tensor]:
    """The clean wind x0, with 0 where it is unknown, and each pixel's weight: [B, G, H, W] each."""
    target, weight = batch.target, batch.target_mask
    if settings.fill == "era5":
        target, weight = fill_from_era5(batch, settings.unobserved_loss_weight)
    weight = checked_weight(weight, target)  # as floats; it refuses a NaN that has a weight
    return torch.where(weight > 0, target, 0), weight


@without_gradients()
def own_guess(process: Process, x0: Tensor, condition: Tensor) -> Tensor:
    """A plain process's guess of the whole of x0, from little but the condition: [B, G, H, W]."""
    a_squared = process.scheduler.alphas_cumprod  # [K + 1] at each step, falling from 1 at k = 0
    steps_above = int((a_squared > 0.1**2).sum())  # how many steps have a > 0.1
    last_above = steps_above - 1  # since they are numbered from 0
    k = torch.full([len(x0)], max(last_above, 1), device=x0.device)  # [B] never the clean step
    a, _ = process.scheduler.curves(k, x0)  # [B, 1, 1, 1] a_k; we need no sigma_k
    x_k = a * x0  # with no noise, so that the guess is not left to chance
    y_hat = process.model(x_k, k, condition)  # [B, G, H, W] its guess of x0, eps or v
    x0_hat, _ = convert(y_hat, x_k, k, process.scheduler, process.settings.prediction_type)
    return x0_hat.clamp(-1, 1)


def fill_gaps(
    process: Process, x0: Tensor, weight: Tensor, condition: Tensor, mean: Tensor | None = None
) -> Tensor:
    """x0, with a guess where the weight is 0, if the settings ask: the `mean`, if there is one."""
    gaps = weight == 0  # [B, G, H, W]
    no_gaps = gaps.is_cpu and not gaps.any()  # to ask a GPU, we would have to wait for it
    if process.settings.fill != "model" or no_gaps:
        return x0
    guess = own_guess(process, x0, condition) if mean is None else mean
    return torch.where(gaps, guess, x0)


if __name__ == "__main__":
    run.section("Filling the gaps")
    known, weights = known_target(storms, untrained.settings)
    guessed, expected_error = untrained.regress(storms)
    filled = fill_gaps(untrained, known, weights, storms.condition_and_mask(), guessed)
    run.report({"share of pixels in a gap": (weights == 0).float().mean()})
    run.report({"share of pixels that the guess changed": (filled != known).float().mean()})
    run.remark(
        "The guess goes into the gaps alone. It has no weight, so the loss never rewards it.",
        'Give known_target Settings(fill="era5") instead. How many gaps are left to fill?',
    )

# %% [markdown]
# ## What is the denoiser told?
#
# Where gusts are likely, and which way they lie, depends on the storm. So the denoiser gets the
# condition as the regression saw it, and two more maps: the regression's mean, and the logarithm of
# its size. In the logarithm, "twice as uncertain" is the same step everywhere.


# %% 05. The residual's condition
def with_hints(process: Process, condition: Tensor, mean: Tensor, size: Tensor) -> Tensor:
    """The condition [B, C + 1, H, W], and then mu and log b: [B, C + 1 + 2 G, H, W]."""
    line = process.regression.line
    log_size = (size / line.error).log()  # 0 where b is as large as the line's error
    return torch.cat([line.standardise(condition), mean, log_size], dim=1)


if __name__ == "__main__":
    run.section("What the line leaves, on the pixels that it was fitted to")
    in_units = (known - guessed) / untrained.regression.line.error  # [B, G, H, W]
    left_over = in_units[weights > 0]  # [observed pixels]
    run.check("its mean, in units of the line's error", left_over.mean(), 0.0, tolerance=1e-3)
    run.check("its variance", left_over.square().mean(), 1.0, tolerance=1e-3)
    told = with_hints(untrained, storms.condition_and_mask(), guessed, expected_error)
    run.report({"the denoiser's condition": list(told.shape)})
    run.remark(
        "So far the regression is its line. Training aims at these two values at each pixel.",
        "Print untrained.regression.line.error * storms.scale.scale[0] / 2: that error in m/s.",
    )

# %% [markdown]
# ## The training step
#
# From here on, $x_0$ is whatever we diffuse: the residual, or in the plain process the wind.
# Give each storm a random step $k$ and standard noise $\epsilon$, and noise its $x_0$ in one jump.
# The network sees the result and the condition $c$, and must predict $y$:
#
# $$x_k = a_k x_0 + \sigma_k \epsilon, \qquad y = P_k x_0 + Q_k \epsilon, \qquad
# \hat y = \text{network}(x_k, k, c).$$
#
# The pair $(P, Q)$ says what is predicted: $(1, 0)$ is the clean map, $(0, 1)$ the noise, and
# $(-\sigma, a)$ our default, $v$. The loss is that of Section 4.6, with each pixel's weight $m$ and
# a factor $\kappa_k$ for each step:
#
# $$L = \frac{\sum \kappa_k\,m\,(\hat y - y)^2}{\sum m}, \qquad
# \kappa_k = \frac{\min(\text{SNR}_k, \gamma)}{\text{SNR}_k + 1} \ \text{ for } v.$$
#
# Here $\text{SNR}_k = a_k^2 / \sigma_k^2$ is the signal-to-noise ratio. A squared error in $v$ is
# $\text{SNR} + 1$ times that in $x_0$, so nearly clean steps would dominate. This factor, called
# *Min-SNR*, divides that weight out, and puts in one that is capped at $\gamma$, by default 5.
# The other predictions have other denominators.
#
# Both networks learn in the same step, from the sum of their losses. We `detach` $\mu$ and $b$
# before we form the residual, or the regression could help the denoiser by making $b$ huge.
#
# Step 10 below prepares for *guidance* (Section 4.1), in which the sampler asks the network with
# and without the condition, and exaggerates the difference. For that, the network must sometimes
# train without it. Both are off by default: `condition_dropout` is 0, and `guidance` is 1.
#
# The draws have a function of their own, since validation will bring its own $k$ and $\epsilon$.


# %% 06. The recipe
def training_loss(process: Process, batch: Batch) -> Tensor:
    """L for one batch, with fresh noise and steps."""
    eps = torch.randn_like(batch.target)  # 1. draw the noise, [B, G, H, W]
    k = process.scheduler.sample_time(len(batch), device=eps.device)  # 2. draw the steps, [B]
    return loss_at(process, batch, k, eps, process.settings.condition_dropout)


def loss_at(process: Process, batch: Batch, k: Tensor, eps: Tensor, dropout: float = 0) -> Tensor:
    """The loss at the steps `k` and the noise `eps`; a share `dropout` of conditions is hidden."""
    condition = batch.condition_and_mask()  # [B, C + 1, H, W]
    wind, weight = known_target(batch, process.settings)  # 3. what was observed, [B, G, H, W]
    if not process.settings.residual:  # the plain process takes only step 6, and then 8 to 13
        wind = fill_gaps(process, wind, weight, condition)
        return denoising_loss(process, wind, weight, condition, k, eps, dropout)

    mean, size = process.regression(condition)  # 4. regress, [B, G, H, W] each
    unit = process.regression.line.error  # in this unit the two losses are of like size
    first_loss = regression_loss(mean / unit, size / unit, wind / unit, weight)  # 5. score that
    mean = mean.detach()
    size = size.detach()
    wind = fill_gaps(process, wind, weight, condition, mean)  # 6. fill in the gaps
    residual = (wind - mean) / size  # 7. what is left, of size 1
    condition = with_hints(process, condition, mean, size)
    return first_loss + denoising_loss(process, residual, weight, condition, k, eps, dropout)


def denoising_loss(
    process: Process,
    x0: Tensor,
    weight: Tensor,
    condition: Tensor,
    k: Tensor,
    eps: Tensor,
    dropout: float,
) -> Tensor:
    """L as above, for clean maps x0 [B, G, H, W] that have no gaps left."""
    settings = process.settings
    kind = settings.prediction_type  # "x0", "epsilon" or "v"
    a, sigma, p, q = weights_at(k, eps, process.scheduler, kind)  # [B, 1, 1, 1] each
    x_k = a * x0 + sigma * eps  # 8. add the noise
    y = p * x0 + q * eps  # 9. work out the right answer
    condition = drop_some(condition, dropout)  # 10. hide some conditions, for guidance
    y_hat = process.model(x_k, k, condition)  # 11. ask the network
    factor = level_factor((a / sigma) ** 2, settings)  # 12. weigh each storm's noise level
    return masked_mse(y_hat, y, weight, factor)  # 13. compare, where there is a weight


def drop_some(condition: Tensor, share: float) -> Tensor:
    """Zero each storm's whole condition with the chance `share`. Zeros mean "no condition"."""
    kept = torch.rand(len(condition), device=condition.device) >= share  # [B]
    return torch.where(per_item(kept, condition), condition, 0)


def level_factor(snr: Tensor, settings: Settings) -> Tensor | float:
    """kappa at each storm's SNR. A cap gamma of 0 in the settings switches Min-SNR off."""
    if settings.min_snr_gamma == 0:
        return 1
    return min_snr_factor(snr, settings.min_snr_gamma, settings.prediction_type)


if __name__ == "__main__":
    run.section("The training loss, three times on the same storms")
    run.report({"with fresh noise": [training_loss(untrained, storms) for _ in range(3)]})
    run.remark(
        "Neither the storms nor the network changed, yet the loss did: k and the noise are random.",
        "Call loss_at with every k at 10, at 300 and at 990. Which levels does Min-SNR favour?",
    )

# %% [markdown]
# ## Sampling, with a seed for each storm
#
# To draw a wind, run the sampler of Lecture 3 from pure noise, and show the network the condition
# at every step. Other noise gives another wind that fits the same clouds. Several such *members*
# make an *ensemble*.
#
# If the noise were fresh each time, a score would move when the model had not. So every draw for a
# storm comes from a seed of its own, made from its name by a *hash*: a function, here SHA-256, that
# turns any text into a number that looks random and is always the same.


# %% 07. An ensemble
def sample_seed(validation_seed: int, sample_id: str, member: int = 0) -> int:
    """The seed of one member of one storm. Python's own `hash` would change from run to run."""
    text = f"{validation_seed}:{sample_id}"
    if member > 0:
        text += f":ensemble={member}"
    digest = hashlib.sha256(text.encode()).digest()  # 32 bytes
    number = int.from_bytes(digest[:8], "little")
    return number % (2**63 - 1)  # so that it fits a signed 64-bit integer


def draw_members(process: Process, condition: Tensor, names: list[str], members: int) -> Tensor:
    """What the diffusion model draws for these named conditions: [members, B, G, H, W]."""
    settings = process.settings
    storm_count, _, height, width = condition.shape
    network = tiled(process.model, settings.tile)  # it sees a large map square by square
    # Guidance is "classifier-free" when it needs no second network. At 1 it changes nothing.
    guided = classifier_free(network, settings.guidance)
    # The plain process holds every guess of x0 to [-1, 1], the range of its training data.
    clip = None if settings.residual else 1.0

    drawn = []
    for group in member_groups(members, condition):  # a CPU draws one at a time, a GPU several
        seeds = []
        for member in group:
            seeds += [sample_seed(settings.validation_seed, name, member) for name in names]
        maps = generate(
            guided,
            process.scheduler,
            shape=(len(seeds), settings.generated_channels, height, width),
            num_steps=settings.sampling_steps,
            solver=SOLVERS[settings.solver],
            seeds=seeds,
            condition=torch.cat([condition] * len(group)),  # a copy for each member
            prediction_type=settings.prediction_type,
            clip=clip,
            device=condition.device,
        )  # [len(group) B, G, H, W]
        drawn += maps.split(storm_count)  # [B, G, H, W] for each member
    return torch.stack(drawn)


@torch.no_grad()
def draw_ensemble(process: Process, batch: Batch, members: int) -> Tensor:
    """Winds [members, B, G, H, W]. Of the batch it reads only the condition and the names."""
    condition = batch.condition_and_mask()  # [B, C + 1, H, W]
    if not process.settings.residual:
        return draw_members(process, condition, batch.sample_id, members).clamp(-1, 1)

    mean, size = process.regression(condition)  # [B, G, H, W] each, and alike for all members
    condition = with_hints(process, condition, mean, size)
    residuals = draw_members(process, condition, batch.sample_id, members)  # [members, B, G, H, W]
    widening = process.widening[:, None, None]  # [G, 1, 1] 1, until the next cell fits it
    return mean + widening * size * residuals  # not clipped: a storm may break the record


if __name__ == "__main__":
    run.section("The first storm's winds, drawn among four storms and alone")
    in_company = draw_ensemble(untrained, storms, members=2)[:, 0]  # [2, G, H, W]
    alone = draw_ensemble(untrained, storms.first(1), members=2)[:, 0]  # [2, G, H, W]
    run.report({"mean gap between its two members": (alone[0] - alone[1]).abs().mean()})
    run.report({"mean gap, among four against alone": (in_company - alone).abs().mean()}, places=6)
    run.remark(
        "Members differ from each other, but up to rounding a storm's ensemble ignores its batch.",
        'Compare sample_seed(42, "storm-1") with sample_seed(42, "storm-2").',
    )

# %% [markdown]
# ## Is the ensemble as unsure as it should be?
#
# Two things make it too sure. The regression learns $b$ from its errors on the training storms,
# which are smaller than on new ones. And a sampler with few steps loses some of the spread.
#
# One number for each channel mends both. We set some training storms aside, and never train on
# them. There we compare how far the members stray from $\mu$ with how far the truth does:
#
# $$\text{widening} = \sqrt{\frac{\sum (x_0 - \mu)^2}{\sum (\text{member} - \mu)^2}} ,$$
#
# with both sums over the observed pixels. From then on a member is
# $\mu + \text{widening} \cdot b\,x_\text{res}$. The held-out storms play no part in this, or their
# scores would flatter us.


# %% 08. Widening
@torch.no_grad()
def shortfall(process: Process, unseen: Batch) -> Tensor:
    """For each channel, how many times further from mu the truth is than the members are: [G]."""
    device = process.widening.device
    true_total = torch.zeros_like(process.widening)  # [G] the sum above the fraction's bar
    drawn_total = torch.zeros_like(process.widening)  # [G] and the one below
    for batch in in_batches(unseen, process.settings.batch_size):
        batch = batch.to(device)
        seen = batch.target_mask  # [B, G, H, W]
        mean, _ = process.regress(batch)  # [B, G, H, W]
        members = process.sample(batch, members=2)  # [2, B, G, H, W] plenty, over so many pixels
        true_stray = (batch.target - mean) ** 2  # [B, G, H, W]
        drawn_stray = ((members - mean) ** 2).mean(dim=0)  # [B, G, H, W]
        true_total = true_total + torch.where(seen, true_stray, 0).sum(dim=(0, 2, 3))
        drawn_total = drawn_total + torch.where(seen, drawn_stray, 0).sum(dim=(0, 2, 3))
    ratio = (true_total / drawn_total).sqrt()  # [G]
    return torch.where(ratio > 0, ratio, 1)  # 1 for a channel that was never observed


if __name__ == "__main__":
    run.section("Widening the untrained process")
    untrained.calibrate(storms)
    run.report({"its widening": untrained.widening})
    run.check(
        "further widening needed (1 is none)", shortfall(untrained, storms), [1.0], tolerance=1e-4
    )
    run.remark(
        "Four steps of the sampler lose much of the spread, and the widening puts it back.",
        'Make the process with "sampling_steps": 20. How much widening does it still need?',
    )

# %% [markdown]
# ## Validation that repeats
#
# To *validate* is to score the model on storms that are held out of its training. The loss is the
# same recipe, but each storm takes its step $k$ and its noise from its own seed. Sampling costs
# many calls of the network, so while training goes on, at most a few batches are sampled. The
# final report samples and scores them all.


# %% 09. Validation
def own_step_and_noise(batch: Batch, settings: Settings) -> tuple[Tensor, Tensor]:
    """Each storm's k, [B], and its noise, [B, G, H, W]: the same in every run."""
    ks, noises = [], []
    for name in batch.sample_id:
        seed = sample_seed(settings.validation_seed, f"{name}:loss")  # not a member's seed
        generator = torch.Generator().manual_seed(seed)
        ks.append(1 + seed % settings.num_timesteps)  # a noise step, from 1 to K
        noises.append(torch.randn(batch.target.shape[1:], generator=generator))  # [G, H, W]
    return torch.tensor(ks, device=batch.target.device), torch.stack(noises).to(batch.target)


@torch.no_grad()
def validation_scores(process: Process, batch: Batch, in_full: bool) -> Scores:
    """One batch's scores, each with the weight by which `summarise` will average it."""
    k, eps = own_step_and_noise(batch, process.settings)
    loss = loss_at(process, batch, k, eps)
    _, weight = known_target(batch, process.settings)
    scores = {"loss": weighed(loss[None], weight.sum()[None])}  # [1, 2] the value, then its weight
    if in_full:
        members = process.sample(batch)  # [members, B, G, H, W]
        scores |= range_scores(members)  # least and greatest value, and the share at -1 or 1
        mean = process.regress(batch)[0] if process.settings.residual else None  # to compare with
        scores |= batch_scores(members, batch, regression=mean)  # errors against the radar's wind
    return scores


def evaluate(
    process: Process, held_out: AnyBatch, full_batches: int | None = None, quiet: bool = True
) -> dict:
    """The scores of all held-out storms. With `full_batches`, only so many batches are sampled."""
    device = next(process.parameters()).device
    batches = in_batches(typed_batch(held_out, process.settings), process.settings.batch_size)
    scores = []
    for index, batch in enumerate(progress(batches, "validating", quiet)):
        in_full = full_batches is None or index < full_batches
        scores.append(process.validate(batch.to(device), in_full))
    return summarise(scores)


if __name__ == "__main__":
    run.section("The validation loss, three times on the same storms")
    repeats = [evaluate(untrained, storms, full_batches=0)["loss"] for _ in range(3)]
    run.report({"with each storm's own noise": repeats})
    run.remark(
        "Unlike the training loss, this one moves only when the model does.",
        "Validate storms.take(torch.tensor([3, 2, 1, 0])): the same storms in reverse.",
    )

# %% [markdown]
# ## Training
#
# The loop is the course's `Trainer` again: draw a batch, take its loss, and step the optimiser.
# Beside the weights it keeps their exponential moving average (EMA), which is the model that we
# validate and return. Every so often we look at one validation score, by default the loss. When
# that stops improving, on a *plateau*, the learning rate is cut.
#
# An `Experiment` is the settings with three sets of storms: those to train on, those set aside for
# the widening, and those held out. Its *logbook* keeps the scores of each validation.
# `saved` is the checkpoint of `--resume` or `--checkpoint`, if there is one.


# %% 10. The loop
def train(run: Run, process: Process, experiment: Experiment, saved: Checkpoint | None) -> Process:
    """Train up to --steps, saving on the way, and return the process with averaged weights."""
    settings = experiment.settings
    if saved is None:
        process.prepare(experiment.training)  # the line from which the regression starts
    trainer, plateau = field_runs.make_trainer(run, process)
    averaged: Any = trainer.ema.model

    def batch_loss() -> Tensor:
        batch = experiment.draw_batch(run.device)
        return trainer.network(batch)  # `process(batch)`, shared out if there are several devices

    def validate() -> dict[str, float]:
        full_batches = 0 if settings.monitor == "loss" else settings.reconstruction_batches
        return evaluate(averaged, experiment.held_out, full_batches)

    def after_step(step: int) -> None:
        if step % settings.validate_every == 0:
            scores = validate()
            plateau.step(monitored(scores, settings.monitor))  # the one score that we watch
            experiment.logbook.add(step, scores)
        if step == run.args.steps:  # `averaged.calibrate`, in time for the last save
            fit_widening(averaged, experiment.calibration, experiment.logbook)

    if settings.monitor != "loss":  # if this data cannot give that score, better to hear so now
        monitored(validate(), settings.monitor)
    return field_runs.train_and_save(run, trainer, batch_loss, experiment, saved, after_step)


def load_model(path: str | Path, device: str = "cpu", **changes: Any) -> FieldModel:
    """A saved model, whose `predict` works in physical units. Keywords change how it samples."""
    return open_model(Process, path, device, **changes)


if __name__ == "__main__":
    run.section("Training")
    saved = field_runs.checkpoint_from_flags(run)
    if not run.args.predict:  # for which the next cell needs only the checkpoint
        experiment = field_runs.set_up(run, saved)
        process = Process(experiment.settings).to(run.device)
        if saved and run.args.checkpoint:
            field_runs.use_checkpoint(run, process, experiment, saved)
        else:
            process = train(run, process, experiment, saved)
        run.report({"parameters": sum(weight.numel() for weight in process.parameters())})
    run.remark(
        "A checkpoint holds the settings and the data's scales, as well as the weights.",
        "Give its path to --resume with more --steps, or to --checkpoint to skip the training.",
    )

# %% [markdown]
# ## Held-out storms, and new ones
#
# How good are the winds? Each member of the ensemble is one wind that could have made these clouds.
# We score every held-out storm, and read three things first.
#
# - Does the ensemble beat a single best guess? For one guess the CRPS is the mean absolute error,
#   so `crps_over_regression` is below 1 if it does. A calibrated Gaussian ensemble gives 0.71.
# - Is it as unsure as it should be? Then `spread_over_ideal` is near 1, and the ranks lie flat.
# - Does it beat ERA5? A skill above 0 says so. But ERA5 is one of the inputs, so that is a low bar.
#
# `reconstruction_mae_ms` is the error of the members' mean. With only eight members, chance puts it
# about 6% above the regression's. The further scores can wait: they are those of Section 4.5, and
# `docs/field_scores.md` lists them.
#
# New storms, under `--predict`, have no target to score against: their ensembles go to files.

# %% 11. Results
if __name__ == "__main__":
    run.section("Results")
    if saved and run.args.predict:
        predict_to_files(run, Process, saved)
    else:
        report_validation(run, process, experiment, evaluate)
    run.remark(
        "The regression and the ensemble's mean are smooth. Only the samples have gusts.",
        "Give the model to --checkpoint, with --sampling-steps 50. Which way does the widening go?",
    )
    run.finish()
