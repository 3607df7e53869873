# %% [markdown]
"""
# Discrete flows: diffusion that jumps

Section 5.6 erased tokens. That is one of many ways to corrupt a string, and they share a theory,
which mirrors Lecture 3's. A point *drifts* with a velocity, while a token *jumps* at a rate. Ratios
of probabilities take the part of the score.

Short strings are few enough to list. So we need not sample to judge a sampler: we can push the
chance of every string through its steps. We do that for masking, for swapping tokens at random and
for guidance, and then for a trained model of DNA.

In shapes, B counts the strings of a batch, L the tokens of a string, and V the symbols of the data.
S counts the symbols of a noisy string: V, or V + 1 with a mask.

Notes: Section 5.11. Run the cells in order, or

```sh
python lecture_5/discrete_flows.py
python lecture_5/discrete_flows.py --data promoters.fasta --length 32
python lecture_5/discrete_flows.py --model outputs/discrete_flows/model.pt
```
"""

# %% 01. Setup
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, permutations
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cis6270 import plots
from cis6270.checkpoints import Checkpoint
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import in_parts
from cis6270.training import Trainer
from lecture_4.guidance import guide
from lecture_4.helpers.image_drawing import checked_labels
from lecture_4.helpers.saved_models import rebuild_model, save_model, take_folder
from lecture_5.helpers import sequence_figures as figures
from lecture_5.helpers.sequence_runs import (
    add_sequence_flags,
    config_of,
    keep_strings,
    sequences_from_flags,
)
from lecture_5.helpers.sequences import Sequences, all_strings, spelt
from lecture_5.latent_diffusion import Transformer
from lecture_5.masked_diffusion import TABLE

if __name__ == "__main__":
    steps = Count(2400, "training steps")
    samples = Count(500, "strings sampled at each scale of guidance", most=100_000)
    parser = lecture_parser("discrete_flows", "Diffusion that jumps", steps, samples)
    add_sequence_flags(parser)
    run = Run(parser, flags="")
    take_folder(run, "discrete_flows")
    run.introduce()
    # For the training cell: your own file, or else synthetic DNA.
    data = sequences_from_flags(run, "discrete_flows")
    run.remark(
        "Only cell 09 trains a network. Up to there, every denoiser and ratio is exact.",
        'For a quick look, write flags="--steps 20" in this cell and run it again.',
    )

# %% [markdown]
# ## Rates
#
# In a short time $dt$, a *Markov chain* jumps from the state $x$ to another state $y$ with the
# chance $R_{xy}\,dt$. The table $R$ holds the **rates**. On its diagonal we put minus the rate of
# leaving, so that each row sums to 0. Then the law $p_t$, a row of chances, changes by what flows
# in less what flows out:
#
# $$\frac{dp_t}{dt} = p_t\,R, \qquad \text{so} \qquad p_t = p_0\,e^{tR} .$$
#
# Our states are Section 5.6's strings of two bits, and each bit flips at the rate 1/2.

# %% 02. A chain that forgets
PAIR = TABLE.flatten()  # [4] the law of 00, 01, 10 and 11


def flip_rates() -> Tensor:
    """R [4, 4]. Two bits never flip at the very same moment."""
    strings = all_strings(V=2, length=2)  # [4, 2]
    differences = (strings[:, None] != strings[None, :]).sum(dim=2)  # [4, 4]
    jumps = 0.5 * (differences == 1).double()  # [4, 4]
    return jumps - torch.diag(jumps.sum(dim=1))


def pair_at(t: float) -> Tensor:
    """p_t [4]."""
    return PAIR @ torch.linalg.matrix_exp(t * flip_rates())


if __name__ == "__main__":
    run.section("The law of 00, 01, 10 and 11")
    for time in (0.0, math.log(2), 5.0):
        run.report({f"t = {time:.2f}": pair_at(time)})
    noised = pair_at(math.log(2))
    run.check("p(01) / p(00) at t = log 2", noised[1] / noised[0], 17 / 23, tolerance=1e-9)
    run.remark(
        "The bits forget each other, and the law ends uniform: that is this chain's pure noise.",
        "Work out the chance that one bit has flipped by t = log 2. Does it give 17/23?",
    )

