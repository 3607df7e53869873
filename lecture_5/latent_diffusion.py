# %% [markdown]
"""
# Latent diffusion, with a transformer

Most of an image's numbers are detail that a decoder can supply. So compress first, and run the
diffusion on the few numbers that are left, called *latents*. In place of the UNet we build a
**diffusion transformer**, or DiT. This is the recipe of today's large image models, in miniature.

Notes: Section 5.5. Run the cells in order, or

```sh
python lecture_5/latent_diffusion.py
python lecture_5/latent_diffusion.py --model outputs/latent_diffusion/model.pt
```
"""

# %% 01. Setup
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cis6270.checkpoints import Checkpoint
from cis6270.data import ImageSet, image_source
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import in_parts
from lecture_3.dsm_loss import MSEDSMLoss
from lecture_3.exact_denoiser import Model
from lecture_3.noise_schedulers import EDMNoiseScheduler
from lecture_3.ode_solvers import dpm_solver_2m_sde
from lecture_3.preconditioning import EDMPreconditioner
from lecture_3.sampling import generate
from lecture_4.conditional_unet import sinusoidal_embedding, softmax_attention
from lecture_4.helpers.image_settings import Settings, trainer_for
from lecture_4.helpers.saved_models import add_model_flag, rebuild_model, take_folder
from lecture_5.helpers.comparison import Comparison, sheet_of_rows, show_saved
from lecture_5.helpers.generators import ImageGenerator
from lecture_5.helpers.latent_settings import LatentSettings, saved_latent_settings
from lecture_5.helpers.training_data import add_data_flag, check_data_flag

NextBatch = Callable[[], tuple[Tensor, Tensor]]  # each call draws training data, and its labels

if __name__ == "__main__":
    # Imported here, so that a script that borrows the transformer does not load the image model.
    from lecture_4.helpers.image_runs import add_checkpoint_flag
    from lecture_4.image_diffusion import draw_batch, shared_model
    from lecture_5.fid import yardstick

    steps = Count(1200, "training steps of the autoencoder, and of the transformer")
    samples = Count(500, "images scored", most=100_000, least=2)
    parser = lecture_parser("latent_diffusion", "Diffusion in a latent space", steps, samples)
    add_checkpoint_flag(parser)
    add_model_flag(parser)
    add_data_flag(parser)
    run = Run(parser, flags="")
    check_data_flag(run)
    take_folder(run, "latent_diffusion")
    run.introduce()
    run.remark(
        "We build the parts one at a time. Nothing is trained until the last cell.",
        'For a quick look, write flags="--steps 20" in this cell and run it again.',
    )

# %% [markdown]
# ## What does compression cost?
#
# An **autoencoder** squeezes an image $x$ into $m$ numbers, and rebuilds it from them as $\hat x$.
# If both halves are linear, the best one is known: principal component analysis (PCA). The
# eigenvectors of the data's covariance are directions, and each eigenvalue $\nu_i$ is the
# data's variance along one. Keep the $m$ directions of most variance, and the rest is the error:
#
# $$E\,\|x - \hat x\|^2 = \sum_{i > m} \nu_i, \qquad \nu_1 \ge \nu_2 \ge \dots$$


