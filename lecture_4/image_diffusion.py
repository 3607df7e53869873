# %% [markdown]
"""
# A diffusion model of images

For points in a plane we could write the best denoiser down. For images we cannot, so a network must
learn it. We build a small one, a UNet, from its parts. The rest we already have: Lecture 3's loss
trains it in about a minute, and Lecture 3's solvers draw images from it. Last we ask whether those
images are new, and whether they are right. The same script trains on your own images.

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
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cis6270.data import ImageSet, toy_dataset
from cis6270.runner import Count, Run, lecture_parser
from cis6270.training import Trainer
from lecture_3.dsm_loss import MSEDSMLoss
from lecture_3.noise_schedulers import EDMNoiseScheduler
from lecture_3.ode_solvers import SOLVERS
from lecture_3.preconditioning import EDMPreconditioner
from lecture_3.sampling import Recorder, generate
from lecture_4.guidance import classifier_free
from lecture_4.helpers import image_figures as figures
from lecture_4.helpers.classifier import classify, train_classifier
from lecture_4.helpers.image_drawing import checked_and_batched, draw_and_save
from lecture_4.helpers.image_runs import (
    DefaultModel,
    Settings,
    accuracy_is_promised,
    add_model_flags,
    open_model,
    rebuild,
    train_or_load,
)
from lecture_4.helpers.image_search import search_in_parts
from lecture_4.helpers.tracing import shapes_of_the_images

# These three set how long and how fast we train: about a minute, for the default drawings.
STEPS = 1400  # updates of the weights
BATCH = 96  # images in each step
RATE = 8e-3  # the learning rate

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
# number $t = \tfrac14 \log \sigma$. A network makes poor use of one bare number, so we spread $t$
# over sixteen waves, from slow to fast:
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
    """

    def __init__(self, channels: int, classes: int, size: int, width: int) -> None:
        super().__init__()
        # After the stem, halve until the side is 4 or less, and at least twice.
        side = size / 2  # what the stem leaves: 14 by default
        halvings = max(2, math.ceil(math.log2(side / 4)))  # 2 by default: to 7, then to 4
        # Smaller images cost less, and so can have more channels: 32, 48, 64 by default.
        widths = [width, 3 * width // 2] + [2 * width] * (halvings - 1)
        # The channels above and below each halving: [(32, 48), (48, 64)] by default.
        levels = list(pairwise(widths))
        embedding = 4 * width

        self.time = nn.Linear(16, embedding)
        self.label = nn.Embedding(classes + 1, embedding)  # a learned vector for each label
        self.embed = nn.Sequential(nn.SiLU(), nn.Linear(embedding, embedding), nn.SiLU())

        self.stem = nn.Conv2d(channels, width, kernel_size=4, stride=2, padding=1)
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

    def forward(self, x: Tensor, t: Tensor, condition: Tensor | None = None) -> Tensor:
        level = self.time(waves(t).to(x.dtype))  # [B, E] E is the embedding's length
        label = self.label.weight[-1] if condition is None else self.label(condition)  # -1: "any"
        embedding = self.embed(level + label)  # [B, E] for every block

        h = self.stem(pad_to_even(x))  # [B, width, H / 2, W / 2]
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
    network = UNet(channels=1, classes=10, size=28, width=32)
    run.report(shapes_of_the_images(network, drawings.images, torch.zeros(10)))
    run.remark(
        "The side runs 28, 14, 7, 4 and back. Each up makes 4 times the channels, to enlarge.",
        "Build it for size=64, and pass it torch.zeros(10, 1, 64, 64). How many levels are there?",
    )

# %% [markdown]
# ## From a network to a generator
#
# We noise an image as $x = x_0 + \sigma \epsilon$, following EDM (Karras et al., *Elucidating the
# Design Space of Diffusion-Based Generative Models*). Lecture 3's preconditioner turns the network
# $F$ into a denoiser, which estimates $x_0$. Its three factors $c$ depend only on $\sigma$, and
# keep what $F$ reads, and what it must answer, near size 1:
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
# at low noise to 0 at high noise.
#
# A solver then turns the denoiser into a generator. It starts from pure noise, and steps down the
# noise levels, asking it once at each. Ours, "2m-sde", also uses its last answer and adds a little
# fresh noise, and needs only ten steps.
#
# The *scheduler* chooses the noise levels. In training it draws a random $\sigma$ for each image,
# and in sampling it lists the levels that the solver steps down.

# %% 06. The model
SCHEDULER = EDMNoiseScheduler(
    sigma_data=0.8,  # about the size of the drawings' pixels
    # The mean of log sigma in training. EDM has -1.2. Ours is higher, for more practice at high
    # noise, where shape is decided.
    P_mean=0.2,
    sigma_max=30,  # sampling keeps to the levels that training visits: it starts here,
    sigma_min=0.03,  # and its last step is from here
    rho=3,  # 1 spaces the levels evenly, and more crowds them towards low noise. EDM has 7
)


class ImageModel(EDMPreconditioner):
    """The denoiser: call `model(x, sigma, labels)` to estimate x0, or `draw` for images."""

    def __init__(self, settings: Settings) -> None:
        classes = len(settings.classes)
        network = UNet(settings.channels, classes, settings.size, settings.width)
        super().__init__(network, SCHEDULER.sigma_data)
        self.settings = settings
        self.shape = (settings.channels, settings.size, settings.size)  # of one image
        self.any_class = classes  # the label after the last class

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
        clip: float | None = 1.0,  # no pixel is darker than -1 or lighter than 1
        **options: Any,
    ) -> Tensor:
        """One image for each label, on the CPU. `options` go to `generate`."""
        denoiser = classifier_free(self, guidance, null=self.any_class)  # at 1, the model itself
        shape = (len(labels), *self.shape)  # [B, C, H, W]
        options.update(condition=labels, seeds=seeds, clip=clip)
        return generate(denoiser, SCHEDULER, shape, steps, SOLVERS[solver], **options)


