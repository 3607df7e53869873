# %% [markdown]
"""
# Drawing from words

A label picks one of ten classes. A *prompt*, a line of words, can ask for more things than any
training set holds: "small ring above large cross". So the model cannot learn each prompt by heart.
It must learn what each word means, and which part of the picture it is about.

First we work out exactly what the order of the words is worth to a denoiser. Then we let a UNet
listen to the words, and try it on prompts that it has never seen.

In shapes, B counts the items of a batch, M the words of a prompt, and E the numbers that describe a
word. C, H and W are a map's channels, height and width.

Notes: Section 4.10. Run the cells in order, or

```sh
python lecture_4/text_conditioning.py
python lecture_4/text_conditioning.py --model outputs/text_conditioning/model.pt
python lecture_4/text_conditioning.py --prompt "large triangle above small ring"
```
"""

# %% 01. Setup
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cis6270.console import InputError
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import in_parts
from lecture_3.ode_solvers import dpm_solver_2m_sde
from lecture_3.preconditioning import EDMPreconditioner
from lecture_3.sampling import generate
from lecture_4.conditional_unet import CrossAttention
from lecture_4.guidance import classifier_free
from lecture_4.helpers import scenes
from lecture_4.helpers import text_figures as figures
from lecture_4.helpers.image_settings import Settings, trainer_for
from lecture_4.helpers.saved_models import add_model_flag, rebuild_model, save_model, take_folder
from lecture_4.helpers.tracing import inputs_of
from lecture_4.image_diffusion import SCHEDULER, UNet, enlarge, image_loss, waves

if __name__ == "__main__":
    steps = Count(900, "training steps")
    samples = Count(300, "drawings judged, of seen prompts and again of unseen ones", most=100_000)
    parser = lecture_parser("text_conditioning", "Drawing from words", steps, samples)
    add_model_flag(parser)
    parser.add_argument("--prompt", default="large cross beside small triangle", help="to draw")
    run = Run(parser, flags="")
    take_folder(run, "text_conditioning")
    run.introduce()
    run.remark(
        "Cell 09 trains a network, for half a minute. The cells before it need no training.",
        'For a quick look, write flags="--steps 20" in this cell and run it again.',
    )

# %% [markdown]
# ## From words to numbers
#
# A network reads numbers, so we number the words of a small *vocabulary*. A word's number is its
# **token**. Prompts differ in length, while the rows of a batch cannot, so we fill short prompts up
# with a token that means "no word", the *padding*.
#
# A prompt of padding alone asks for nothing. It will be the null condition that guidance needs.

# %% 02. Tokens
VOCABULARY = ["<padding>", "<start>", *scenes.WORDS]
PADDING = 0
START = 1  # the encoder puts this before every prompt (cell 05)
LONGEST = 5  # words in a prompt


def tokenise(prompts: Sequence[str]) -> Tensor:
    """The tokens of each prompt, with padding after them: [B, LONGEST]."""
    tokens = torch.full((len(prompts), LONGEST), PADDING)
    for row, prompt in enumerate(prompts):
        words = re.findall(r"\w+", prompt.lower())  # capitals and punctuation do not count
        for place, word in enumerate(words):
            if word not in scenes.WORDS:
                raise InputError(f"there is no word {word!r}; use {', '.join(scenes.WORDS)}")
            if place == LONGEST:
                raise InputError(f"a prompt has {LONGEST} words at most, not {len(words)}")
            tokens[row, place] = VOCABULARY.index(word)
    return tokens


if __name__ == "__main__":
    run.section("Three prompts, as tokens")
    run.report({"the words, from token 2 on": " ".join(scenes.WORDS)})
    for prompt in (run.args.prompt, "small ring", ""):
        run.report({f'"{prompt}"': tokenise([prompt])[0]})
    run.remark(
        "Every row has five tokens. The zeros are padding, and the empty prompt is all padding.",
        'Tokenise "small dog". A real model would cut an unknown word into known pieces.',
    )