# %% [markdown]
# ## Running it backwards
#
# Film many chains, and play the film backwards. Each jump from $y$ to $x$ is now one from $x$ to
# $y$, so the two flows of chance must be equal: $p_t(x)\,\bar R_{xy} = p_t(y)\,R_{yx}$. That is,
#
# $$\bar R_{xy} = R_{yx}\ \frac{p_t(y)}{p_t(x)} .$$
#
# So all that reversal needs is the **ratio** of a neighbour's chance to our own. Like a score, it
# says in which direction likelier states lie, and it needs no normalising constant.


# %% 03. The reverse rates
def reverse_rates(rates: Tensor, p: Tensor) -> Tensor:
    """The reverse chain's table [N, N], from R [N, N] and the positive law p [N] at this moment.

    In both tables a row is the state that we leave, and sums to 0.
    """
    # BEGIN SOLUTION
    ratios = p[None, :] / p[:, None]  # [N, N] p(y) / p(x), with a row for each x
    jumps = rates.T * ratios  # [N, N] right, but for its diagonal
    return jumps - torch.diag(jumps.sum(dim=1))
    # END SOLUTION


if __name__ == "__main__":
    run.section("From pure noise back to the data, in 1000 steps")
    law = torch.full([4], 0.25, dtype=torch.float64)
    h = 5 / 1000
    for step in range(1000):
        backwards = reverse_rates(flip_rates(), pair_at(5 - step * h))  # [4, 4]
        law = law + h * law @ backwards
    run.report({"the law at the end": law})
    run.check("largest gap to the data's", (law - PAIR).abs().max(), 0.0, tolerance=0.002)
    run.remark(
        "Jumps towards likelier strings are made quicker, and that rebuilds the agreement.",
        "Use flip_rates() itself in place of the reverse rates. Where does the law go?",
    )

# %% [markdown]
# ## A loss for ratios
#
# We do not know the ratio. But given the clean string $x_0$ we know
# $\rho = q_t(y \mid x_0) / q_t(x \mid x_0)$, and its mean, given $x$, is the ratio that we want.
# So, as in denoising score matching, we regress a guess $s$ on $\rho$. A squared error would let
# $s$ be negative. The **score entropy** does not, and is also least at the mean:
#
# $$\ell(s, \rho) = s - \rho + \rho\,\log\frac{\rho}{s} .$$
#
# Weigh it by $R_{yx}$, sum over $y$, and integrate over all time. The result bounds the model's
# surprise at the data. So for the true ratios it should be the data's entropy.


# %% 04. The score-entropy bound
def score_entropy_bound(guess: Callable[[Tensor], Tensor] = lambda ratios: ratios) -> float:
    """The bound for the two bits. `guess` makes s from the true ratios [T, x, y]."""
    log_t = torch.linspace(-18, 3.5, 400, dtype=torch.float64)  # [T] evenly in the logarithm
    t = log_t.exp()  # [T]
    q = torch.linalg.matrix_exp(t[:, None, None] * flip_rates())  # [T, x0, x]
    p = PAIR @ q  # [T, x]
    s = guess(p[:, None, :] / p[:, :, None])[:, None]  # [T, 1, x, y]
    rho = q[:, :, None, :] / q[:, :, :, None]  # [T, x0, x, y]
    loss = s - rho + rho * (rho / s).log()  # [T, x0, x, y]
    jumps = flip_rates().clamp(min=0)  # [y, x] without the diagonal
    mean_loss = torch.einsum("a,tax,yx,taxy->t", PAIR, q, jumps, loss)  # [T] `a` runs over x0
    return torch.trapezoid(mean_loss * t, log_t).item()  # as dt = t d(log t)


if __name__ == "__main__":
    run.section("The bound, in nats")
    entropy = -(PAIR * PAIR.log()).sum()
    run.check("with the true ratios, and entropy", score_entropy_bound(), entropy, 1e-5, places=5)
    run.report(
        {"with every ratio 1, and log 4": [score_entropy_bound(torch.ones_like), math.log(4)]}
    )
    run.remark(
        "It is the entropy, as Section 5.6's bound was. A model that knows nothing pays log 4.",
        "Pass torch.sqrt as the guess, a model that is too timid. What does it pay?",
    )

