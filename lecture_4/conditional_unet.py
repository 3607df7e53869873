# %% [markdown]
"""
# A conditional UNet for storms

The case study: rebuild the wind of a tropical cyclone from satellite pictures of its clouds. We
need a network that takes a noisy map of the wind, its noise step and those pictures (the
*condition*), and returns a map of the same size. Here we build it, part by part: an embedding of
the step, a block that mixes nearby pixels, attention that mixes distant ones, and the U that joins
them. Nothing is trained until Section 4.7.

Maps have the shape `[B, C, H, W]`: a batch of B, with C channels, H rows and W columns.

Notes: Section 4.3. Run the cells in order, or

```sh
python lecture_4/conditional_unet.py
```
"""

# %% 01. Setup
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cis6270.runner import Count, Run, lecture_parser
from lecture_4.helpers.field_checks import check_unet_shape
from lecture_4.helpers.layers import (
    DepthwiseConv2d,
    PixelLinear,
    PixelNorm,
    as_images,
    as_rows,
    attention_matrices,
    store_channels_last,
)
from lecture_4.helpers.tracing import shapes_of_a_pass
from lecture_4.helpers.unet_inputs import checked_inputs, padded

if __name__ == "__main__":
    steps = Count(500, "the noise level k at which the network is called", most=1000)
    samples = Count(3, "synthetic storms in the batch", most=4096)
    run = Run(lecture_parser("conditional_unet", "A conditional UNet", steps, samples), flags="")
    run.introduce()
    run.remark(
        "The weights stay random throughout, so watch shapes and costs, not predictions.",
        'Write flags="--seed 1" in this cell, and the last cell draws other storms.',
    )

# %% [markdown]
# ## How does the network know the noise level?
#
# One network serves every step $k$, from 1 to 1000, so it must be told which. A single large number
# is a poor input. We give it the hands of $J$ clocks, which turn at speeds $\omega_j$ from 1 down
# to 1/10000 radians a step. Fast hands tell neighbouring steps apart, and slow hands distant ones.
#
# $$\omega_j = 10000^{-j/(J-1)}, \quad j = 0, \dots, J - 1, \qquad
# \text{embedding}(k) = [\,\sin k\omega_0, \dots, \sin k\omega_{J-1},
# \cos k\omega_0, \dots, \cos k\omega_{J-1}\,].$$
#
# An *embedding* is just such a vector that stands for something. This one has $2J$ entries.
# In the code, $J$ is `h`, for half.


# %% 02. The time embedding
def sinusoidal_embedding(t: Tensor, dim: int) -> Tensor:
    """For steps t [B], given as floats, the h = dim / 2 sines and then the h cosines: [B, dim]."""
    h = dim // 2
    j = torch.arange(h, device=t.device, dtype=t.dtype)  # [h]
    # BEGIN SOLUTION
    omega = 10000 ** (-j / (h - 1))  # [h] the speed of each hand
    angles = t[:, None] * omega  # [B, h] how far each has turned
    return torch.cat([angles.sin(), angles.cos()], dim=1)  # [B, 2h]
    # END SOLUTION


if __name__ == "__main__":
    run.section("Four clocks: the sine of each hand, from the fastest to the slowest")
    for step in (100, 101, 900):
        hands = sinusoidal_embedding(torch.tensor([float(step)]), dim=8)[0]  # [8]
        run.report({f"k = {step}": hands[:4]})
    run.remark(
        "The fastest hand tells 100 from 101. The slow ones hardly can, but they tell 900 apart.",
        "Add the step 144, seven turns after 100. Which hand is fooled, and which are not?",
    )

# %% [markdown]
# ## How does a pixel hear from its neighbours?
#
# Through a *ConvNeXt block*, which computes a correction and adds it to its input:
#
# $$\text{block}(x) = x + \text{narrow}\Big(\text{GELU}\big(\text{widen}(
# \text{norm}(\text{depthwise}(x) + \text{time}))\big)\Big).$$
#
# - *depthwise* gives each channel one $7 \times 7$ filter of its own. It sees far, and is cheap
#   because it mixes no channels.
# - *time* is a number for each channel, learned from the step's embedding.
# - *norm* brings each pixel's channels to mean 0 and variance 1, then rescales them as it learns.
# - *widen* and *narrow* are ordinary $3 \times 3$ convolutions, which do mix channels. Between
#   them is the GELU (Gaussian error linear unit), a smooth form of $\max(0, x)$.