# %% [markdown]
# ## What is word order worth?
#
# Take pictures of two pixels, and two prompts with the same words. "Light, then dark" asks for
# $N\big((1, -1), s^2 I\big)$, and "dark, then light" for $N\big((-1, 1), s^2 I\big)$, with
# $s = 1/2$. We add noise, $x = x_0 + \sigma\epsilon$, and write $v = s^2 + \sigma^2$.
#
# A denoiser that can tell the prompts apart faces one Gaussian. Its least squared error, or
# *floor*, is $s^2\sigma^2 / v$ in each pixel (Section 3.4).
#
# One that cannot must guess the prompt from $x$. Only the difference of the pixels helps:
# $y = (x_1 - x_2)/\sqrt2$ is $N(\pm\sqrt2, v)$. By Bayes' rule the sign has the mean
# $\tanh(\sqrt2\,y / v)$, and so the variance $1 - \tanh^2$. The Gaussian denoiser takes the share
# $\sigma^2 / v$ of its answer from the mean $\pm\sqrt2$, so this doubt adds an *excess*:
#
# $$\text{excess} = 2\,\Big(\frac{\sigma^2}{v}\Big)^2\
# E\Big[1 - \tanh^2\frac{\sqrt2\,y}{v}\Big].$$

# %% 03. Two floors
S = 0.5  # the deviation of a pixel, given its prompt
Z = torch.linspace(-8, 8, 1601, dtype=torch.float64)  # [1601] values of a standard normal number
CHANCES = torch.softmax(-(Z**2) / 2, dim=0)  # [1601] so that f(Z) @ CHANCES is the mean of f


def floor_with_order(sigma: Tensor) -> Tensor:
    """The least squared error, summed over both pixels, at each of the levels sigma [L]."""
    v = S**2 + sigma**2  # [L]
    return 2 * S**2 * sigma**2 / v


def excess_without_order(sigma: Tensor) -> Tensor:
    """What a denoiser that cannot tell the two prompts apart adds to that: [L]."""
    v = (S**2 + sigma**2)[:, None]  # [L, 1]
    y = math.sqrt(2) + v.sqrt() * Z  # [L, 1601] under the first prompt; the second is its mirror
    mean_sign = torch.tanh(math.sqrt(2) * y / v)  # [L, 1601]
    doubt = (1 - mean_sign**2) @ CHANCES  # [L] the sign's variance, averaged over y
    share = sigma**2 / v[:, 0]  # [L]
    return 2 * share**2 * doubt


if __name__ == "__main__":
    run.section("The floor of the squared error, for two pixels")
    sigmas = torch.tensor([0.1, 1.0, 10.0], dtype=torch.float64)
    with_order = floor_with_order(sigmas)  # [3]
    without_order = with_order + excess_without_order(sigmas)  # [3]
    run.report({"sigma": sigmas, "with word order": with_order, "without it": without_order})
    run.remark(
        "At low noise the picture speaks for itself. At high noise only the words can help.",
        "Add sigma = 1000. Why do the floors near 2 * 0.25, and 2 * 0.25 + 2?",
    )

# %% [markdown]
# ## The excess is information
#
# Add up the excess over all noise levels, with the weight that Section 3.9's bound gives them:
#
# $$\int_0^\infty \frac{\text{excess}(\sigma)}{\sigma^3}\ d\sigma = I .$$
#
# The notes show that $I$ is the **mutual information** of the prompt and the picture: how much,
# on average, seeing the picture lowers our surprise at its prompt. Before, either prompt has the
# chance 1/2, and the surprise is $\log 2$. After, it is $-\log p(\text{prompt} \mid x_0)$.


# %% 04. Two ways to the information
def information_by_denoising() -> float:
    """The integral above, over even steps of log sigma."""
    log_sigma = torch.linspace(-8, 8, 321, dtype=torch.float64)  # [321]
    sigma = log_sigma.exp()  # [321]
    integrand = excess_without_order(sigma) / sigma**2  # [321] as d sigma = sigma d(log sigma)
    return torch.trapezoid(integrand, log_sigma).item()


def information_by_bayes() -> float:
    """The fall in surprise, from the clean picture alone."""
    y = math.sqrt(2) + S * Z  # [1601] clean, under the first prompt
    log_odds = 2 * math.sqrt(2) * y / S**2  # [1601] of the first prompt against the second
    surprise_after = -F.logsigmoid(log_odds) @ CHANCES
    return math.log(2) - surprise_after.item()