# %% [markdown]
# ## Two noises, and one denoiser
#
# In practice it is simpler to learn a denoiser, and get the rates from that. By the time $t$, from
# 0 to 1, let each token be replaced, with the chance $t$, by a draw from a law $\pi$:
#
# $$q_t(x^{(i)} \mid x_0^{(i)}) = (1 - t)\,[x^{(i)} = x_0^{(i)}] + t\,\pi(x^{(i)}).$$
#
# If $\pi$ always gives a mask, this is Section 5.6. If $\pi$ is *uniform*, a corrupt token looks
# like any other, and the model must first find the errors.
#
# Read that formula as a function of the clean symbol, and it is the token's **evidence**: $V$
# numbers, which hold all that the noisy token says. So we hand the denoiser the evidence. Then it
# needs to know neither the time nor the kind of noise. The perfect one is Bayes' rule: weigh each
# string of the data by the product of its tokens' evidence.

# %% 05. Evidence
Denoiser = Callable[[Tensor], Tensor]  # log evidence [B, L, V] -> logits of the clean tokens


def noises(V: int) -> dict[str, Tensor]:
    """Both laws pi [S]. Here the mask is the symbol after the last, V."""
    return {"masked": torch.tensor([0.0] * V + [1.0]), "uniform": torch.full([V], 1 / V)}


def log_evidence(x: Tensor, t: Tensor, pi: Tensor, V: int) -> Tensor:
    """log q_t(x | clean symbol), [B, L, V], for noisy strings x [B, L] at the times t [B or 1]."""
    t = t[:, None, None]  # [B or 1, 1, 1]
    same = x[:, :, None] == torch.arange(V, device=x.device)  # [B, L, V]
    q = (1 - t) * same + t * pi.to(t)[x][:, :, None]  # [B, L, V]
    return q.clamp(min=1e-30).log()  # finite, since guidance will subtract such logarithms


def perfect_denoiser(law: Tensor, V: int, length: int) -> Denoiser:
    """The exact denoiser of the law [V^L] of `all_strings`."""
    possible = law > 0  # [V^L]
    strings = F.one_hot(all_strings(V, length)[possible], V).double()  # [N, L, V]

    def denoise(evidence: Tensor) -> Tensor:
        fit = torch.einsum("blv,nlv->bn", evidence.double(), strings)  # [B, N] the log product
        posterior = torch.softmax(law[possible].log() + fit, dim=1)  # [B, N] of whole strings
        of_tokens = torch.einsum("bn,nlv->blv", posterior, strings)  # [B, L, V]
        return of_tokens.clamp(min=1e-300).log().to(evidence.dtype)

    return denoise


if __name__ == "__main__":
    run.section("The chance that the first bit is 0, at t = 1/2")
    denoise_pair = perfect_denoiser(PAIR, V=2, length=2)
    for name, seen in [("masked", [2, 0]), ("uniform", [0, 0]), ("uniform", [1, 0])]:
        told = log_evidence(torch.tensor([seen]), torch.tensor([0.5]), noises(2)[name], V=2)
        run.report({f"{name}, seeing {seen}": denoise_pair(told).softmax(dim=2)[0, 0, 0]})
    run.remark(
        "A mask (2) leaves it to the neighbour. Under uniform noise every bit is in doubt.",
        "Set t to 0.99, and to 0.01. Which of the three answers does not change?",
    )

# %% [markdown]
# ## The sampler
#
# If we knew the clean token, we could walk back exactly: a token that is corrupt at $t$ is mended
# by the earlier time $r$ with the chance $j = (t - r)/t$. We do not know it, so we draw it from the
# denoiser. For small steps this is exact, just as a flow may follow its mean velocity. Each token
# jumps, with the chance $j$, to a symbol drawn from the denoiser, and otherwise stays.
#
# With masks we may also *remask*: hide each visible token again with a chance $\eta$, so that an
# early mistake can be mended. To keep the right share of masks, $j$ then grows by
# $\eta\,(1 - t)/t$.


