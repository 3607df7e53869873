# %% [markdown]
"""
# A diffusion model of images

For points in a plane we could write the best denoiser down. For images we cannot, so a network must
learn it. We build a small one, a UNet, from its parts. Lecture 3 gives us the rest: an exact
denoiser to start from, a loss that we fit to pixels, and solvers that draw images. Training takes
half a minute. Last we ask whether the images are new, and whether they are right. The same script
trains on your own images.

In a shape, B is the batch's size, C the number of channels, and H and W the height and the width.

Notes: Section 4.2. Run the cells in order, or

```sh
python lecture_4/image_diffusion.py
python lecture_4/image_diffusion.py --data fashion-mnist --steps 3000
python lecture_4/image_diffusion.py --checkpoint outputs/image_diffusion/model.pt
```
"""

# %% 01. Setup
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cis6270.data import ImageSet, toy_dataset
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import per_item
from cis6270.training import Trainer
from lecture_3.dsm_loss import MSEDSMLoss
from lecture_3.exact_denoiser import Model
from lecture_3.noise_schedulers import EDMNoiseScheduler
from lecture_3.ode_solvers import SOLVERS
from lecture_3.preconditioning import EDMPreconditioner
from lecture_3.sampling import Recorder, generate
from lecture_4.guidance import classifier_free
from lecture_4.helpers import image_figures as figures
from lecture_4.helpers.classifier import classify, train_classifier
from lecture_4.helpers.image_drawing import checked_and_batched, checked_inputs, draw_and_save
from lecture_4.helpers.image_runs import (
    DefaultModel,
    accuracy_is_promised,
    add_model_flags,
    open_model,
    rebuild,
    train_or_load,
)
from lecture_4.helpers.image_search import search_in_parts
from lecture_4.helpers.image_settings import Settings, trainer_for
from lecture_4.helpers.tracing import shapes_of_the_images

STEPS = 1200  # updates of the weights: about half a minute, for the default drawings

if __name__ == "__main__":
    steps = Count(STEPS, "training steps in all")
    samples = Count(200, "images sampled", most=100_000)
    parser = lecture_parser("image_diffusion", "A diffusion model of images", steps, samples)
    add_model_flags(parser)
    run = Run(parser, flags="")

    drawings = ImageSet(*toy_dataset(10), classes=Settings().classes)  # one of each, to try things
    run.introduce()
    run.report({"classes of the drawings": ", ".join(drawings.classes)})
    run.report({"one drawing: channels, height, width": list(drawings.images[0].shape)})
    run.remark(
        "Each drawing has a class, so we shall be able to ask the model for the one we want.",
        'For a quick first look, write flags="--steps 200".',
    )

# %% [markdown]
# ## Telling the network the noise level
#
# One network serves every noise level $\sigma$, so it must be told which it faces. It gets the
# number $t = \tfrac14 \log \sigma$, which is Section 3.5's $c_\text{noise}$. (Outside the UNet, a
# time `t` is $\sigma$ itself.) A network makes poor use of one bare number, so we spread $t$ over
# sixteen waves, from slow to fast:
#
# $$\sin(1.6^i\,t), \qquad \cos(1.6^i\,t), \qquad i = 0, \dots, 7 .$$


# %% 02. The noise level, as waves
def waves(t: Tensor) -> Tensor:
    """Eight sines and eight cosines of each number in t [B]: [B, 16]."""
    # Our t stays between about -1 and 1. There the slowest sine only rises, and the fastest swings
    # up and down eight times.
    frequencies = 1.6 ** torch.arange(8, device=t.device)  # [8] from 1 to 27
    angles = t[:, None] * frequencies  # [B, 8]
    return torch.cat([angles.sin(), angles.cos()], dim=1)


if __name__ == "__main__":
    run.section("The slowest sine and the fastest, at four noise levels")
    sigmas = torch.tensor([0.05, 1.0, 1.2, 20.0])
    code = waves(sigmas.log() / 4)  # [4, 16]
    run.report({"sigma": sigmas, "slowest sine": code[:, 0], "fastest sine": code[:, 7]})
    run.remark(
        "The slow wave says roughly where we are. The fast one tells sigma = 1 from 1.2.",
        "Change 1.2 to 2.55. The fast wave now confuses it with 1: does the slow one?",
    )

# %% [markdown]
# ## One block
#
# The network is built from one kind of block: two 3 x 3 convolutions, which work out a change to
# the block's input $x$. Between them the noise level and the class have their say. Both arrive in
# one vector, the *embedding*, which sets a scale and a shift for each channel:
#
# $$h = \operatorname{conv}_1(\operatorname{silu}(\operatorname{norm}(x))),$$
#
# $$h \leftarrow (1 + \text{scale})\,h + \text{shift}, \qquad
# x \leftarrow x + \operatorname{conv}_2(\operatorname{silu}(h)).$$
#
# Here norm brings each image to mean 0 and variance 1, and silu is a smooth $\max(0, \cdot)$.