if __name__ == "__main__":
    run.section("What the order of the words tells, in nats")
    run.check("by denoising", information_by_denoising(), information_by_bayes(), 1e-6, places=6)
    run.report({"log 2": math.log(2)}, places=6)
    run.remark(
        "A denoiser's gain from a prompt measures what the prompt says. Here it is nearly one bit.",
        "Set S to 2, and run this cell and the last again. Why is the prompt then worth less?",
    )

# %% [markdown]
# ## An encoder for prompts
#
# Each token picks a learned vector from a table, as a class did in Section 4.2. The simplest
# summary of a prompt is the mean of its words' vectors, a **bag of words**. A mean ignores order,
# so it has the higher of our two floors.
#
# To keep the order we keep the whole list of vectors, and add to each a learned vector for its
# *position*. A large model would now pass the list through a pretrained transformer. Our sentences
# are simple enough to need none.
#
# The list begins with a *start* token. It gives a pixel something to listen to when no word is
# about it, and when the prompt is empty.


# %% 05. A bag of words, and a list of them
def bag_of_words(vectors: Tensor, present: Tensor) -> Tensor:
    """For each prompt, the mean [B, E] of those of its `vectors` [B, M, E] that are words.

    `present` [B, M] is True for a word, and False for padding, which may stand anywhere.
    A prompt with no word gives zeros.
    """
    # BEGIN SOLUTION
    words = torch.where(present[:, :, None], vectors, 0)  # [B, M, E]
    count = present.sum(dim=1, keepdim=True)  # [B, 1]
    return words.sum(dim=1) / count.clamp(min=1)
    # END SOLUTION