# %% 06. A step
def step_chances(
    denoise: Denoiser, x: Tensor, t: float, r: float, pi: Tensor, V: int, eta: float = 0.0
) -> Tensor:
    """The law [B, L, S] of each token after the step from t to r. `eta` is for masks alone."""
    S = len(pi)
    evidence = log_evidence(x, torch.tensor([t]), pi, V)  # [B, L, V]
    clean = denoise(evidence).softmax(dim=2)  # [B, L, V]
    clean = F.pad(clean, (0, S - V))  # [B, L, S] the mask is never the answer
    eta = min(eta, r / (1 - t)) if t < 1 else 0  # near the end, there is no time left to mend
    j = (t - r + eta * (1 - t)) / t
    stay = F.one_hot(x, S)  # [B, L, S]
    chances = (1 - j - eta) * stay + j * clean + eta * pi  # [B, L, S]
    return chances.clamp(min=0)  # rounding can leave a 0 just below


def falling_times(steps: int) -> list[float]:
    return [1 - k / steps for k in range(steps + 1)]


def sample_strings(
    denoise: Denoiser, n: int, length: int, pi: Tensor, V: int, steps: int
) -> Tensor:
    """n strings [n, L]. All tokens take each step together, independently."""
    x = torch.distributions.Categorical(pi).sample((n, length))  # [n, L] pure noise
    for t, r in pairwise(falling_times(steps)):
        chances = step_chances(denoise, x, t, r, pi, V)  # [n, L, S]
        x = torch.distributions.Categorical(chances).sample()  # [n, L]
    return x


if __name__ == "__main__":
    run.section("The share of 20,000 pairs whose bits differ, in 4 steps; the data have 0.2")
    for name, pi in noises(2).items():
        bits = sample_strings(denoise_pair, 20_000, 2, pi, V=2, steps=4)  # [20000, 2]
        run.report({name: (bits[:, 0] != bits[:, 1]).double().mean()})
    run.remark(
        "Both are too high, with a perfect denoiser: bits that jump together agree only by luck.",
        "Take 100 steps. Can you still tell the error from the noise of 20,000 draws?",
    )

# %% [markdown]
# ## The sampler's law, without sampling
#
# List every noisy string $x$, with its chance $p(x)$. In a step its tokens move independently, so
# the chance of going to $y$ is a product, and the new law is
#
# $$p'(y) = \sum_x p(x)\,\prod_i \text{chance}(y^{(i)} \mid x).$$
#
# A table of all $x$ against all $y$ would be large. So cut $y$ into two halves: the product is one
# factor for each half, and the sum over $x$ is then a product of two thin matrices.


# %% 07. Pushing a law through a step
def push_law(p: Tensor, chances: Tensor) -> Tensor:
    """p' [S^L], for N strings with the chances p [N], whose tokens have the next laws [N, L, S].

    The result is in counting order, where the last position changes fastest. L is 1 or more. Not
    every string need be among the N, so p need not sum to 1; do not rescale it.
    """

    # BEGIN SOLUTION
    def together(some: Tensor) -> Tensor:
        """The joint law [N, S^l] of l tokens [N, l, S] that are independent."""
        joint = some.new_ones(len(some), 1)  # [N, 1] of the empty string
        for token in some.unbind(dim=1):  # [N, S]
            joint = (joint[:, :, None] * token[:, None, :]).flatten(1)  # S times as many columns
        return joint

    half = chances.shape[1] // 2
    left = together(chances[:, :half])  # [N, S^half]
    right = together(chances[:, half:])  # [N, S^(L - half)]
    table = (p[:, None] * left).T @ right  # [S^half, S^(L - half)] summed over x
    return table.flatten()
    # END SOLUTION


def sampler_law(
    denoise: Denoiser, length: int, pi: Tensor, V: int, steps: int, eta: float = 0.0
) -> Tensor:
    """The law [V^L] of what `sample_strings` draws."""
    states = all_strings(len(pi), length)  # [S^L, L]
    p = pi.double()[states].prod(dim=1)  # [S^L] pure noise
    for t, r in pairwise(falling_times(steps)):
        live = p > 1e-8  # [S^L] we save time by dropping states that are all but impossible
        chances = step_chances(denoise, states[live], t, r, pi, V, eta)  # [N, L, S]
        p = push_law(p[live], chances.double())
    return p[(states < V).all(dim=1)]  # by the end no mask is left