# %% 03. A block
class Block(nn.Module):
    """Adds a learned change to images of `width` channels, and keeps their shape."""

    def __init__(self, width: int, embedding: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(1, width)  # one group: all of an image's channels together
        self.modulation = nn.Linear(embedding, 2 * width)  # a scale and a shift for each channel
        self.first = nn.Conv2d(width, width, kernel_size=3, padding=1)
        self.second = nn.Conv2d(width, width, kernel_size=3, padding=1)
        nn.init.zeros_(self.second.weight)  # so that a new block all but passes x through

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        both = self.modulation(embedding)[:, :, None, None]  # [B, 2C, 1, 1] alike for all pixels
        scale, shift = both.chunk(2, dim=1)  # [B, C, 1, 1] each
        h = self.first(F.silu(self.norm(x)))  # [B, C, H, W]
        h = (1 + scale) * h + shift  # the noise level and the class act here
        change = self.second(F.silu(h))  # [B, C, H, W]
        return x + change


if __name__ == "__main__":
    run.section("A new block")
    before = torch.randn(2, 32, 14, 14)
    after = Block(width=32, embedding=128)(before, torch.randn(2, 128))
    run.report({"into the block": list(before.shape), "out of the block": list(after.shape)})
    run.report({"typical input, typical change": [before.std(), (after - before).std().item()]})
    run.remark(
        "A new block changes almost nothing, so even a deep stack of them starts out harmless.",
        "Take out the line with zeros_. How large is the change then?",
    )

# %% [markdown]
# ## Halving and doubling
#
# A 3 x 3 convolution sees only a pixel's neighbours, yet at high noise the network must see the
# whole image to guess its shape. So it halves the image several times, each time by a convolution
# that moves two pixels at once (a *stride* of 2), until a few pixels span it.
#
# To double the image again, it makes four channels for each one that it wants, and lays those four
# out as 2 x 2 pixels: $[4C, H, W] \to [C, 2H, 2W]$.


# %% 04. Doubling an image
def enlarge(x: Tensor, like: Tensor) -> Tensor:
    """Trade every four channels of x for 2 x 2 pixels, and trim to the size of `like`."""
    doubled = F.pixel_shuffle(x, 2)  # [B, 4C, H, W] becomes [B, C, 2H, 2W]
    height, width = like.shape[2:]
    return doubled[:, :, :height, :width]  # 7 was halved to 4, which doubles to 8: one too many


def pad_to_even(x: Tensor) -> Tensor:
    """Add a row of zeros to an odd height, and a column to an odd width."""
    height, width = x.shape[2:]
    return F.pad(x, (0, width % 2, 0, height % 2))  # left, right, top, bottom


if __name__ == "__main__":
    run.section("One pixel of four channels, enlarged")
    pixel = torch.tensor([1, 2, 3, 4]).reshape(1, 4, 1, 1)
    square = enlarge(pixel, like=torch.zeros(1, 1, 2, 2))  # [1, 1, 2, 2]
    run.report({"top row": square[0, 0, 0], "bottom row": square[0, 0, 1]})
    run.remark(
        "No number is made or lost: channels become pixels.",
        "Give the pixel eight channels, 1 to 8. What does square[0, 1] hold?",
    )

# %% [markdown]
# ## The UNet
#
# The way down, the *encoder*, finds the shape and loses the detail. So at each size a copy, called
# a *skip*, goes straight across, to be added on the way up, the *decoder*. Drawn, it is a U:
#
# ```
# 28 x 28   image                                         output
#             \ stem                                head /
# 14 x 14      h ---------------- skip -------------> + decode[0]
#               \ down[0]                     up[0] /
#  7 x 7       encode[0] -------- skip ------> + decode[1]
#                 \ down[1]            up[1] /
#  4 x 4         encode[1] ---------> middle
# ```
#
# The *stem* halves the image at once, so that no block pays for the full size.


# %% 05. The UNet
class UNet(nn.Module):
    """From images [B, C, H, W] of any size, t [B] and labels [B], to images of the same shape.

    The labels 0 to `classes - 1` are classes. The label `classes`, or none at all, means "any".
    With `takes_guess` it reads a second image beside x: a first guess at the clean one (cell 06).
    """

    def __init__(
        self, channels: int, classes: int, size: int, width: int, takes_guess: bool = False
    ) -> None:
        super().__init__()
        # After the stem, halve until the side is 4 or less, and at least twice.
        side = size / 2  # what the stem leaves: 14 by default
        halvings = max(2, math.ceil(math.log2(side / 4)))  # 2 by default: to 7, then to 4
        # Smaller images cost less, and so can have more channels: 24, 36, 48 by default.
        widths = [width, 3 * width // 2] + [2 * width] * (halvings - 1)
        # The channels above and below each halving: [(24, 36), (36, 48)] by default.
        levels = list(pairwise(widths))
        embedding = 4 * width

        self.time = nn.Linear(16, embedding)
        self.label = nn.Embedding(classes + 1, embedding)  # a learned vector for each label
        self.embed = nn.Sequential(nn.SiLU(), nn.Linear(embedding, embedding), nn.SiLU())

        inputs = 2 * channels if takes_guess else channels
        self.stem = nn.Conv2d(inputs, width, kernel_size=4, stride=2, padding=1)
        self.encode = nn.ModuleList(Block(below, embedding) for _, below in levels)
        self.down = nn.ModuleList(
            nn.Conv2d(above, below, kernel_size=3, stride=2, padding=1) for above, below in levels
        )
        self.middle = Block(widths[-1], embedding)
        self.up = nn.ModuleList(
            nn.Conv2d(below, 4 * above, kernel_size=1) for above, below in levels
        )
        self.decode = nn.ModuleList(Block(above, embedding) for above, _ in levels)

        last = nn.Conv2d(width, 4 * channels, kernel_size=3, padding=1)
        nn.init.zeros_(last.weight)  # a new network answers about 0, whatever it is shown
        self.head = nn.Sequential(nn.GroupNorm(1, width), nn.SiLU(), last)
        # The same weights, in the order in memory that convolutions are quickest with.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(
        self, x: Tensor, t: Tensor, condition: Tensor | None = None, guess: Tensor | None = None
    ) -> Tensor:
        level = self.time(waves(t).to(x.dtype))  # [B, E] E is the embedding's length
        label = self.label.weight[-1] if condition is None else self.label(condition)  # -1: "any"
        embedding = self.embed(level + label)  # [B, E] for every block

        inputs = x if guess is None else torch.cat([x, guess], dim=1)  # [B, C or 2C, H, W]
        h = self.stem(pad_to_even(inputs))  # [B, width, H / 2, W / 2]
        skips = []
        for down, block in zip(self.down, self.encode, strict=True):
            skips.append(h)  # keep the detail that halving will lose
            h = down(h)  # half the height and half the width
            h = block(h, embedding)

        h = self.middle(h, embedding)

        for up, block in zip(reversed(self.up), reversed(self.decode), strict=True):
            skip = skips.pop()  # what the encoder saw at the next larger size
            h = enlarge(up(h), like=skip)  # the shape of the skip
            h = block(h + skip, embedding)
        return enlarge(self.head(h), like=x)  # [B, C, H, W]


if __name__ == "__main__":
    run.section("Ten drawings pass through a UNet: batch, channels, height, width")
    network = UNet(channels=1, classes=10, size=28, width=24)
    run.report(shapes_of_the_images(network, drawings.images, torch.zeros(10)))
    run.remark(
        "The side runs 28, 14, 7, 4 and back. Each up makes 4 times the channels, to enlarge.",
        "Build it for size=64, and pass it torch.zeros(10, 1, 64, 64). How many levels are there?",
    )

# %% [markdown]
# ## A first guess, with no training
#
# We noise an image as $x = x_0 + \sigma \epsilon$. Were $x_0$ one Gaussian number, with the mean
# $\mu$ and the variance $v$, Section 3.4 would give us its best denoiser:
#
# $$g = \mu + \frac{v}{v + \sigma^2}\,(x - \mu).$$
#
# It keeps the share of $x - \mu$ that is signal. Pixels cannot be treated one by one like this,
# since they vary together. But a class of images has *principal directions* $u_1, u_2, \dots$:
# patterns of pixels, at right angles to each other, whose amounts in an image are uncorrelated.
# They are the eigenvectors of its covariance, and the eigenvalue $v_i$ is the variance along $u_i$.
# So we use the formula along each direction, with $\mu$ for the class's average image:
#
# $$g = \mu + \sum_i \frac{v_i}{v_i + \sigma^2}\,\big(u_i \cdot (x - \mu)\big)\,u_i .$$
#
# A covariance of all pixels would be huge. So we first find a *basis* of the 128 patterns in which
# images vary most (principal component analysis, PCA), and describe an image by 128 coordinates.
#
# Images are not Gaussian, so $g$ is a blur. But it sees the whole image, and it needs no training.


# %% 06. The exact denoiser of a Gaussian
class GaussianDenoiser(nn.Module):
    """The best guess at x0, if each label's images of D numbers were Gaussian in K directions."""

    basis: Tensor
    means: Tensor
    directions: Tensor
    variances: Tensor

    def __init__(self, D: int, classes: int, K: int = 128) -> None:
        super().__init__()
        K = min(K, D)  # there are only D directions
        # A buffer is saved and moved with the weights, but no optimiser changes it.
        self.register_buffer("basis", torch.zeros(D, K))  # its columns are K patterns of pixels
        # These three have a row for each class, and a last one for "any".
        self.register_buffer("means", torch.zeros(classes + 1, D))  # mu
        self.register_buffer("directions", torch.zeros(classes + 1, K, K))  # a column for each u
        self.register_buffer("variances", torch.zeros(classes + 1, K))  # v

    def fit(self, images: Tensor, labels: Tensor) -> None:
        """Measure the buffers on at least K clean images [N, C, H, W], with their labels [N]."""
        points = images.flatten(1)  # [N, D] an image is a point with D coordinates
        _, _, basis = torch.pca_lowrank(points, q=self.basis.shape[1])  # [D, K]
        self.basis.copy_(basis)
        for label in labels.unique():
            members = points[labels == label]  # [M, D]
            mean = members.mean(dim=0)  # [D]
            coordinates = (members - mean) @ basis  # [M, K]
            covariance = coordinates.T @ coordinates / len(members)  # [K, K]
            variances, directions = torch.linalg.eigh(covariance)  # [K] and [K, K]
            self.means[label] = mean
            self.directions[label] = directions
            self.variances[label] = variances.clamp(min=0)  # rounding can leave one just below 0

    def forward(self, x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        mean = self.means[labels]  # [B, D]
        u = self.directions[labels]  # [B, K, K]
        v = self.variances[labels]  # [B, K]
        coordinates = (x.flatten(1) - mean) @ self.basis  # [B, K] x - mu, in the basis
        along = torch.einsum("bki,bk->bi", u, coordinates)  # [B, K] u_i . (x - mu), for each i
        share = v / (v + sigma[:, None] ** 2)  # [B, K] how much of that is signal
        kept = torch.einsum("bki,bi->bk", u, share.to(u.dtype) * along)  # [B, K] the sum over i
        guess = mean + kept @ self.basis.T  # [B, D] back from the basis to pixels
        return guess.reshape(x.shape)


if __name__ == "__main__":
    run.section("The Gaussian's guess at ten drawings that it has not seen")
    gaussian = GaussianDenoiser(D=28 * 28, classes=10)
    gaussian.fit(*toy_dataset(2000, seed=1))
    for sigma in (0.1, 1.0, 10.0):
        noisy = drawings.images + sigma * torch.randn_like(drawings.images)  # [10, 1, 28, 28]
        guess = gaussian(noisy, torch.full([10], sigma), drawings.labels)
        error = ((guess - drawings.images) ** 2).mean().sqrt()
        run.report({f"the Gaussian's error in a pixel, at sigma = {sigma:g}": error.item()})
    run.remark(
        "At high noise it gives the class's average. At low noise it is worse than x itself, since "
        "128 patterns cannot hold a sharp line.",
        "Fit it with K=400. At which level does that help, and at which not at all?",
    )

# %% [markdown]
# ## From a network to a generator
#
# Lecture 3's preconditioner, from EDM (Karras et al., *Elucidating the Design Space of
# Diffusion-Based Generative Models*), turns the network $F$ into a denoiser, which estimates $x_0$.
# Its three factors $c$ depend only on $\sigma$, and keep what $F$ reads, and what it must answer,
# near size 1:
#
# $$\hat x_0(x, \sigma) = c_\text{skip}\,x +
# c_\text{out}\,F(c_\text{in}\,x,\ \tfrac14 \log \sigma).$$
#
# With $\sigma_\text{data}$ the size of a clean pixel, and $v = \sigma_\text{data}^2 + \sigma^2$,
#
# $$c_\text{skip} = \sigma_\text{data}^2 / v, \qquad
# c_\text{out} = \sigma\,\sigma_\text{data} / \sqrt v, \qquad c_\text{in} = 1 / \sqrt v .$$
#
# So $c_\text{skip}$ (no relation of the UNet's skips) is how much of $x$ we keep. It falls from 1
# at low noise to 0 at high noise. EDM fills the rest with 0, a flat grey. We have something better,
# the guess $g$, which is good just where $x$ is bad. We also show it to the network, which then has
# only to learn what a Gaussian gets wrong:
#
# $$\hat x_0 = c_\text{skip}\,x + (1 - c_\text{skip})\,g +
# c_\text{out}\,F(c_\text{in}\,x,\ g,\ \tfrac14 \log \sigma).$$
#
# What is left to learn is smaller, too. A pixel's size is about 0.8, but $g$ misses it by only 0.4
# or so, and that becomes the $\sigma_\text{data}$ of these factors.
#
# A solver then turns the denoiser into a generator. It starts from pure noise, and steps down the
# noise levels, asking it once at each. Ours, "2m-sde", also uses its last answer and adds a little
# fresh noise, and needs only ten steps.
#
# The *scheduler* chooses the noise levels. In training it draws a random $\sigma$ for each image,
# and in sampling it lists the levels that the solver steps down.

# %% 07. The model
SCHEDULER = EDMNoiseScheduler(
    sigma_data=0.8,  # about the size of the drawings' pixels, for the weights of the loss
    # The mean of log sigma in training. EDM has -1.2. Ours is higher, for more practice at high
    # noise, where shape is decided.
    P_mean=0.2,
    sigma_max=30,  # sampling keeps to the levels that training visits: it starts here,
    sigma_min=0.06,  # and its last step is from here
    rho=3,  # 1 spaces the levels evenly, and more crowds them towards low noise. EDM has 7
)


class ImageModel(EDMPreconditioner):
    """The denoiser: call `model(x, sigma, labels)` to estimate x0, or `draw` for images.

    A `plain` one (the flag --plain) is EDM as Lecture 3 left it, to compare with: it has no guess.
    """

    shared: tuple[str, ...] = ()  # a scheduler's sigma_data need not be ours: it only weighs a loss

    def __init__(self, settings: Settings) -> None:
        classes = len(settings.classes)
        takes_guess = not settings.plain
        network = UNet(settings.channels, classes, settings.size, settings.width, takes_guess)
        super().__init__(network, sigma_data=0.8 if settings.plain else 0.4)
        self.settings = settings
        self.shape = (settings.channels, settings.size, settings.size)  # of one image
        self.any_class = classes  # the label after the last class
        if settings.plain:
            self.scheduler = replace(SCHEDULER, sigma_min=0.03)
        else:
            self.scheduler = SCHEDULER
            self.gaussian = GaussianDenoiser(math.prod(self.shape), classes)

    def forward(self, x: Tensor, t: Tensor, condition: Any = None, **options: Any) -> Tensor:
        """The estimate of x0, for x [B, C, H, W], t [B] (which is sigma) and labels [B] or None."""
        if self.settings.plain:
            return super().forward(x, t, condition, **options)
        labels = checked_inputs(self, x, t, condition)  # [B] with "any" in place of None
        guess = self.gaussian(x, t, labels)  # [B, C, H, W] g
        edm = super().forward(x, t, labels, guess=guess, **options)  # c_skip x + c_out F
        c_skip, _, _, _ = self.coefficients(t)  # [B]
        x0_hat = edm + per_item(1 - c_skip, x) * guess  # [B, C, H, W]
        if self.training:
            return x0_hat  # the loss (cell 09) must see how far a pixel overshoots
        return x0_hat.clamp(-1, 1)  # no pixel is darker than black, or lighter than white

    def labels(self, n: int) -> Tensor:
        """n labels that cycle through the classes; all are "any" if there are no classes."""
        return torch.arange(n) % max(1, len(self.settings.classes))

    # The decorator checks the arguments (`solver` must be in SOLVERS), hands `draw` the labels as
    # tensors on the model's device, a batch at a time, and gathers the images on the CPU.
    @checked_and_batched(SOLVERS)
    def draw(
        self,
        labels: Tensor | Sequence[int],
        steps: int = 10,
        solver: str = "2m-sde",
        guidance: float = 1,
        *,
        seeds: Sequence[int] | None = None,
        clip: float | None = 1.0,  # guidance can push an estimate past -1 or 1
        **options: Any,
    ) -> Tensor:
        """One image for each label, on the CPU. `options` go to `generate`."""
        denoiser = classifier_free(self, guidance, null=self.any_class)  # at 1, the model itself
        shape = (len(labels), *self.shape)  # [B, C, H, W]
        options.update(condition=labels, seeds=seeds, clip=clip)
        return generate(denoiser, self.scheduler, shape, steps, SOLVERS[solver], **options)


if __name__ == "__main__":
    run.section("An untrained denoiser")
    untrained = ImageModel(Settings())
    untrained.gaussian = gaussian  # the one that we fitted in the last cell
    for sigma in (0.1, 1.0, 10.0):
        noisy = drawings.images + sigma * torch.randn_like(drawings.images)  # [10, 1, 28, 28]
        estimate = untrained(noisy, torch.full([10], sigma), drawings.labels)
        error = ((estimate - drawings.images) ** 2).mean().sqrt()
        run.report({f"typical error in a pixel, at sigma = {sigma:g}": error.item()})
    run.remark(
        "F is still near 0. At low noise the blend is as good as x, and at high noise as g.",
        "Add sigma = 1000. What does the denoiser answer when x tells it nothing?",
    )

# %% [markdown]
# ## A training batch
#
# Guidance (Section 4.1) needs two denoisers: one that knows the class, and one that does not. One
# network can be both. In training we replace one label in ten by the *null* label, our "any".
#
# A mirrored photograph is as good as a new one, so --flips mirrors half of the batch. That is not
# the default, since a mirrored digit or spiral is no longer one of the data.


# %% 08. A batch, with some labels dropped
def drop_labels(labels: Tensor, uniform: Tensor, share: float, null: int) -> Tensor:
    """A copy of `labels` [B], with `null` wherever the random number `uniform` [B] is < `share`."""
    # BEGIN SOLUTION
    dropped = uniform < share  # [B] true or false
    return torch.where(dropped, null, labels)
    # END SOLUTION


def draw_batch(
    data: ImageSet, device: torch.device, size: int = Settings.batch_size, flips: bool = False
) -> tuple[Tensor, Tensor]:
    """`size` random images [B, C, H, W], and their labels [B] with some dropped."""
    any_class = len(data.classes)
    rows = torch.randint(len(data.images), (size,), device=data.images.device)  # [B] which images
    labels = torch.full_like(rows, any_class) if data.labels is None else data.labels[rows]
    # A tenth is enough to learn "any" from, and takes little away from the classes.
    labels = drop_labels(labels, torch.rand(size, device=rows.device), share=0.1, null=any_class)
    images = data.images[rows]  # [B, C, H, W]
    if flips:
        mirrored = torch.rand(size, 1, 1, 1, device=rows.device) < 0.5  # true or false for each
        images = torch.where(mirrored, images.flip(dims=[3]), images)  # left becomes right
    return images.to(device), labels.to(device)


if __name__ == "__main__":
    run.section("A batch of 1000")
    _, labels = draw_batch(drawings, torch.device("cpu"), size=1000)
    run.report({"its first labels": " ".join(str(label) for label in labels[:20].tolist())})
    run.report({'share with the label 10, "any"': (labels == 10).float().mean()})
    run.remark(
        "The drawings have the classes 0 to 9. A 10 stands where a label was dropped.",
        "Set share to 0. Which of guidance's two denoisers would then never be trained?",
    )

# %% [markdown]
# ## A loss for pixels
#
# Lecture 3's denoising score matching (DSM) loss noises each image to a random level $\sigma$, asks
# for it back, and averages the squared errors, with a weight $w$ that makes all levels count alike:
#
# $$e = w(\sigma)\,\operatorname{mean\ over\ pixels}\ (\hat x_0 - x_0)^2, \qquad
# L = \operatorname{mean\ over\ images}\ e .$$
#
# We change two things.
#
# **Blacker than black is no error.** To answer $-1$ all over a black background, the network must
# cancel each pixel's noise exactly, and every miss shows as a speck. But we clip its answer
# anyway. So where the truth is $-1$ we accept anything below it, which is an easy target; and
# likewise above $1$. The best answer is still the exact denoiser's (see the notes).
#
# **Each image gets an equal say.** We average $\sqrt e$ in place of $e$, so that the few hardest
# images of a batch do not drown the rest. This one has a price: the best answer is now no longer
# exactly the mean of the clean images that fit $x$.


# %% 09. The loss
def clipped_error(x0_hat: Tensor, x0: Tensor) -> Tensor:
    """x0_hat - x0, but 0 where clipping x0_hat to [-1, 1] would make it right."""
    past_black = (x0 <= -1) & (x0_hat < -1)  # true or false for each pixel
    past_white = (x0 >= 1) & (x0_hat > 1)
    return torch.where(past_black | past_white, 0, x0_hat - x0)


def pixel_loss(x0_hat: Tensor, x0: Tensor, w: Tensor) -> Tensor:
    """One number, from estimates and clean images [B, C, H, W], and the levels' weights w [B]."""
    error = clipped_error(x0_hat, x0)  # [B, C, H, W]
    e = w * (error**2).mean(dim=(1, 2, 3))  # [B] one for each image
    return (e + 1e-4).sqrt().mean()  # the 1e-4 keeps the root's slope finite where e = 0


def image_loss(model: Model, x0: Tensor, labels: Tensor) -> Tensor:
    """Noise the clean images x0 [B, C, H, W], and score the model's estimates of them."""
    sigma = SCHEDULER.sample_time(len(x0), device=x0.device)  # [B] a level for each image
    x = x0 + per_item(sigma, x0) * torch.randn_like(x0)  # [B, C, H, W]
    x0_hat = model(x, sigma, labels)  # [B, C, H, W]
    return pixel_loss(x0_hat, x0, SCHEDULER.loss_weight(sigma))


if __name__ == "__main__":
    run.section("Four pixels")
    truth = torch.tensor([-1.0, -1.0, 0.5, 0.5])  # two black and two grey
    answer = torch.tensor([-1.5, -0.75, -1.5, 0.75])
    run.report({"truth": truth, "answer": answer, "error": clipped_error(answer, truth)})
    run.remark(
        "Only the first is forgiven. The third is as dark, but its truth is grey: it pays in full.",
        "Why not just clip the answer before the loss? Find the third pixel's gradient if we did.",
    )

# %% [markdown]
# ## Training
#
# First we fit the Gaussian, once. Then the `Trainer` repeats: find the loss of a fresh batch, take
# its gradient, step the weights. Its optimiser is Muon, which evens out the strong and weak
# directions of each weight matrix's update (see the notes). It hands back a moving average of the
# weights, which is steadier than the last ones.


# %% 10. Training
def prepare(
    settings: Settings, data: ImageSet, device: torch.device, seed: int = 0, precision: str = "auto"
) -> tuple[Trainer, Callable[[], Tensor]]:
    """A trainer of a new model, and a function that gives the loss of a fresh batch.

    The precision "auto" computes in bfloat16 (16 bits) on hardware built for it, else in float32.
    """
    torch.manual_seed(seed)  # for the first weights
    model = ImageModel(settings)
    if not settings.plain:
        many = settings.images_for_gaussian  # 4,096, or fewer if they are large
        images, labels = draw_batch(data, torch.device("cpu"), many, settings.flips)
        model.gaussian.fit(images, labels)

    trainer = trainer_for(model.to(device), settings, seed, precision)
    # This is `model` itself, the denoiser. If several processes train together, it is wrapped so
    # that they share their gradients.
    denoiser = trainer.network
    loss = MSEDSMLoss(denoiser, SCHEDULER) if settings.plain else partial(image_loss, denoiser)
    data = data.kept_on(device)  # so that a GPU need not wait for each batch

    def batch_loss() -> Tensor:
        x0, labels = draw_batch(data, device, settings.batch_size, settings.flips)
        return loss(x0, labels)  # it draws sigma and epsilon itself

    return trainer, batch_loss


if __name__ == "__main__":
    run.section("Training")
    # In short: `prepare`, then `trainer.fit(batch_loss, steps)`, and save the model under --out.
    # With --checkpoint it loads a model instead, and `data` is None unless --data names some.
    model, data = train_or_load(run, ImageModel, prepare, STEPS)
    run.remark(
        "The loss falls, but stays well above 0: many clean images fit one noisy image.",
        "Train with --plain, which has no guess and Lecture 3's loss. Look at its backgrounds.",
    )

# %% [markdown]
# ## Sampling
#
# We ask for five images of each class, and show a real one above them. Then we watch one being
# made: at each of ten steps, the noisy state $x$, the Gaussian's guess $g$, and the estimate
# $\hat x_0$. A film shows the state and the estimate for every class.


# %% 11. Samples, and how one comes about
def first_labels(model: ImageModel) -> Tensor:
    """One label for each class, up to ten. A model without classes gets "any" ten times."""
    classes = len(model.settings.classes)
    return model.labels(min(classes, 10) if classes else 10)


def show_samples(run: Run, model: ImageModel, data: ImageSet | None = None) -> None:
    labels = first_labels(model)
    images = model.draw(labels.repeat(5), guidance=run.args.guidance)
    run.show("samples", figures.samples(images, rows=5, classes=model.settings.classes, data=data))

    film = Recorder(num_steps=10, frames=10)  # it keeps what the solver saw at each step
    watched = max(0, len(labels) - 2)  # in the drawings, the face: it has a shape and details
    label = labels[watched].item()
    model.draw([label], watch=film)
    run.show("denoising", figures.denoising(film.steps, model, label))


if __name__ == "__main__":
    run.section("Sampling")
    show_samples(run, model, data)
    film = Recorder(num_steps=20, frames=20)  # more steps than we need, for a smoother film
    drawn = model.draw(first_labels(model), steps=20, watch=film)  # [classes, C, H, W]
    run.show("film", figures.film(film.steps, drawn, model.settings.classes))
    run.remark(
        "At first the estimate is the Gaussian's blur. The network sharpens it as the noise falls.",
        "Draw the samples with steps=2, and then with steps=50. Which change can you see?",
    )

# %% [markdown]
# ## Guidance
#
# Guidance starts from the estimate for "any", and moves towards the estimate for the class by a
# scale $s$. At 0 it ignores the class, at 1 it is the plain model, and above 1 it overshoots:
#
# $$\hat x_0^\text{any} + s\,(\hat x_0^\text{class} - \hat x_0^\text{any}).$$


# %% 12. The same noise, more guidance
def show_guidance(run: Run, model: ImageModel) -> None:
    labels = first_labels(model)[::4].repeat_interleave(4)  # four each, so that variety shows
    first_seed = 1000 * run.args.seed  # so that two values of --seed share no image
    seeds = range(first_seed, first_seed + len(labels))  # each column keeps its own noise
    by_scale = {s: model.draw(labels, guidance=s, seeds=seeds) for s in (0, 1, 2, 4)}
    asked = [model.settings.classes[label] for label in labels.tolist()]
    run.show("guidance", figures.guidance(by_scale, asked))


if __name__ == "__main__":
    run.section("Guidance")
    if model.settings.classes:
        show_guidance(run, model)
    else:
        run.report({"guidance": "skipped: these images have no classes"})
    run.remark(
        "At scale 0 the noise picks the shape. At 1 the label does. Above 1, strokes grow bold.",
        "Add the scale 10. Is more guidance always better?",
    )

# %% [markdown]
# ## Is it new?
#
# A model could get a low loss by learning its training images by heart. So we find each sample's
# nearest training image, by the *Euclidean distance*: the root of the summed squared gaps between
# their pixels. A copy lies at 0. A new image lies about as far off as a real one does from the
# other real ones.


# %% 13. The nearest training image
def nearest_neighbours(queries: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
    """For each of `queries` [B, ...]: the Euclidean distance to its nearest image, and which.

    `images` is [N, ...]. Both results are [B], and the second holds row numbers of `images`.
    """
    # BEGIN SOLUTION
    table = torch.cdist(queries.flatten(1), images.flatten(1))  # [B, N] each query to each image
    distances, rows = table.min(dim=1)  # [B] each
    return distances, rows
    # END SOLUTION


def look_for_copies(run: Run, images: Tensor, real: Tensor) -> None:
    # A hundred are enough for a median.
    distances, rows = search_in_parts(nearest_neighbours, images[:100], real)
    run.report({"distance to training set: samples": distances.median()})
    if len(real) > 1:
        n = min(100, math.ceil(len(real) / 10))  # these stand in for unseen real images
        between_real, _ = search_in_parts(nearest_neighbours, real[:n], real[n:])
        run.report({"distance to training set: real images": between_real.median()})
    run.show("nearest", figures.nearest(images[:10], real[rows[:10]]))


if __name__ == "__main__":
    run.section("Is it new?")
    images, labels = draw_and_save(run, model)  # as many as --samples asks for
    if data is None:
        run.report({"comparison with real images": "skipped: give --data"})
    else:
        look_for_copies(run, images, data.images)
    run.remark(
        "Copies would lie much nearer to the training set than real images do.",
        "Train with --data on a folder of twenty images. Do the samples become copies?",
    )

# %% [markdown]
# ## Is it right?
#
# Noise would be new too. So we also train a small classifier, on real images only, and show it our
# samples. It should name the class that we asked for.

# %% 14. Asking a classifier
if __name__ == "__main__":
    run.section("Is it right?")
    if data is None or data.labels is None:
        run.report({"comparison with real classes": "skipped: it needs --data with labels"})
    else:
        classifier = train_classifier(data.images, data.labels, steps=20 if run.trial else 200)
        named = classify(classifier, images)  # [N] the class that it sees in each sample
        accuracy = (named == labels).float().mean()
        promised = accuracy_is_promised(run, model.settings)  # we vouch for the default model
        run.require("class_accuracy", accuracy, least=0.9, when=promised)
    run.remark(
        "Among ten classes, a model that ignored its labels would score 0.1.",
        "Run with --guidance 0, and with --guidance 2. What does the classifier say?",
    )

# %% [markdown]
# ## Using the model elsewhere
#
# Training saved `model.pt`, a *checkpoint*: the weights, and the `Settings` from which to rebuild
# the network. Your own code can load it in one line. Lecture 5 starts from this model too.


# %% 15. Loading a model
def load_model(path: str | Path, device: torch.device | str = "cpu") -> ImageModel:
    """The averaged model of a checkpoint, ready to `draw`."""
    checkpoint = open_model(path)
    return rebuild(ImageModel, checkpoint).to(device)


def shared_model(run: Run) -> ImageModel:
    """For later scripts: the model of --checkpoint, or the default one, trained once and cached."""
    return DefaultModel(prepare, STEPS).fetch(run, ImageModel)


if __name__ == "__main__":
    run.section("What rebuilds this model")
    settings = model.settings
    run.report({"size, channels, width": [settings.size, settings.channels, settings.width]})
    run.report({"classes": len(settings.classes)})
    run.remark(
        "The checkpoint holds these beside the weights, so loading it takes no flags.",
        'After a default run, try load_model("outputs/image_diffusion/model.pt").draw([3, 3, 7]).',
    )
    run.finish()