# %% 02. A linear autoencoder
def linear_autoencoder(x: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """The rows of x [N, D] rebuilt from m numbers each, and the sum of discarded eigenvalues."""
    mean = x.mean(dim=0)  # [D]
    centred = x - mean  # [N, D]
    covariance = centred.T @ centred / len(x)  # [D, D]
    variances, directions = torch.linalg.eigh(covariance)  # [D] and [D, D], the smallest first
    discarded = max(0, len(variances) - m)  # how many directions we give up
    kept = directions[:, discarded:]  # [D, m]
    latents = centred @ kept  # [N, m] encode
    rebuilt = mean + latents @ kept.T  # [N, D] decode
    return rebuilt, variances[:discarded].sum()


if __name__ == "__main__":
    run.section("Synthetic drawings: 784 pixels in 64 numbers")
    drawings = image_source(None, 28, limit=2000).images  # [2000, 1, 28, 28]
    pixels = drawings.flatten(1).double()  # [2000, 784]
    projected, lost_variance = linear_autoencoder(pixels, m=64)
    error = ((projected - pixels) ** 2).mean()
    run.check("squared error for each pixel", error, lost_variance / 784, tolerance=1e-9)
    run.remark(
        "The eigenvalues foretell the error exactly. No linear code of 64 numbers does better.",
        "Keep m=16 numbers, and then m=256. How many does it take to halve the error?",
    )

# %% [markdown]
# ## A learned autoencoder
#
# A network can do better with the same 64 numbers. We pad $28 \times 28$ pixels to $32 \times 32$,
# and three convolutions of stride 2 halve that to a grid of $4 \times 4$ places, with 4 numbers at
# each. The decoder doubles the grid three times.
#
# A transformer reads a list, so we cut the grid into *patches* of $2 \times 2$ places. The numbers
# of one patch are a **token**, and from here on an image is a list of $N = 4$ tokens of $C = 16$
# numbers. Fewer tokens cost less, which pays for a wider transformer and larger batches.
#
# Both halves are trained together, on the error of the rebuilt image. We measure it by Lecture 4's
# `pixel_loss`, for which blacker than black is no error. So the decoder need not hit -1 exactly,
# and once its answer is clipped the background is a clean black.


# %% 03. The autoencoder
class Autoencoder(nn.Module):
    def __init__(self, channels: int, width: int = 24, patch: int = 2) -> None:
        super().__init__()
        self.patch = patch
        # The shapes are for an image of 32 x 32, and the usual width. SiLU is a smooth ReLU.
        self.encoder = nn.Sequential(
            nn.Conv2d(channels, width, kernel_size=4, stride=2, padding=1),  # [B, 24, 16, 16]
            nn.SiLU(),
            nn.Conv2d(width, 2 * width, kernel_size=4, stride=2, padding=1),  # [B, 48, 8, 8]
            nn.SiLU(),
            nn.Conv2d(2 * width, 4 * width, kernel_size=4, stride=2, padding=1),  # [B, 96, 4, 4]
            nn.SiLU(),
            nn.Conv2d(4 * width, 4, kernel_size=3, padding=1),  # [B, 4, 4, 4]
        )
        self.decoder = nn.Sequential(
            nn.Conv2d(4, 4 * width, kernel_size=3, padding=1),  # [B, 96, 4, 4]
            nn.SiLU(),
            nn.Conv2d(4 * width, 4 * width, kernel_size=3, padding=1),  # [B, 96, 4, 4]
            nn.SiLU(),
            nn.ConvTranspose2d(4 * width, 2 * width, 4, stride=2, padding=1),  # [B, 48, 8, 8]
            nn.SiLU(),
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1),  # [B, 24, 16, 16]
            nn.SiLU(),
            nn.Conv2d(width, 4 * channels, kernel_size=3, padding=1),  # [B, 4 channels, 16, 16]
            nn.PixelShuffle(2),  # [B, channels, 32, 32] four channels become 2 x 2 pixels
        )
        # The same numbers, laid out in memory in the order that makes convolutions quicker.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def patches_across(self, size: int) -> int:
        """How many tokens span a side of `size` pixels. Three halvings make a place 8 wide."""
        return math.ceil(size / (8 * self.patch))

    def encode(self, images: Tensor) -> Tensor:
        """Tokens [B, N, C] of square images, whose side is padded to a whole number of patches."""
        size = images.shape[-1]
        side = self.patches_across(size)  # 2 for the drawings
        extra = 8 * self.patch * side - size
        padded = F.pad(images, (0, extra, 0, extra), value=-1)  # black, to the right and below
        grid = self.encoder(padded)  # [B, 4, patch side, patch side]
        patches = F.pixel_unshuffle(grid, self.patch)  # [B, C, side, side] places become channels
        listed = patches.flatten(2)  # [B, C, N] row after row
        return listed.transpose(1, 2)  # [B, N, C]

    def decode(self, tokens: Tensor, size: int) -> Tensor:
        """Images of size x size pixels, from their tokens [B, N, C]. They are not yet clipped."""
        side = self.patches_across(size)
        listed = tokens.transpose(1, 2)  # [B, C, N]
        patches = listed.unflatten(2, (side, side))  # [B, C, side, side]
        grid = F.pixel_shuffle(patches, self.patch)  # [B, 4, patch side, patch side]
        padded = self.decoder(grid)  # [B, channels, H, W] with the padding still on
        return padded[:, :, :size, :size]

    def forward(self, images: Tensor) -> Tensor:
        """The images, rebuilt from their latents."""
        latents = self.encode(images)  # [B, N, C]
        if self.training:
            # Sampled latents will be a little off. Noise of a tenth of their size teaches the
            # decoder to forgive that.
            latents = latents + 0.1 * latents.std() * torch.randn_like(latents)
        return self.decode(latents, images.shape[-1])