class PromptEncoder(nn.Module):
    """From tokens [B, LONGEST] to M = LONGEST + 1 vectors of E numbers."""

    def __init__(self, E: int) -> None:
        super().__init__()
        self.meaning = nn.Embedding(len(VOCABULARY), E)  # a learned vector for each token
        self.position = nn.Parameter(torch.randn(LONGEST + 1, E))  # and one for each place

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The list [B, M, E], which of its vectors are `present` [B, M], and the bag [B, E]."""
        tokens = F.pad(tokens, (1, 0), value=START)  # [B, M] one more, on the left
        present = tokens != PADDING  # [B, M]
        meanings = self.meaning(tokens)  # [B, M, E]
        return meanings + self.position, present, bag_of_words(meanings, present)


if __name__ == "__main__":
    run.section("The same words in two orders")
    swapped = tokenise(["small ring above small cross", "small cross above small ring"])
    lists, _, bags = PromptEncoder(E=32)(swapped)
    run.check("largest gap between the two bags", (bags[0] - bags[1]).abs().max(), 0.0, 1e-6)
    run.report({"and between the two lists": (lists[0] - lists[1]).abs().max()})
    run.remark(
        "The bags are the same, so no network could tell from them which shape goes on top.",
        "Compare the means of the two lists. Why does adding positions not help a mean?",
    )

# %% [markdown]
# ## Letting pixels listen
#
# Section 4.3 built *cross-attention*. Each pixel makes a query, each word a key and a value, and
# the pixel hears a mean of the values, weighted by how well their keys match its query.
#
# A pixel in the upper half should listen to the words before "above". For that it must know where
# it is, so we add to each pixel a learned function of its row and its column.


# %% 06. A layer that listens
class Listener(nn.Module):
    """Adds to each pixel of a map [B, C, H, W] what it hears from the words."""

    def __init__(self, channels: int, E: int) -> None:
        super().__init__()
        self.position = nn.Linear(2, channels)
        self.attention = CrossAttention(channels, token_size=E, heads=4, head_size=12)

    def forward(self, h: Tensor, words: Tensor, present: Tensor) -> Tensor:
        rows = h.flatten(2).transpose(1, 2)  # [B, H W, C] one pixel to a row, in reading order
        rows = F.layer_norm(rows, rows.shape[-1:])  # of size 1, like the positions
        down = torch.linspace(-3, 3, h.shape[2], device=h.device)  # [H]
        across = torch.linspace(-3, 3, h.shape[3], device=h.device)  # [W]
        places = self.position(torch.cartesian_prod(down, across))  # [H W, C]
        heard = self.attention(rows + places, words, present)  # [B, H W, C]
        return h + heard.transpose(1, 2).reshape(h.shape)


if __name__ == "__main__":
    run.section("A map of 8 x 8 pixels listens to a prompt of two words")
    lists, present, _ = PromptEncoder(E=32)(tokenise(["small ring"]))
    listener = Listener(channels=36, E=32)
    before = torch.randn(1, 36, 8, 8)
    after = listener(before, lists, present)
    other_padding = torch.where(present[:, :, None], lists, 100.0)  # [1, 6, 32]
    change = (listener(before, other_padding, present) - after).abs().max()
    run.report({"present: the start, two words, padding": present[0].long()})
    run.check("effect of the padding's vectors", change, 0.0, tolerance=0)
    run.remark(
        "Whatever stands in the padding, no pixel hears it.",
        "Pass torch.ones_like(present) in both calls. How large is the effect then?",
    )

# %% [markdown]
# ## The UNet, with ears
#
# We take Section 4.2's UNet, and change two things. The bag of words goes where the label went, so
# that every block knows roughly what is asked for. And on the way up, the map of 8 x 8 pixels
# listens to the list of words. (A large model has such a layer in most of its blocks. With only
# one, we can later see all that is heard.)
#
# The rest is as before: the preconditioner, the loss, the scheduler, the sampler and guidance.


# %% 07. The model
class PromptedUNet(UNet):
    """From drawings [B, 1, 32, 32], t [B] and tokens [B, LONGEST], to maps of the same shape."""

    def __init__(self) -> None:
        super().__init__(channels=1, classes=0, size=scenes.SIDE, width=24)
        del self.label  # words take its place
        E = 96  # the length of the UNet's embedding
        self.encoder = PromptEncoder(E)
        self.listen = Listener(36, E)

    def forward(self, x: Tensor, t: Tensor, condition: Tensor) -> Tensor:  # type: ignore[override]
        words, present, bag = self.encoder(condition)  # [B, M, E], [B, M] and [B, E]
        embedding = self.embed(self.time(waves(t).to(x.dtype)) + bag)  # [B, E]

        h = self.stem(x)  # [B, 24, 16, 16]
        skips = []
        for down, block in zip(self.down, self.encode, strict=True):
            skips.append(h)
            h = down(h)  # [B, 36, 8, 8], and then [B, 48, 4, 4]
            h = block(h, embedding)

        h = self.middle(h, embedding)

        h = enlarge(self.up[1](h), like=skips[1])  # [B, 36, 8, 8]
        h = h + skips[1]
        h = self.listen(h, words, present)  # the one new line
        h = self.decode[1](h, embedding)
        h = enlarge(self.up[0](h), like=skips[0])  # [B, 24, 16, 16]
        h = h + skips[0]
        h = self.decode[0](h, embedding)
        return enlarge(self.head(h), like=x)  # [B, 1, 32, 32]


class PromptModel(EDMPreconditioner):
    """The denoiser: call `model(x, sigma, tokens)` to estimate x0, or `draw` for pictures."""

    def __init__(self) -> None:
        super().__init__(PromptedUNet(), SCHEDULER.sigma_data)

    def draw(self, prompts: Sequence[str], guidance: float = 2) -> Tensor:
        """A drawing for each prompt, on the CPU: [B, 1, 32, 32]."""
        guided = classifier_free(self, guidance, null=PADDING)  # the null is the empty prompt
        device = next(self.parameters()).device

        def draw_part(tokens: Tensor) -> Tensor:
            shape = (len(tokens), 1, scenes.SIDE, scenes.SIDE)
            solver = dpm_solver_2m_sde
            return generate(
                guided, SCHEDULER, shape, 10, solver, condition=tokens, clip=1.0, device=device
            )

        return in_parts(draw_part, tokenise(prompts).to(device), size=100)


if __name__ == "__main__":
    run.section("An untrained model")
    untrained = PromptModel()
    in_listener = [weight for name, weight in untrained.named_parameters() if "listen" in name]
    run.report({"parameters": sum(weight.numel() for weight in untrained.parameters())})
    run.report({"of which in the listener": sum(weight.numel() for weight in in_listener)})
    run.remark(
        "Most of the network is still the UNet. Words are a small addition.",
        'Print untrained.draw(["small ring"]).std(). What does a network that says 0 draw?',
    )

# %% [markdown]
# ## Prompts to learn from, and prompts to be tested on
#
# Our synthetic drawings have one shape in the middle, or two: one *above* the other, or one
# *beside* it, which means to its left. Each is small or large, and a little out of place.
#
# We keep three combinations out of training altogether: a triangle on the right, a small cross on
# top, and a large ring below. Each of their words is seen, but never in that company.
#
# Who says whether a drawing is right? Not a network, which might share the model's mistakes. The
# *judge*, `scenes.read`, lays every shape over every place, and writes the prompt that explains
# most of the ink. If that is under half of it, it writes nothing.


# %% 08. The data, and a judge
def is_held_out(prompt: str) -> bool:
    triangle_on_the_right = "beside" in prompt and prompt.endswith("triangle")
    small_cross_on_top = prompt.startswith("small cross above")
    large_ring_below = prompt.endswith("above large ring")
    return triangle_on_the_right or small_cross_on_top or large_ring_below


SEEN = [prompt for prompt in scenes.PROMPTS if not is_held_out(prompt)]
UNSEEN = [prompt for prompt in scenes.PROMPTS if is_held_out(prompt)]


def share_right(draw: Callable[[list[str]], Tensor], prompts: list[str], count: int) -> float:
    """Of `count` drawings, for the prompts in turn, the share that the judge reads rightly."""
    asked = [prompts[i % len(prompts)] for i in range(count)]
    read = scenes.read(draw(asked))
    right = [wanted == found for wanted, found in zip(asked, read, strict=True)]
    return sum(right) / count


if __name__ == "__main__":
    run.section("The grammar")
    run.report({"prompts: seen in training, held out": [len(SEEN), len(UNSEEN)]})
    run.check("the judge, on real drawings", share_right(scenes.draw, scenes.PROMPTS, 272), 1.0, 0)
    run.remark(
        "The judge reads every real drawing rightly, so any miss will be the model's.",
        "Print scenes.read(torch.randn(2, 1, 32, 32)). What does it make of noise?",
    )

# %% [markdown]
# ## Training
#
# As in Section 4.2, one prompt in ten is replaced by the null, here the empty prompt. The trained
# model is saved as `model.pt`. `load_model` reads it back, and so does `--model`.


# %% 09. Training, and the test
def train_on_prompts(run: Run) -> PromptModel:
    prompts = SEEN * 40  # forty drawings of each
    drawings = scenes.draw(prompts).to(run.device)  # [N, 1, 32, 32]
    all_tokens = tokenise(prompts).to(run.device)  # [N, LONGEST]
    trainer = trainer_for(PromptModel().to(run.device), Settings(), run.args.seed, "auto")

    def batch_loss() -> Tensor:
        rows = torch.randint(len(prompts), (48,), device=run.device)  # [B]
        dropped = torch.rand(len(rows), 1, device=run.device) < 0.1  # [B, 1] whole prompts
        tokens = torch.where(dropped, PADDING, all_tokens[rows])  # [B, LONGEST]
        return image_loss(trainer.network, drawings[rows], tokens)

    return trainer.fit(batch_loss, run.args.steps, run.args.quiet)


def load_model(path: str | Path, device: torch.device | str = "cpu") -> PromptModel:
    """The model that a run saved. `model.draw(["small ring"])` gives a drawing."""
    return rebuild_model(path, "text_conditioning", lambda saved: PromptModel(), device)


if __name__ == "__main__":
    run.section("A trained model")
    if run.args.model:  # saved by an earlier run
        model = load_model(run.args.model, run.device)
    else:
        model = train_on_prompts(run)
        save_model(run, "text_conditioning", model)
    run.report({"share right, of seen prompts": share_right(model.draw, SEEN, run.args.samples)})
    unseen_right = share_right(model.draw, UNSEEN, run.args.samples)
    enough = run.args.samples >= 200  # for a share that chance moves by 0.02 or so
    run.require("share right, of held-out prompts", unseen_right, least=0.85, when=enough)

    shown = [*UNSEEN[1::6], run.args.prompt]
    drawn = model.draw([prompt for prompt in shown for _ in range(8)])  # eight of each
    run.report({"the judge, on your --prompt": scenes.read(drawn[-1:])[0] or "unreadable"})
    run.show("samples", figures.samples(shown, drawn))
    run.remark(
        "After a full run it draws triangles on the right, though it has never seen one there.",
        "In PromptEncoder, leave self.position out, and train again. Which words go astray?",
    )

# %% [markdown]
# ## Who listens to which word?
#
# Attention's weights can be drawn. In each head, pixel $n$ gives word $m$ the weight
#
# $$w_{nm} = \operatorname{softmax}_m\big(q_n \cdot k_m / \sqrt d\big),$$
#
# where the softmax runs over the words that are present, and $d$ is the length of a head's query.
# Average over the heads, and lay the pixels out as a picture again. That is the word's **attention
# map**.


# %% 10. Attention maps
def attention_maps(queries: Tensor, keys: Tensor, present: Tensor, heads: int, H: int) -> Tensor:
    """The weight of each word at each pixel, averaged over the heads: [B, M, H, W].

    `queries` [B, H W, heads d] has the pixels in reading order, and `keys` is [B, M, heads d].
    In both, head i has the numbers i d to (i + 1) d - 1. `present` [B, M] is True for at least one
    word of each prompt; where it is False, the map is 0. A match may be huge, of either sign.
    """
    # BEGIN SOLUTION
    q = queries.unflatten(2, (heads, -1))  # [B, H W, heads, d]
    k = keys.unflatten(2, (heads, -1))  # [B, M, heads, d]
    d = q.shape[3]
    match = torch.einsum("bnhd,bmhd->bhmn", q, k) / math.sqrt(d)  # [B, heads, M, H W]
    match = torch.where(present[:, None, :, None], match, -math.inf)  # its exponential is 0
    weights = match.softmax(dim=2)  # [B, heads, M, H W] a pixel's weights sum to 1 over the words
    averaged = weights.mean(dim=1)  # [B, M, H W]
    return averaged.unflatten(2, (H, -1))
    # END SOLUTION


def maps_while_denoising(model: PromptModel, prompts: list[str], drawings: Tensor) -> Tensor:
    """The listener's maps [B, M, 8, 8], for these drawings under heavy noise."""
    device = next(model.parameters()).device
    sigma = torch.full([len(prompts)], 5.0, device=device)  # [B] where the layout is decided
    x = drawings.to(device) + 5 * torch.randn(drawings.shape, device=device)  # [B, 1, 32, 32]
    layer = next(m for m in model.modules() if isinstance(m, CrossAttention))
    rows, words, present = inputs_of(layer, lambda: model(x, sigma, tokenise(prompts).to(device)))
    return attention_maps(layer.query(rows), layer.key(words), present, layer.heads, H=8).cpu()


if __name__ == "__main__":
    run.section("Attention maps")
    asked = ["large square above small ring", "small ring beside large triangle"]
    drawn = model.draw(asked)  # [2, 1, 32, 32]
    maps = maps_while_denoising(model, asked, drawn)  # [2, 6, 8, 8] word 0 is the start
    halves = maps[0].unflatten(1, (2, 4)).mean(dim=(2, 3))  # [6, 2] each word's upper and lower
    run.report({'weight of "square": upper half, lower': halves[2]})
    run.report({'weight of "ring": upper half, lower': halves[5]})
    run.show("attention", figures.attention(asked, drawn, maps))
    run.remark(
        "After a full run each shape's word is heard most where that shape goes. No loss asked "
        "for this: it is simply how the network gets its error down.",
        "Exchange the two shapes in the first prompt. Do the maps follow the word, or its place?",
    )
    run.finish()