# %% 03. The ConvNeXt block
class ConvNextBlock(nn.Module):
    """Maps [B, C_in, H, W] to [B, C_out, H, W]. With no `time_dim`, it ignores the step."""

    def __init__(self, c_in: int, c_out: int, time_dim: int = 0, norm: bool = True) -> None:
        super().__init__()
        self.depthwise = DepthwiseConv2d(c_in, side=7)
        self.time = nn.Linear(time_dim, c_in) if time_dim else None
        self.norm = PixelNorm(c_in) if norm else nn.Identity()
        self.widen = nn.Conv2d(c_in, 2 * c_out, kernel_size=3, padding=1)
        self.narrow = nn.Conv2d(2 * c_out, c_out, kernel_size=3, padding=1)
        # x needs as many channels as its correction. A linear map at each pixel sees to that.
        self.shortcut = PixelLinear(c_in, c_out) if c_in != c_out else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor | None = None) -> Tensor:
        h = self.depthwise(x)  # [B, C_in, H, W] h is the hidden map, as it passes along
        if self.time is not None:
            shift = self.time(embedding)  # [B, C_in]
            h = h + shift[:, :, None, None]  # the same at every pixel
        h = self.norm(h)
        h = F.gelu(self.widen(h))  # [B, 2 C_out, H, W]
        correction = self.narrow(h)  # [B, C_out, H, W]
        return self.shortcut(x) + correction


def count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


if __name__ == "__main__":
    run.section("One block of 16 channels, on a 21 x 21 map")
    block = ConvNextBlock(16, 16)
    run.report({"parameters of depthwise, 7 x 7": count_parameters(block.depthwise)})
    run.report({"parameters of widen, 3 x 3": count_parameters(block.widen)})

    # Which input pixels does the middle output pixel depend on? Those where it has a gradient.
    patch = torch.randn(1, 16, 21, 21, requires_grad=True)
    output = block(patch)  # [1, 16, 21, 21]
    (gradient,) = torch.autograd.grad(output[0, 0, 10, 10], patch)  # [1, 16, 21, 21]
    heard = gradient.abs().sum(dim=(0, 1)) > 0  # [21, 21]
    run.check("pixels that one pixel hears from", heard.sum(), 11 * 11, tolerance=0)
    run.remark(
        "The three filters reach 3 + 1 + 1 pixels each way. A storm is far wider than that.",
        "Pass the output through the block once more. How wide is the square now?",
    )

# %% [markdown]
# ## How does a pixel hear from far away? Attention
#
# List the $N = HW$ pixels as rows. Give each three vectors of length $d$: a *query* (what it looks
# for), a *key* (what it can be found by) and a *value* (what it has to say). They are the rows of
# three $N \times d$ matrices $Q$, $K$ and $V$. Every pixel compares its query with every key, and
# takes an average of the values, weighted by how well they match:
#
# $$\text{attention}(Q, K, V) = \operatorname{softmax}\!\big(Q K^\top / \sqrt d\,\big)\ V .$$
#
# The *softmax* takes the exponential of each entry of a row, and divides by their sum. The factor
# $\sqrt d$ keeps a sum of $d$ random products near size 1. The trouble is that $Q K^\top$ is
# $N \times N$: a number for every pair of pixels.


# %% 04. Ordinary attention
def softmax_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """What each of N pixels hears from all of them. Every tensor is [..., N, d]."""
    d = query.shape[-1]
    match = query @ key.mT / math.sqrt(d)  # [..., N, N] (.mT swaps the last two dimensions)
    weights = match.softmax(dim=-1)  # [..., N, N] each pixel's row sums to 1
    return weights @ value  # [..., N, d]