def train_autoencoder(run: Run, network: Autoencoder, next_batch: NextBatch) -> Autoencoder:
    """The autoencoder, trained. It is in evaluation mode, so it adds no noise to its latents."""
    from lecture_4.image_diffusion import pixel_loss  # here, for the same reason as in cell 01

    # Lecture 4's trainer. Below, `trainer.network` is our network.
    trainer = trainer_for(network.to(run.device), Settings(lr=1e-2), run.args.seed, "auto")

    def batch_loss() -> Tensor:
        images, _ = next_batch()  # [B, channels, H, W]; an autoencoder needs no labels
        rebuilt = trainer.network(images)  # [B, channels, H, W]
        equal_weights = images.new_ones(len(images))  # [B] there are no noise levels to weigh
        return pixel_loss(rebuilt, images, equal_weights)

    # `fit` takes an optimiser step on each batch_loss(). It returns a frozen copy of the network,
    # in evaluation mode, whose weights are an average over the recent steps.
    return trainer.fit(batch_loss, run.args.steps, run.args.quiet)


if __name__ == "__main__":
    run.section("Through an untrained autoencoder")
    untrained = Autoencoder(channels=1).requires_grad_(False)
    raw = untrained.encode(drawings[:32])  # [32, 4, 16]
    run.report({"shape of the latents": list(raw.shape)})
    run.report({"shape of the decoded images": list(untrained.decode(raw, 28).shape)})
    run.remark(
        "An image is now 4 tokens of 16 numbers: 64 numbers, in place of 784.",
        "Encode torch.zeros(1, 1, 64, 64). How many tokens does a larger image get?",
    )

# %% [markdown]
# ## How large is a latent?
#
# Nothing in the loss decides: double the encoder's output, halve the decoder's input, and the
# images come back the same. But a noise level only means something beside the size of the data.
# So we standardise each of a token's $C$ numbers, its *channels*, to mean 0 and deviation 1:
#
# $$\zeta_0 = (\text{latents} - \text{shift}) / \text{scale}.$$


# %% 04. Standard latents
def latent_scaling(latents: Tensor) -> tuple[Tensor, Tensor]:
    """(shift, scale), each [C], so that (latents - shift) / scale is standard in each channel.

    `latents` is [B, N, C]. Pool images and tokens, and use torch's default, unbiased, `std`.
    """
    # BEGIN SOLUTION
    shift = latents.mean(dim=(0, 1))  # [C] over all images and all tokens
    scale = latents.std(dim=(0, 1))  # [C]
    return shift, scale
    # END SOLUTION