def bits_differ(noise: str, steps: int, eta: float = 0.0) -> float:
    """The exact chance of 01 or 10, with the perfect denoiser."""
    law = sampler_law(perfect_denoiser(PAIR, 2, 2), 2, noises(2)[noise], 2, steps, eta)  # [4]
    return (law[1] + law[2]).item()


if __name__ == "__main__":
    run.section("The chance that the bits differ, in 4 and 16 steps; the data have 0.2")
    counts = [1, 2, 4, 8, 16, 32]
    ways = {"masked": ("masked", 0.0), "uniform": ("uniform", 0.0), "remasked": ("masked", 0.1)}
    errors = {}
    for name, (noise, eta) in ways.items():
        found = {count: bits_differ(noise, count, eta) for count in counts}
        run.report({name: [found[4], found[16]]}, places=6)
        errors[name] = (counts, [chance - 0.2 for chance in found.values()])
    # Both masks lift in the same step with the chance 1/4, and the bits then differ half the time.
    run.check("masked in 4 steps, by hand", bits_differ("masked", 4), 0.2 + 0.3 / 4, 1e-6)
    title = "More steps, a smaller error"
    axes = "steps", "excess chance that the bits differ"
    run.show("errors", plots.chart(title, errors, *axes, log="xy", markers=True))
    run.remark(
        "Plain masking wins here. Remasking cannot mend a perfect denoiser's mistakes for free: "
        "it makes more tokens jump together.",
        "Try eta = 0.5. Is more remasking better, or worse?",
    )

# %% [markdown]
# ## Guidance
#
# Classifier-free guidance acts on the logits just as it did on scores (Section 4.1). Does it sample
# the *tilted* law, proportional to $p(x)\,p(y \mid x)^s$, for a scale $s$?
#
# Take four bits. The first is fair, and each repeats the last with the chance 0.8. The label $y$
# likes ones: $p(y \mid x) = \operatorname{sigmoid}\big(2\,(\text{ones} - 3)\big)$. We unmask one
# token at a time, in a random order, so that guidance is the only source of error.


# %% 08. Guidance overshoots here too
def guided(unconditional: Denoiser, conditional: Denoiser, scale: float) -> Denoiser:
    if scale == 1:  # the first cancels, and need not be asked
        return conditional
    return lambda evidence: guide(unconditional(evidence), conditional(evidence), scale)


def tilted_bits(scale: float) -> Tensor:
    """The tilted law [16] of four bits. At 0 it is the data's, and at 1 the law given y."""
    bits = all_strings(V=2, length=4)  # [16, 4]
    repeats = (bits[:, 1:] == bits[:, :-1]).sum(dim=1).double()  # [16]
    log_p = repeats * math.log(0.8) + (3 - repeats) * math.log(0.2)  # [16] up to a constant
    log_label = F.logsigmoid(2 * (bits.sum(dim=1).double() - 3))  # [16]
    return torch.softmax(log_p + scale * log_label, dim=0)


def all_ones_by_guidance(scale: float) -> float:
    """The chance that guided unmasking writes 1111, averaged over the 24 orders."""
    plain, told = (perfect_denoiser(tilted_bits(s), V=2, length=4) for s in (0, 1))
    denoise = guided(plain, told, scale)
    total = 0.0
    for order in permutations(range(4)):
        x = torch.full((1, 4), 2)  # [1, 4] all masks
        chance = 1.0
        for place in order:
            evidence = log_evidence(x, torch.tensor([0.5]).double(), noises(2)["masked"], V=2)
            chance *= denoise(evidence).softmax(dim=2)[0, place, 1].item()
            x[0, place] = 1
        total += chance / 24
    return total


if __name__ == "__main__":
    run.section("The chance of 1111, at the scales 1, 2 and 3")
    run.report({"the tilt": [tilted_bits(scale)[-1] for scale in (1, 2, 3)]})
    run.report({"guidance": [all_ones_by_guidance(scale) for scale in (1, 2, 3)]})
    run.check("at the scale 1", all_ones_by_guidance(1), tilted_bits(1)[-1], tolerance=1e-9)
    run.remark(
        "At 1 guidance is exact. Above 1 it is surer than the tilt, as it was for Gaussians.",
        "Try the scale 0.5. On which side of the tilt is it then?",
    )