if __name__ == "__main__":
    run.section("Ordinary attention")
    Q, K, V = torch.randn(3, 64, 32)  # [N, d] each, for an 8 x 8 map
    gap = softmax_attention(Q, K, V) - F.scaled_dot_product_attention(Q, K, V)
    run.check("largest gap to torch's own attention", gap.abs().max(), 0.0, tolerance=1e-5)

    sides = torch.tensor([8, 32, 64, 192])  # 192 is the side at the case study's full size
    N = sides**2
    run.report({"side of the map": sides, "pixels, N": N, "entries of the N x N matrix": N**2})
    run.remark(
        "Twice the side costs 16 times as much. At 192, that one matrix fills 5 GB.",
        "Pass 100 * Q. Each pixel now copies about one row of V: which?",
    )

# %% [markdown]
# ## Linear attention
#
# Were it not for the softmax around $Q K^\top$, we could move the brackets: $(Q K^\top)\,V =
# Q\,(K^\top V)$, and $K^\top V$ is only $d \times d$. So put the softmax on $K$ alone, and let it
# run down each column, over the pixels:
#
# $$S = \operatorname{softmax}(K), \qquad \text{linear attention}(Q, K, V) =
# Q\,\big(S^\top V\big) / \sqrt d .$$
#
# The $d$ rows of $S^\top V$ are $d$ weighted averages of the values: a summary of the whole map.
# Each pixel's query then says how much of each average it takes. This is another layer, not a
# quicker way to the same numbers. Its cost grows as $N$, not $N^2$, whence the name.


# %% 05. Linear attention
def linear_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """What each of N pixels reads from a summary of them all. Every tensor is [..., N, d]."""
    d = query.shape[-1]
    weights = key.softmax(dim=-2)  # [..., N, d] S: each column sums to 1
    summary = weights.mT @ value  # [..., d, d] however many pixels there are
    return query @ summary / math.sqrt(d)  # [..., N, d]