if __name__ == "__main__":
    run.section("The untrained encoder's first four channels")
    raw_shift, raw_scale = latent_scaling(raw)  # [16] each
    standard = (raw - raw_shift) / raw_scale  # [32, 4, 16]
    _, new_scale = latent_scaling(standard)
    run.report({"scale of the raw latents": raw_scale[:4]})
    run.report({"scale once standardised": new_scale[:4]})
    run.remark(
        "These raw latents are so small that noise of sigma = 0.1 would already drown them.",
        "Multiply raw by 1000 first. Does `standard` change?",
    )

# %% [markdown]
# ## Attention
#
# How does one token learn about the others? Each offers a *key* $k$ and a *value* $v$, and asks
# with a *query* $q$; each is $d$ numbers. A token receives an average of all the values, weighted
# by how well their keys match its query:
#
# $$\text{attention}(q, k, v) = \operatorname{softmax}\big(q\,k^\top / \sqrt d\big)\ v .$$
#
# The softmax makes each token's weights positive, with a sum of 1, and $\sqrt d$ keeps the matches
# from growing with $d$. We run four attentions side by side, called *heads*, each on a quarter of
# the channels, so that a token can look for four things at once.
#
# Inside the transformer a token is widened from the latents' $C = 16$ channels to 96, its `width`.

# %% 05. Attention, in four heads
HEADS = 4