# %% [markdown]
# ## A trained model
#
# The network is Section 5.5's transformer. It reads the evidence, and *adds* its answer to the
# evidence's logarithm. By Bayes' rule, what it must learn is then just what the other tokens say.
# The loss is the cross-entropy of the clean tokens. One network serves both noises.
#
# The data are synthetic DNA: six bases, with the motif ATG planted at a random place. The other
# bases are mostly A and T in one class, and mostly G and C in the other. With `--data`, they are
# windows of your own file, and the classes of DNA are its halves with less and more G and C.
#
# The trained network is saved as `model.pt`. `load_model` reads it back, and so does `--model`.

# %% 09. Training
Corrupt = Callable[[Tensor, int], Tensor]  # (clean strings [B, L], V) -> log evidence [B, L, V]


class SequenceModel(nn.Module):
    """A denoiser of strings, which may be told a class. The label after the last means "any"."""

    def __init__(self, symbols: str, length: int, classes: Sequence[str]) -> None:
        super().__init__()
        self.symbols = symbols
        self.length = length
        self.classes = tuple(classes)
        width = 32 if len(symbols) <= 5 else 64  # DNA needs less than text
        self.transformer = Transformer(length, len(symbols), len(classes), width)

    def forward(self, evidence: Tensor, labels: Tensor) -> Tensor:
        """Logits [B, L, V], from the log evidence [B, L, V] and the labels [B]."""
        device = self.transformer.position.device  # the strings may be elsewhere
        beliefs = evidence.softmax(dim=2).to(device)  # [B, L, V] only ratios of evidence matter
        no_time = torch.zeros(1, device=device)
        inputs = 2 * beliefs  # [B, L, V] a tuned size, so that positions do not drown the tokens
        context = self.transformer(inputs, no_time, labels.to(device))  # [B, L, V]
        return evidence + context.to(evidence)

    def denoiser(self, labels: Tensor, guidance: float = 1) -> Denoiser:
        """For strings with these labels, [B], or [1] if all share one."""
        nulls = torch.full_like(labels, len(self.classes))
        return guided(partial(self, labels=nulls), partial(self, labels=labels), guidance)

    def draw_part(self, denoise: Denoiser, n: int) -> Tensor:
        V = len(self.symbols)
        return sample_strings(denoise, n, self.length, noises(V)["masked"], V, steps=64)

    @torch.no_grad()
    def draw(self, labels: Tensor | Sequence[int], guidance: float = 1) -> list[str]:
        """A string for each label."""

        def draw_some(some: Tensor) -> Tensor:
            return self.draw_part(self.denoiser(some, guidance), len(some))

        labels = checked_labels(labels, len(self.classes)).cpu()
        return spelt(in_parts(draw_some, labels, 1000), self.symbols) if len(labels) else []


def corrupt_both_ways(x0: Tensor, V: int) -> Tensor:
    """The log evidence [B, L, V] of the strings x0: half of them masked, and half swapped."""
    halves = []
    for clean, pi in zip(x0.tensor_split(2), noises(V).values(), strict=True):
        t = torch.rand(len(clean))  # [B / 2]
        replaced = torch.rand(clean.shape) < t[:, None]  # [B / 2, L]
        junk = torch.multinomial(pi, clean.numel(), replacement=True).reshape(clean.shape)
        halves.append(log_evidence(torch.where(replaced, junk, clean), t, pi, V))
    return torch.cat(halves)