if __name__ == "__main__":
    run.section("Linear attention, with d = 32")
    every_pair = Q @ K.softmax(dim=0).T  # [N, N] the other order: brackets on the left
    gap = linear_attention(Q, K, V) - every_pair @ V / math.sqrt(32)
    run.check("largest gap between the two orders", gap.abs().max(), 0.0, tolerance=1e-5)

    ordinary_cost = 2 * N * N * 32  # multiplications, in the two matrix products
    linear_cost = 2 * N * 32 * 32
    run.report({"side of the map": sides, "times fewer products": ordinary_cost // linear_cost})
    run.remark(
        "Moving the brackets changes no number, and saves a factor of N / d.",
        "Compare with softmax_attention(Q, K, V). Are those the same numbers too?",
    )

# %% [markdown]
# ## The attention layer
#
# Where do $Q$, $K$ and $V$ come from? Let $X$ be the $N \times C$ matrix of normalised pixels.
# Learned matrices give $Q = X W_q$, $K = X W_k$ and $V = X W_v$. The layer has four *heads*: four
# such attentions side by side, each with its own matrices, so that each can look for something
# else. A last matrix $W_o$ takes what a head heard back to $C$ channels:
#
# $$\text{layer}(x) = x + \text{bias} +
# \sum_\text{heads} \text{linear attention}(X W_q,\ X W_k,\ X W_v)\ W_o .$$

# %% 06. A layer of four heads
HEADS = 4  # these two sizes are those of geo2wf, the system that the case study rebuilds
HEAD_SIZE = 32  # d


class LinearAttention(nn.Module):
    """Adds to each pixel of [B, C, H, W] what it hears from the whole map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.qkv = nn.Linear(channels, 3 * HEADS * HEAD_SIZE, bias=False)  # all W_q, W_k and W_v
        self.out = nn.Linear(HEADS * HEAD_SIZE, channels)  # all W_o, and the bias

    def forward(self, x: Tensor) -> Tensor:
        pixels = as_rows(x)  # [B, N, C]
        heard = self.attend(self.norm(pixels))  # [B, N, C]
        return as_images(pixels + heard, like=x)  # [B, C, H, W]

    def attend(self, rows: Tensor) -> Tensor:
        """What each pixel hears, from X = `rows` [B, N, C]."""
        vectors = self.qkv(rows)  # [B, N, 3 * heads * d] the 3 is for Q, K and V
        vectors = vectors.unflatten(2, (3, HEADS, HEAD_SIZE))  # [B, N, 3, heads, d]
        vectors = vectors.permute(2, 0, 3, 1, 4)  # [3, B, heads, N, d]
        query, key, value = vectors  # [B, heads, N, d] each
        heard = linear_attention(query, key, value)  # [B, heads, N, d]
        side_by_side = heard.transpose(1, 2).flatten(2)  # [B, N, heads * d]
        return self.out(side_by_side)  # [B, N, C] one product also sums over the heads


if __name__ == "__main__":
    run.section("One attention layer, on the same 21 x 21 map")
    plain = LinearAttention(16)
    (gradient,) = torch.autograd.grad(plain(patch)[0, 0, 10, 10], patch)  # [1, 16, 21, 21]
    heard = gradient.abs().sum(dim=(0, 1)) > 0  # [21, 21]
    run.check("pixels that one pixel now hears from", heard.sum(), 21 * 21, tolerance=0)
    run.remark(
        "A single layer lets a pixel hear from all 441.",
        "Compare plain(patch.flip(3)) with plain(patch).flip(3). Does it know left from right?",
    )

# %% [markdown]
# ## The same layer, folded
#
# Over four heads, $Q$ and $V$ have 128 channels each, where $X$ may have only 16. We need not form
# them. Both are linear in $X$, so the brackets can move once more:
#
# $$\underbrace{X W_q}_{Q}\ \big(S^\top \underbrace{X W_v}_{V}\big)\ W_o =
# X\ \Big[\,W_q\ (S^\top X)\ W_v\ W_o\,\Big].$$
#
# Average the pixels first, $S^\top X$, and all the rest is products of small matrices. Divided by
# $\sqrt d$ and summed over the heads, the square bracket is one $C \times C$ matrix for each image.
# This cell is only about speed: on a first reading, look at its check and go on.


# %% 07. Folded attention
class FoldedAttention(LinearAttention):
    """The same weights and the same result as `LinearAttention`, in a cheaper order."""

    def attend(self, rows: Tensor) -> Tensor:
        # The layer's weights, laid out for the products below. `rows` says what they must fit.
        #   w_q [C, heads * d] and w_k [B, C, heads * d]: heads side by side, alike for all images
        #   w_v [heads, C, d] and w_o [heads, d, C]: a matrix for each head
        w_q, w_k, w_v, w_o, bias = attention_matrices(self.qkv, self.out, rows, HEADS)
        keys = w_k.mT @ rows.mT  # [B, heads * d, N] K^T, of every head
        weights = keys.softmax(dim=-1)  # [B, heads * d, N] S^T
        averages = weights @ rows  # [B, heads * d, C] S^T X: from here on, N is gone
        averages = averages.unflatten(1, (HEADS, HEAD_SIZE))  # [B, heads, d, C]
        summary = averages @ w_v / math.sqrt(HEAD_SIZE)  # [B, heads, d, d] S^T V, as before
        answers = (summary @ w_o).flatten(1, 2)  # [B, heads * d, C] for a query to multiply

        channels = rows.shape[2]
        if channels >= HEADS * HEAD_SIZE:  # Q is no larger than X, so there is little to save
            query = rows @ w_q  # [B, N, heads * d]
            return query @ answers + bias
        bracket = w_q @ answers  # [B, C, C] this product also sums over the heads
        return rows @ bracket + bias  # [B, N, C]


if __name__ == "__main__":
    run.section("Folded attention, with the plain layer's weights")
    folded = FoldedAttention(16)
    folded.load_state_dict(plain.state_dict())
    gap = (folded(patch) - plain(patch)).detach()
    run.check("largest gap, folded against plain", gap.abs().max(), 0.0, tolerance=1e-5)
    run.remark(
        "The two differ only by rounding, so the network below uses the folded one.",
        "Take the softmax over dim=-2, not over the pixels. Does the check notice?",
    )

# %% [markdown]
# ## Attention to a condition
#
# So far pixels have heard from pixels. In *cross-attention* they hear from $M$ *tokens*: vectors
# that describe a condition which is not a map, such as the words of a prompt or the readings of
# buoys. With the tokens as the rows of $Y$, each head takes its queries from the pixels, and its
# keys and values from the tokens. $M$ is small, so we can afford ordinary attention:
#
# $$\text{heard} = \text{bias} + \sum_\text{heads}
# \operatorname{softmax}\!\big(X W_q\,(Y W_k)^\top / \sqrt d\,\big)\ Y W_v\ W_o .$$
#
# Prompts differ in length, and buoys fail. So a mask says which tokens are *present*, and the
# softmax runs over those alone. An absent token may hold anything, even NaN (not a number), and
# must reach neither the result nor any gradient. If none is present, as under the null condition,
# every head hears 0, and only the bias is left.
#
# Our storms' condition is a stack of maps, so the UNet below does not need this layer.


# %% 08. Cross-attention
class CrossAttention(nn.Module):
    """Lets pixels of C `channels` hear from tokens of E = `token_size` numbers."""

    def __init__(self, channels: int, token_size: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.heads = heads
        self.head_size = head_size  # d
        # The heads lie side by side: head i has the outputs i d to (i + 1) d - 1 of these three,
        self.query = nn.Linear(channels, heads * head_size, bias=False)  # all W_q
        self.key = nn.Linear(token_size, heads * head_size, bias=False)  # all W_k
        self.value = nn.Linear(token_size, heads * head_size, bias=False)  # all W_v
        self.out = nn.Linear(heads * head_size, channels)  # and those inputs of W_o, with the bias

    def forward(self, rows: Tensor, tokens: Tensor, present: Tensor) -> Tensor:
        """What the pixels X = `rows` [B, N, C] hear from Y = `tokens` [B, M, E]: [B, N, C].

        `present` [B, M] is True for the tokens that count. X itself is not added to the result.
        A query's match with a key may be in the millions, of either sign.
        """
        # BEGIN SOLUTION
        tokens = torch.where(present[:, :, None], tokens, 0)  # no NaN is left to reach a gradient
        by_head = (self.heads, self.head_size)
        query = self.query(rows).unflatten(2, by_head).transpose(1, 2)  # [B, heads, N, d]
        key = self.key(tokens).unflatten(2, by_head).transpose(1, 2)  # [B, heads, M, d]
        value = self.value(tokens).unflatten(2, by_head).transpose(1, 2)  # [B, heads, M, d]

        match = query @ key.mT / math.sqrt(self.head_size)  # [B, heads, N, M]
        lowest = torch.finfo(match.dtype).min  # a whole row of minus infinity would give 0 / 0
        match = torch.where(present[:, None, None, :], match, lowest)
        weights = match.softmax(dim=3)  # [B, heads, N, M] with none present, they average zeros

        heard = weights @ value  # [B, heads, N, d]
        joined = heard.transpose(1, 2).flatten(2)  # [B, N, heads * d]
        return self.out(joined)
        # END SOLUTION


if __name__ == "__main__":
    run.section("441 pixels hear from five buoys, of which the last two have failed")
    cross = CrossAttention(channels=16, token_size=3, heads=HEADS, head_size=HEAD_SIZE)
    buoys = torch.randn(1, 5, 3)  # [B, M, E] say, each one's km east, km north and wind
    buoys[:, 3:] = math.nan
    working = buoys.isfinite().all(dim=2)  # [B, M]
    from_five = cross(as_rows(patch), buoys, working)  # [1, 441, 16]
    from_three = cross(as_rows(patch), buoys[:, :3], working[:, :3])  # [1, 441, 16]
    gap = (from_five - from_three).detach()
    run.check("largest gap, masked against left out", gap.abs().max(), 0.0, tolerance=1e-5)
    run.remark(
        "To mask a token is to leave it out, so one batch can hold conditions of any lengths.",
        "Pass buoys.flip(1) and working.flip(1). How could the layer know a sentence's order?",
    )

# %% [markdown]
# ## A stage
#
# The network repeats one unit, a *stage*: two blocks for what is near, then attention for what is
# far. The first block changes the number of channels. No part of a stage changes the map's size.


# %% 09. A stage
class Stage(nn.Module):
    """Maps [B, C_in, H, W] to [B, C_out, H, W], given the step's embedding [B, time_dim]."""

    def __init__(self, c_in: int, c_out: int, time_dim: int, norm: bool = True) -> None:
        super().__init__()
        self.first = ConvNextBlock(c_in, c_out, time_dim, norm)
        self.second = ConvNextBlock(c_out, c_out, time_dim)
        self.attention = FoldedAttention(c_out)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        h = self.first(x, embedding)  # [B, C_out, H, W]
        h = self.second(h, embedding)
        return self.attention(h)


class MiddleStage(Stage):
    """The stage at the bottom of the U has its attention between its blocks."""

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        h = self.first(x, embedding)
        h = self.attention(h)
        return self.second(h, embedding)


if __name__ == "__main__":
    run.section("A stage from 16 channels to 32: what enters and what leaves each part")
    clocks = sinusoidal_embedding(torch.tensor([500.0]), dim=8)  # [1, 8]
    run.report(shapes_of_a_pass(Stage(16, 32, time_dim=8), patch, clocks))
    run.remark(
        "Only the channels change, and only in the first block.",
        "Pass torch.randn(1, 16, 5, 40) in place of patch. Why can the same weights take it?",
    )

# %% [markdown]
# ## The UNet
#
# Large shapes are easiest to see on a small map. So the *encoder* halves the map's sides after each
# stage, and uses more channels; each size is a *level*. The *decoder* doubles the sides back.
# Halving loses detail, so each level's map also goes straight across, as a *skip*, and is joined to
# the decoder's map as further channels. With three levels:
#
# ```text
# x, condition -> encoder[0] ------------- skip -------------> head -> out      H x W
#                    down[0]                                   up[1]
#                     encoder[1] --------- skip ---------> decoder[1]          H/2 x W/2
#                        down[1]                           up[0]
#                         encoder[2] ----- skip -----> decoder[0]              H/4 x W/4
#                                 `----> middle ----'
# ```
#
# The condition needs no machinery of its own. It is a stack of maps, aligned with the noisy one, so
# it too is joined on as further channels.
#
# To halve, a $4 \times 4$ convolution moves two pixels at a time (a *stride* of 2). To double, a
# *transposed* convolution does the reverse: each pixel paints a $4 \times 4$ patch, the patches
# lie 2 apart, and their overlaps add. So $H$ rows paint $2H + 2$, and one is trimmed at each edge.
#
# The *head* in the drawing is the network's last block, and has nothing to do with attention's.
# The class below is the whole network: read its name as "a UNet made of ConvNeXt blocks".
#
# One pass through it:
#
# 1. Join the condition, if there is one, to `x`. In every join, what is joined on comes *last*.
# 2. Add zeros below and to the right, as few as make every halving exact. The helper
#    `padded(maps, multiple)` adds them until `multiple` divides both sides.
# 3. Give each step its `sinusoidal_embedding` of `dim` entries, and pass that through `time_mlp`
#    and then a GELU. Every stage, `middle` too, is called with its maps and this one embedding.
# 4. Go down. At each level, the encoder's stage makes the skip, and `down` then halves it. The
#    lowest level has a skip too, but no halving. Then comes `middle`.
# 5. Go up. Join on the skip of the present size, apply the decoder's stage, and double with `up`.
#    The drawing shows the order of those two lists.
# 6. Join on the last skip, but only if `top_skip`. Apply `head`, which takes no embedding, and then
#    `out`. Cut the padding off.


# %% 10. The network
class UnetConvNextBlock(nn.Module):
    """The whole UNet: from maps of any size, and their steps [B], to [B, out_dim, H, W].

    `channels` counts those of x and of the condition together. Level i works with `dim` times
    `dim_mults[i]` channels. Without `top_skip` the topmost skip is left out, as in geo2wf.
    """

    def __init__(
        self,
        dim: int,
        out_dim: int,
        dim_mults: Sequence[int],
        channels: int,
        *,
        top_skip: bool = True,
    ) -> None:
        super().__init__()
        check_unet_shape(dim, out_dim, dim_mults, channels)
        self.dim = dim
        self.channels = channels
        self.top_skip = top_skip
        self.widths = [dim * mult for mult in dim_mults]  # the channels of each level
        widths = self.widths
        bottom = len(widths) - 1  # the lowest level

        # A multilayer perceptron (MLP) learns what to make of the clocks' hands.
        self.time_mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))

        # As in geo2wf, the very first block, which sees the raw inputs, has no norm.
        self.encoder = nn.ModuleList([Stage(channels, widths[0], time_dim=dim, norm=False)])
        for level in range(1, bottom + 1):
            self.encoder.append(Stage(widths[level - 1], widths[level], time_dim=dim))
        self.down = nn.ModuleList()
        for width in widths[:bottom]:  # a stride of 2 keeps every second row and column
            self.down.append(nn.Conv2d(width, width, kernel_size=4, stride=2, padding=1))

        self.middle = MiddleStage(widths[bottom], widths[bottom], time_dim=dim)

        self.decoder = nn.ModuleList()
        for level in range(bottom, 0, -1):  # with its skip, a stage gets twice the channels
            self.decoder.append(Stage(2 * widths[level], widths[level - 1], time_dim=dim))
        self.up = nn.ModuleList()
        for width in reversed(widths[:bottom]):  # a transposed convolution doubles the sides
            self.up.append(nn.ConvTranspose2d(width, width, kernel_size=4, stride=2, padding=1))

        into_head = 2 * widths[0] if top_skip else widths[0]
        self.head = ConvNextBlock(into_head, c_out=dim)  # with no time_dim: it ignores the step
        self.out = PixelLinear(dim, out_dim)
        store_channels_last(self)  # only for speed

    def forward(self, x: Tensor, time: Tensor, condition: Tensor | None = None) -> Tensor:
        """The six steps above, for one level or more, and maps of any height and width.

        `time` [B] holds the steps, which need not be whole numbers.
        """
        # Checks the shapes, turns whole steps into floats, and gives the maps the weights' dtype.
        x, time, condition = checked_inputs(self, x, time, condition)
        # BEGIN SOLUTION
        height, width = x.shape[2:]
        if condition is not None:
            x = torch.cat([x, condition], dim=1)  # [B, channels, H, W]
        h = padded(x, multiple=2 ** len(self.down))  # so that every halving is exact

        hands = sinusoidal_embedding(time, self.dim).to(x.dtype)  # [B, dim]
        embedding = F.gelu(self.time_mlp(hands))  # [B, dim] for every stage

        skips = []
        for level, stage in enumerate(self.encoder):
            h = stage(h, embedding)  # this level's channels
            skips.append(h)
            if level < len(self.down):  # at every level but the lowest
                h = self.down[level](h)  # half the height and width

        h = self.middle(h, embedding)

        for stage, up in zip(self.decoder, self.up, strict=True):
            skip = skips.pop()  # what the encoder saw at this size
            h = torch.cat([h, skip], dim=1)  # twice the channels
            h = stage(h, embedding)  # the channels of the level above
            h = up(h)  # twice the height and width

        if self.top_skip:
            h = torch.cat([h, skips.pop()], dim=1)
        h = self.head(h)  # [B, dim, H, W]
        return self.out(h)[:, :, :height, :width]  # [B, out_dim, H, W] without the padding
        # END SOLUTION