def split_heads(x: Tensor) -> Tensor:
    """Share out the channels of tokens [B, N, width] among the heads, d = width / HEADS to each."""
    B, N, width = x.shape
    x = x.reshape(B, N, HEADS, width // HEADS)  # [B, N, HEADS, d]
    return x.transpose(1, 2)  # [B, HEADS, N, d] each head has its own list of tokens


def join_heads(x: Tensor) -> Tensor:
    """Undo `split_heads`."""
    x = x.transpose(1, 2)  # [B, N, HEADS, d]
    return x.flatten(2)  # [B, N, width]


if __name__ == "__main__":
    run.section("Attention among 16 tokens of 64 channels")
    queries, keys, values = (split_heads(torch.randn(2, 16, 64)) for _ in range(3))
    run.report({"shape of the queries, in heads": list(queries.shape)})
    plain = softmax_attention(queries, keys, values)  # [2, HEADS, 16, 16] Lecture 4's, in each head
    fused = F.scaled_dot_product_attention(queries, keys, values)
    run.check("plain attention against torch's", (plain - fused).abs().max(), 0.0, tolerance=1e-5)
    run.remark(
        "torch has the same formula as one quick function, which we use from here on.",
        "Multiply the queries by 0, and print plain[0, 0]. What does every token receive?",
    )

# %% [markdown]
# ## A branch that hears the noise level
#
# A transformer's block adds two *branches* to the tokens, one after the other: attention, and
# then a multilayer perceptron (MLP) that works on each token alone. Each branch reads its tokens
# through layer normalisation, LN, which gives each token's channels mean 0 and variance 1.
#
# A denoiser must also know the noise level and the class. They set a shift, a scale and a gate for
# each branch. The tokens $H$, which are `x` in code, become
#
# $$H + \text{gate} \cdot
# \text{branch}\big((1 + \text{scale})\,\text{LN}(H) + \text{shift}\big).$$
#
# All three start at zero, so a new block changes nothing, and fades in as its gates learn. This is
# DiT's **adaLN-Zero**: adaptive layer normalisation, starting from zero.


# %% 06. adaLN-Zero
def gated_branch(
    x: Tensor, branch: Callable[[Tensor], Tensor], shift: Tensor, scale: Tensor, gate: Tensor
) -> Tensor:
    """The formula above for tokens x [B, N, width]; shift, scale and gate are [B, 1, width].

    LN is `F.layer_norm` over the last dimension, with its default eps and no weights of its own.
    """
    # BEGIN SOLUTION
    channels = x.shape[-1]
    normalised = F.layer_norm(x, [channels])  # [B, N, width]
    modulated = (1 + scale) * normalised + shift  # [B, N, width]
    return x + gate * branch(modulated)
    # END SOLUTION


if __name__ == "__main__":
    run.section("One token through a branch that changes nothing, with no shift or scale")
    token = torch.tensor([[[10.0, 30.0]]])  # [1, 1, 2] LN makes it (-1, 1)
    nothing = torch.zeros(1, 1, 2)
    for opening in (0.0, 0.5):
        passed = gated_branch(token, nn.Identity(), nothing, nothing, gate=nothing + opening)
        run.report({f"gate = {opening}": passed[0, 0]})
    run.remark(
        "The branch sees only the normalised token, and the gate says how much of it to add.",
        "Make the token (100, 300). Is more added to it?",
    )

# %% [markdown]
# ## The whole block
#
# A block has four layers, and is given the tokens and an *embedding*: one vector for each item,
# which holds its noise level and its class.
#
# - `modulation` turns the embedding, just as it is, into six controls of `width` numbers each,
#   laid end to end: the attention's shift, scale and gate, and then the MLP's, in the same order.
#   All the tokens of an item share its controls.
# - `qkv` begins the attention branch. It turns each token into its query, its key and its value,
#   `width` numbers each, laid end to end in that order. Each of the three is shared out among the
#   heads as `split_heads` does, and in each head every token attends to all of its item's tokens.
# - `out` ends the attention branch: it mixes the channels, once the heads are joined again.
# - `mlp` is the whole of the second branch.
#
# Each branch is added by the formula of the last cell: first attention, and then the MLP, which
# reads the tokens as attention has left them.


# %% 07. A transformer's block
class TransformerBlock(nn.Module):
    """Attention and then an MLP, on tokens of `width` channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)  # a query, a key and a value for each token
        self.out = nn.Linear(width, width)  # mixes what the heads have found
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width),
            nn.SiLU(),
            nn.Linear(2 * width, width),
        )
        self.modulation = nn.Linear(width, 6 * width)  # shift, scale and gate, for two branches
        nn.init.zeros_(self.modulation.weight)  # the "Zero" of adaLN-Zero
        nn.init.zeros_(self.modulation.bias)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        """New tokens [B, N, width], as above, from tokens x [B, N, width] and embedding [B, width].

        `width` is any multiple of HEADS. Use the functions of the last two cells as you like.
        """
        # BEGIN SOLUTION
        controls = self.modulation(embedding)  # [B, 6 width]
        controls = controls.unsqueeze(1)  # [B, 1, 6 width] the same for all of an item's tokens
        # Three for each branch, all [B, 1, width].
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = controls.chunk(6, dim=2)

        def attend(tokens: Tensor) -> Tensor:
            """What each of the tokens [B, N, width] gathers from them all."""
            q, k, v = self.qkv(tokens).chunk(3, dim=2)  # [B, N, width] each
            q = split_heads(q)  # [B, HEADS, N, d]
            k = split_heads(k)  # [B, HEADS, N, d]
            v = split_heads(v)  # [B, HEADS, N, d]
            gathered = F.scaled_dot_product_attention(q, k, v)  # [B, HEADS, N, d]
            joined = join_heads(gathered)  # [B, N, width]
            return self.out(joined)

        attended = gated_branch(x, attend, shift, scale, gate)  # [B, N, width]
        return gated_branch(attended, self.mlp, mlp_shift, mlp_scale, mlp_gate)
        # END SOLUTION


if __name__ == "__main__":
    run.section("A new block")
    before = torch.randn(2, 16, 64)
    new_block = TransformerBlock(64)
    after = new_block(before, embedding=torch.randn(2, 64))
    run.check("largest change", (after - before).abs().max(), 0.0, tolerance=0)
    run.remark(
        "Its gates are shut, so a new block hands its tokens on exactly as they came.",
        "Run after.sum().backward(). Which of the block's layers gets a gradient that is not 0?",
    )

# %% [markdown]
# ## The diffusion transformer
#
# The whole network widens each token, passes the tokens through a few blocks, and narrows them
# again. Attention takes no notice of the tokens' order, so we first add to each token a learned
# vector that says where it stands.
#
# The network is told the noise level $\sigma$ as a *time*, $t = \log(\sigma) / 4$, which lies
# between about -1 and 1. As in Lecture 4, we describe $t$ by *waves*: its sines and cosines at 16
# frequencies. Those and the class become one vector, the *embedding*, which every block is given.


# %% 08. The transformer
class Transformer(nn.Module):
    """From N = `tokens` tokens of C = `channels` numbers, and a time, to as many new ones."""

    def __init__(
        self, tokens: int, channels: int, classes: int = 0, width: int = 64, depth: int = 3
    ):
        super().__init__()
        self.read = nn.Linear(channels, width)
        self.write = nn.Linear(width, channels)
        # About as large as a token that has just been read, so that neither drowns the other.
        self.position = nn.Parameter(0.5 * torch.randn(tokens, width))
        self.time = nn.Linear(32, width)
        self.label = nn.Embedding(classes + 1, width)  # a row for each class, and a last for "any"
        self.blocks = nn.ModuleList(TransformerBlock(width) for _ in range(depth))

    def forward(self, x: Tensor, t: Tensor, condition: Tensor | None = None) -> Tensor:
        """New tokens [B, N, C], for tokens x [B, N, C], times t [B] and labels `condition` [B].

        Labels run from 0 to `classes` - 1. The next number, or no labels, means "any class".
        """
        # Over so short a range of t the slow waves would hardly move, so we stretch it ten times.
        waves = sinusoidal_embedding(10 * t, 32)  # [B, 32] sines and cosines of the time
        any_class = self.label.weight[-1]  # [width]
        label = any_class if condition is None else self.label(condition)  # [B, width]
        embedding = F.silu(self.time(waves) + label)  # [B, width]

        h = self.read(x) + self.position  # [B, N, width]
        for block in self.blocks:
            h = block(h, embedding)  # [B, N, width]
        return self.write(h)  # [B, N, C]


if __name__ == "__main__":
    run.section("A transformer for our latents")
    dit = Transformer(tokens=4, channels=16, classes=10, width=96)
    answer = dit(standard, t=torch.zeros(len(standard)))
    run.report({"shape of its output": list(answer.shape)})
    run.report({"its parameters": sum(weight.numel() for weight in dit.parameters())})
    run.remark(
        "Tokens go in, and tokens of the same shape come out, as a denoiser's must.",
        "Double the depth to 6, or the width to 192. Which adds more parameters?",
    )

# %% [markdown]
# ## Diffusion on the latents
#
# Three pieces of Lecture 3 do the rest, and none minds that the data is tokens and not pixels.
#
# - The *preconditioner* makes the transformer a denoiser. It scales the noisy latents to size 1,
#   and turns $\sigma$ into $t$. Its estimate of the clean latents is a weighted sum of the noisy
#   ones and the transformer's output, with weights that depend on $\sigma$.
# - The *loss*, `MSEDSMLoss`, draws a noise level, adds that much noise, and takes the weighted mean
#   squared error (MSE) of the estimate. That is denoising score matching (DSM).
# - `generate` steps from pure noise down to samples, by a rule called a *solver*.
#
# The noisy latents are $\zeta_0 + \sigma \epsilon$ (in code $\zeta_0$ is `z`). That path is
# called EDM, after the paper *Elucidating the Design Space of Diffusion-Based Generative Models*,
# and a *scheduler* holds its noise levels.

# %% 09. Training and sampling
# sigma_data is the standard deviation of the clean data, which for standard latents is 1.
# Training draws log sigma from a normal of mean P_mean, so at 0 its levels centre on 1 too.
# Sampling keeps to the levels that training visits, from sigma_max down to sigma_min: the decoder
# has learned to forgive more noise than that. As in Lecture 4, rho sets their spacing.
LATENT_SCHEDULER = EDMNoiseScheduler(sigma_min=0.05, sigma_max=20, rho=5, sigma_data=1, P_mean=0)


def train_denoiser(run: Run, transformer: Transformer, next_batch: NextBatch) -> Model:
    """Make the transformer a denoiser of the standard latents that `next_batch` draws."""
    denoiser = EDMPreconditioner(transformer, LATENT_SCHEDULER.sigma_data).to(run.device)
    trainer = trainer_for(denoiser, Settings(lr=7e-3), run.args.seed, "auto")
    loss = MSEDSMLoss(trainer.network, LATENT_SCHEDULER)

    def batch_loss() -> Tensor:
        z, labels = next_batch()  # [B, N, C] and [B]
        return loss(z, labels)  # it adds noise to z, and scores the denoiser's estimate of z

    return trainer.fit(batch_loss, run.args.steps, run.args.quiet)


def draw_latents(denoiser: Model, shape: tuple[int, ...], labels: Tensor) -> Tensor:
    """Standard latents of this shape, (N, C), for each of the `labels` [B]."""
    return generate(
        denoiser,
        LATENT_SCHEDULER,
        (len(labels), *shape),
        num_steps=10,  # as many as Lecture 4's model takes, and with the same solver
        solver=dpm_solver_2m_sde,  # it refines each estimate with the last, and adds fresh noise
        condition=labels,
        device=labels.device,
    )


if __name__ == "__main__":
    run.section("Sampling with the untrained transformer")
    beginner = EDMPreconditioner(dit, LATENT_SCHEDULER.sigma_data)
    sampled = draw_latents(beginner, (4, 16), labels=torch.tensor([3, 7]))
    run.report({"shape of the sampled latents": list(sampled.shape)})
    run.remark(
        "All ten steps work on 64 numbers for each image. No pixel appears until we decode.",
        "Print untrained.decode(sampled, 28).shape: that is the whole way from noise to images.",
    )

# %% [markdown]
# ## Samples, and their cost
#
# Now the whole recipe, on the data of Lecture 4's model, which diffuses pixels and is the rival.
#
# We score each by Section 5.1's *distance*: a fixed network, `edges`, turns images into features,
# and we compare those of generated images with those of real ones. `yardstick` sets that up. Lower
# is better, and real images themselves set the floor.
#
# We also score real images that have been encoded and decoded. They show what the autoencoder alone
# costs: a perfect diffusion of the latents would score about the same.
#
# The autoencoder, the transformer and the latents' scaling are saved together as `model.pt`.
# `load_model` reads them back, and so does `--model`.


# %% 10. Against pixel diffusion
def rebuild(coder: Autoencoder, images: Tensor, device: torch.device) -> Tensor:
    """The images, encoded, decoded and clipped, 500 at a time."""
    rebuilt = in_parts(lambda part: coder(part.to(device)), images, 500)
    return rebuilt.clamp(-1, 1)


class LatentModel(ImageGenerator):
    """The whole way from noise to images. Its base class adds `draw(labels)` and `save`."""

    kind = "latent_diffusion"
    shift: Tensor
    scale: Tensor

    def __init__(
        self, settings: LatentSettings, coder: Autoencoder, denoiser: Model, N: int, C: int
    ) -> None:
        super().__init__(settings)  # the images' size, channels and classes; the networks' sizes
        self.coder = coder
        self.denoiser = denoiser
        self.latent_shape = (N, C)
        # A buffer is saved with the weights, but is not trained.
        self.register_buffer("shift", torch.zeros(C))
        self.register_buffer("scale", torch.ones(C))

    def draw_part(self, labels: Tensor) -> Tensor:
        """An image for each of the `labels` [B]. `draw` hands them over a batch at a time."""
        z = draw_latents(self.denoiser, self.latent_shape, labels)  # [B, N, C]
        tokens = z * self.scale + self.shift  # [B, N, C] at the size that the decoder knows
        images = self.coder.decode(tokens, self.settings.size)  # [B, channels, H, W]
        return images.clamp(-1, 1)


def latent_generator(
    run: Run, settings: LatentSettings, coder: Autoencoder, data: ImageSet, draw_batch: Callable
) -> LatentModel:
    """Train a DiT on the data's latents, and join it to the autoencoder.

    `draw_batch(data, device, size)` is Lecture 4's: it picks random training examples and their
    labels, and changes a tenth of the labels to "any class".
    """
    # Encode every image once, 500 at a time, and standardise.
    latents = in_parts(lambda x: coder.encode(x.to(run.device)), data.images, 500)  # [all, N, C]
    shift, scale = latent_scaling(latents)  # [C] each
    latent_data = ImageSet((latents - shift) / scale, data.labels, data.classes)

    _, N, C = latents.shape
    transformer = Transformer(N, C, len(data.classes), settings.token_width, settings.depth)
    # Latents are cheap, so a batch can be twice Lecture 4's.
    latent_batches = partial(draw_batch, latent_data.kept_on(run.device), run.device, size=128)
    denoiser = train_denoiser(run, transformer, latent_batches)

    model = LatentModel(settings, coder, denoiser, N, C)
    model.shift = shift
    model.scale = scale
    return model.to(run.device)


def load_model(path: str | Path, device: torch.device | str = "cpu") -> LatentModel:
    """The model that a run saved, ready to `draw`."""

    def untrained(saved: Checkpoint) -> LatentModel:
        settings = saved_latent_settings(saved)
        coder = Autoencoder(settings.channels, settings.coder_width, settings.patch)
        N = coder.patches_across(settings.size) ** 2  # the tokens of one image
        C = 4 * settings.patch**2  # and the numbers of one token
        transformer = Transformer(N, C, len(settings.classes), settings.token_width, settings.depth)
        denoiser = EDMPreconditioner(transformer, LATENT_SCHEDULER.sigma_data)
        return LatentModel(settings, coder, denoiser, N, C)

    return rebuild_model(path, LatentModel.kind, untrained, device)


if __name__ == "__main__":
    run.section("Images, scored with the edges network")
    if run.args.model:  # saved by an earlier run: we only draw with it
        show_saved(run, load_model(run.args.model, run.device), yardstick)
    else:
        pixel_model = shared_model(run)  # Lecture 4's model: loaded, or trained if none is saved
        contest = Comparison(run, pixel_model, yardstick)  # the same labels, data and distance
        settings = LatentSettings(**vars(contest.settings))  # the rival's, and our networks' sizes

        autoencoder = Autoencoder(settings.channels, settings.coder_width, settings.patch)
        image_batches = partial(draw_batch, contest.data.kept_on(run.device), run.device, size=48)
        autoencoder = train_autoencoder(run, autoencoder, image_batches)
        rebuilt = rebuild(autoencoder, contest.real, run.device)
        run.report({"squared error of the learned autoencoder": F.mse_loss(rebuilt, contest.real)})

        model = latent_generator(run, settings, autoencoder, contest.data, draw_batch)
        model.save(run)
        rows = {
            "real": contest.real,
            "rebuilt": rebuilt,
            "latent diffusion": contest.timed("latent", model.draw, at_once=250),
            "pixel diffusion": contest.timed("pixel", pixel_model.draw, at_once=250),
        }
        contest.score(rows)
        run.show("samples", sheet_of_rows("Through the latent space, and without it", rows))
    run.remark(
        "After a full run latents are the quicker, and about as good: chance moves these distances "
        "by 2 or 3. The rebuilt row is a guide to the best that they can do, since no sample is "
        "sharper than the decoder can draw.",
        "Compare this autoencoder's squared error with the linear one's, also from 64 numbers.",
    )
    run.finish()