def train_on_strings(
    run: Run, model: SequenceModel, data: Sequences, corrupt: Corrupt
) -> SequenceModel:
    """The model, trained to undo `corrupt`."""
    trainer = Trainer(model.to(run.device), lr=2e-2, seed=run.args.seed)
    B = max(24, 1536 // model.length)  # about the same number of tokens, whatever the length
    V = len(data.symbols)

    def batch_loss() -> Tensor:
        rows = torch.randint(len(data.tokens), (B,))  # [B]
        x0 = data.tokens[rows]  # [B, L]
        # We hide two labels in three, since "any class" is by far the harder law to learn.
        labels = torch.where(torch.rand(B) < 2 / 3, len(data.classes), data.labels[rows])  # [B]
        logits = trainer.network(corrupt(x0, V).to(run.device), labels)  # [B, L, V]
        return F.cross_entropy(logits.transpose(1, 2), x0.to(run.device))

    return trainer.fit(batch_loss, run.args.steps, run.args.quiet)


def held_out_losses(model: SequenceModel, data: Sequences, corrupt: Corrupt) -> list[Tensor]:
    """The model's loss on unseen strings, and that of knowing only how common each symbol is."""
    V = len(data.symbols)
    x0 = data.held_out[torch.randint(len(data.held_out), (1000,))]  # [1000, L]
    evidence = corrupt(x0, V)  # [1000, L, V]
    counts = 1 + torch.bincount(data.tokens.flatten(), minlength=V)  # [V] never 0
    guesses = model(evidence, torch.tensor([len(data.classes)])), evidence + counts.log()
    return [F.cross_entropy(logits.transpose(1, 2), x0) for logits in guesses]


def load_model(path: str | Path, device: torch.device | str = "cpu") -> SequenceModel:
    """The network that a run saved. `model.draw([1] * 5, guidance=2)` gives five strings."""

    def untrained(saved: Checkpoint) -> SequenceModel:
        return SequenceModel(*(saved.config[name] for name in ("symbols", "length", "classes")))

    return rebuild_model(path, "discrete_flows", untrained, device)


if __name__ == "__main__":
    run.section("A trained network")
    if run.args.model or data is None:  # saved by an earlier run
        model = load_model(run.args.model, run.device)
    else:
        model = SequenceModel(data.symbols, data.tokens.shape[1], data.classes)
        model = train_on_strings(run, model, data, corrupt_both_ways)
        save_model(run, "discrete_flows", model, config_of(data))
    if data is not None:
        losses = held_out_losses(model, data, corrupt_both_ways)
        run.report({"held-out loss: model, frequencies alone": losses})
    any_class = len(model.classes)
    keep_strings(run, model.draw([any_class] * run.args.samples))
    run.remark(
        "After a full run on the synthetic DNA, nearly every sample holds ATG somewhere.",
        "Give --data a text file of your own. How long are the words that it learns to spell?",
    )

# %% [markdown]
# ## Is its law right?
#
# Samples that hold the motif could still come in the wrong proportions. But there are only $4^6$
# strings, so we push the whole law through the sampler, with the network in it. We compare laws by
# their **total variation**, the share of the chance that would have to be moved:
#
# $$\text{TV} = \tfrac12 \sum_x \big|\,p_\text{model}(x) - p_\text{data}(x)\,\big| .$$
#
# The perfect denoiser shows how much of that is the sampler's own fault.


# %% 10. The law of the model, and guidance
def total_variation(first: Tensor, second: Tensor) -> float:
    return (first - second).abs().sum().item() / 2


def share_of_gc(strings: list[str]) -> float:
    letters = "".join(strings)
    return (letters.count("G") + letters.count("C")) / len(letters)


if __name__ == "__main__":
    run.section("Total variation from the true law")
    if data is None or data.law is None:
        run.report({"the exact law": "skipped: it is known only for the synthetic DNA"})
    else:
        jumps = 3 if run.trial else 64  # steps of the sampler
        truth = data.law[any_class]  # [4096]
        laws = {}
        for name, pi in noises(4).items():
            laws[name] = sampler_law(model.denoiser(torch.tensor([any_class])), 6, pi, 4, jumps)
            best = sampler_law(perfect_denoiser(truth, 4, 6), 6, pi, 4, jumps)  # [4096]
            run.report({f"{name}, with the perfect denoiser": total_variation(best, truth)})
            run.require(f"{name}, with the model", total_variation(laws[name], truth), most=0.1)
        told = sampler_law(model.denoiser(torch.tensor([1])), 6, noises(4)["masked"], 4, jumps)
        run.require("masked, told GC-rich", total_variation(told, data.law[1]), most=0.1)
        run.show("laws", figures.laws(truth, laws))
    if model.classes:
        gc_rich = [1] * run.args.samples
        shares = [share_of_gc(model.draw(gc_rich, guidance=scale)) for scale in (0, 1, 3)]
        run.report({"share of G and C, at the scales 0, 1, 3": shares})
    run.remark(
        "After a full run both laws are close to the truth. Guidance squeezes out the A and T of "
        "the background, and leaves those of the motif.",
        "Set jumps to 8. Which noise suffers more from haste?",
    )
    run.finish()