if __name__ == "__main__":
    run.section("One pass: a noisy map of 32 x 32, with four channels of condition")
    small = UnetConvNextBlock(dim=8, out_dim=1, dim_mults=(1, 2, 4), channels=1 + 4)
    noisy = torch.randn(1, 1, 32, 32)
    pictures = torch.randn(1, 4, 32, 32)
    run.report(shapes_of_a_pass(small, noisy, torch.tensor([500]), pictures))
    run.remark(
        "The sides go 32, 16, 8 and back. After the middle, each skip doubles the channels.",
        "Make both maps 30 x 30. What size enters encoder[0], and why?",
    )

# %% [markdown]
# ## Is it the original network?
#
# At full size, geo2wf's network has four levels and 25 input channels. Its count of parameters is a
# fingerprint: one missing bias or wrong width would change it.


# %% 11. The full size
def full_size_parameters(top_skip: bool = False) -> int:
    """How many numbers the full-size network learns."""
    with torch.device("meta"):  # tensors with shapes, but no memory
        network = UnetConvNextBlock(
            dim=48, out_dim=1, dim_mults=(1, 2, 4, 8), channels=25, top_skip=top_skip
        )
    return count_parameters(network)


if __name__ == "__main__":
    run.section("The full-size network: widths 48, 96, 192, 384")
    run.check("parameters, as the original", full_size_parameters(), 32_104_444, tolerance=0)
    run.report({"parameters, with the top skip": full_size_parameters(top_skip=True)})
    run.remark(
        "The top skip, which the original leaves out, costs only 0.15% more parameters.",
        "Print count_parameters(stage) for each stage in small.encoder. Which level holds most?",
    )