if __name__ == "__main__":
    run.section("An untrained denoiser")
    untrained = ImageModel(Settings())
    for sigma in (0.1, 1.0, 10.0):
        noisy = drawings.images + sigma * torch.randn_like(drawings.images)  # [10, 1, 28, 28]
        estimate = untrained(noisy, torch.full([10], sigma))
        error = ((estimate - drawings.images) ** 2).mean().sqrt()
        run.report({f"typical error in a pixel, at sigma = {sigma:g}": error.item()})
    run.remark(
        "F is still near 0, so x is only shrunk. The error never grows much past the pixels' size.",
        "Add sigma = 1000. What does the denoiser answer when x tells it nothing?",
    )

# %% [markdown]
# ## A training batch
#
# Guidance (Section 4.1) needs two denoisers: one that knows the class, and one that does not. One
# network can be both. In training we replace one label in ten by the *null* label, our "any".


# %% 07. A batch, with some labels dropped
def drop_labels(labels: Tensor, uniform: Tensor, share: float, null: int) -> Tensor:
    """A copy of `labels` [B], with `null` wherever the random number `uniform` [B] is < `share`."""
    # BEGIN SOLUTION
    dropped = uniform < share  # [B] true or false
    return torch.where(dropped, null, labels)
    # END SOLUTION


def draw_batch(data: ImageSet, device: torch.device, size: int = BATCH) -> tuple[Tensor, Tensor]:
    """`size` random images [B, C, H, W], and their labels [B] with some dropped."""
    any_class = len(data.classes)
    rows = torch.randint(len(data.images), (size,), device=data.images.device)  # [B] which images
    labels = torch.full_like(rows, any_class) if data.labels is None else data.labels[rows]
    # A tenth is enough to learn "any" from, and takes little away from the classes.
    labels = drop_labels(labels, torch.rand(size, device=rows.device), share=0.1, null=any_class)
    return data.images[rows].to(device), labels.to(device)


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
# ## Training
#
# Each step draws a batch, noises every image to a random level $\sigma$, and asks for it back. This
# is Lecture 3's denoising score matching (DSM) loss, a mean squared error (MSE) whose weight
# $w$ makes every level count alike:
#
# $$\operatorname{mean}\ w(\sigma)\,
# \big(\hat x_0(x_0 + \sigma \epsilon,\ \sigma,\ \text{label}) - x_0\big)^2 .$$
#
# The `Trainer` repeats: find that loss, take its gradient, step the weights. Its optimiser is Muon,
# which evens out the strong and weak directions of each weight matrix's update (see the notes). It
# hands back a moving average of the weights, which is steadier than the last ones.


# %% 08. Training
def prepare(
    settings: Settings, data: ImageSet, device: torch.device, seed: int = 0, precision: str = "auto"
) -> tuple[Trainer, Callable[[], Tensor]]:
    """A trainer of a new model, and a function that gives the loss of a fresh batch.

    The precision "auto" computes in bfloat16 (16 bits) on hardware built for it, else in float32.
    """
    torch.manual_seed(seed)  # for the first weights
    model = ImageModel(settings).to(device)
    trainer = Trainer(model, RATE, seed, precision, replay=True)
    data = data.kept_on(device)
    # This is `model` itself, the denoiser. If several processes train together, it is wrapped so
    # that they share their gradients.
    denoiser = trainer.network
    denoising_loss = MSEDSMLoss(denoiser, SCHEDULER)

    def batch_loss() -> Tensor:
        x0, labels = draw_batch(data, device)  # [B, C, H, W] and [B]
        return denoising_loss(x0, labels)  # it draws sigma and epsilon itself

    return trainer, batch_loss


if __name__ == "__main__":
    run.section("Training")
    # In short: `prepare`, then `trainer.fit(batch_loss, steps)`, and save the model under --out.
    # With --checkpoint it loads a model instead, and `data` is None unless --data names some.
    model, data = train_or_load(run, ImageModel, prepare, STEPS, BATCH)
    run.remark(
        "The loss falls, but stays well above 0: many clean images fit one noisy image.",
        "Train with --steps 200, and see in the next cells what has been learned by then.",
    )

# %% [markdown]
# ## Sampling
#
# We ask for five images of each class, and show a real one above them. Then we watch one being
# made: at each of ten steps, the noisy state $x$, and under it the estimate $\hat x_0$.


# %% 09. Samples, and how one comes about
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
    model.draw([labels[watched].item()], watch=film)
    run.show("denoising", figures.denoising(film.steps))


if __name__ == "__main__":
    run.section("Sampling")
    show_samples(run, model, data)
    run.remark(
        "The first estimate is a blur of the whole class. Shape is settled early, and detail last.",
        "Draw the samples with steps=2, and then with steps=50. Which change can you see?",
    )

# %% [markdown]
# ## Guidance
#
# Guidance starts from the estimate for "any", and moves towards the estimate for the class by a
# scale $s$. At 0 it ignores the class, at 1 it is the plain model, and above 1 it overshoots:
#
# $$\hat x_0^\text{any} + s\,(\hat x_0^\text{class} - \hat x_0^\text{any}).$$


# %% 10. The same noise, more guidance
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


# %% 11. The nearest training image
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

# %% 12. Asking a classifier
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


# %% 13. Loading a model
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