# %% [markdown]
# ## What is the condition?
#
# Our storms are synthetic. Their channels enter the network in this order:
#
# | channels | what they hold |
# | --- | --- |
# | 1 | the noisy wind, $x$ |
# | 4 or 10 | the satellite's infrared *bands*: the clouds, at several wavelengths |
# | 0 or 9 | fields of ERA5, a coarse record of the world's weather |
# | 1 | the distance to the storm's centre |
# | 3 | the position of the sun, whose light some bands pick up |
# | 1 | a mask, which is 1 where the condition was observed |
#
# The wind to be learned is measured by a radar, which sees only a strip of each storm. The figure
# shows the first band and three maps of the wind. Flat grey marks what was not observed.

# %% 12. Storms
if __name__ == "__main__":
    # Imported here, so that a script which only wants the network loads no storms.
    from lecture_4.helpers.batches import model_channels
    from lecture_4.helpers.field_figures import field_panels
    from lecture_4.helpers.storm_tour import example_storms

    run.section("Channels, on synthetic storms")
    counts = [model_channels(4, False), model_channels(10, False), model_channels(10, True)]
    run.report({"4 bands, 10 bands, 10 with ERA5": counts})

    # `conditions` is [samples, C, 64, 64], with the table's rows from the bands to the mask:
    # C = 4 + 9 + 1 + 3 + 1 = 18. `maps` holds the figure's pictures, by their titles.
    conditions, maps = example_storms(run.args.samples, size=64, seed=run.args.seed)
    run.report({"condition": list(conditions.shape)})
    shown = conditions[:3].to(run.device)  # [3, C, 64, 64] the storms of the figure
    unet = UnetConvNextBlock(dim=16, out_dim=1, dim_mults=(1, 2, 4), channels=1 + shown.shape[1])
    unet.to(run.device)
    noisy_wind = torch.randn_like(shown[:, :1])  # [3, 1, 64, 64]
    k = torch.full([len(shown)], run.args.steps, device=run.device)  # [3]
    with torch.no_grad():
        prediction = unet(noisy_wind, k, shown)  # [3, 1, 64, 64]
    run.report({"channels into this network, with the wind": 1 + shown.shape[1]})
    run.report({"output, first 3": list(prediction.shape)})
    run.show("storms", field_panels("Synthetic storms", maps))
    run.remark(
        "The clouds show the eye, ERA5 blurs it, and the radar sees only part of the wind.",
        "Call unet(noisy_wind, k, 0 * shown): zeros are the null condition of Section 4.7.",
    )
    run.finish()
