# %% [markdown]
"""
# Masked diffusion, for tokens

Text is a string of *tokens*, each one symbol of a fixed vocabulary. A symbol cannot take a little
Gaussian noise, but it can be erased. So hide each token with probability t, and learn to fill the
blanks. Filling several at once is faster than writing left to right, and has a cost, which we
compute exactly and then see on strings of nested brackets.

In the shapes, B counts the strings of a batch, L the tokens of a string, and V the vocabulary.

Notes: Section 5.6. Run the cells in order, or

```sh
python lecture_5/masked_diffusion.py
python lecture_5/masked_diffusion.py --data story.txt
python lecture_5/masked_diffusion.py --model outputs/masked_diffusion/model.pt
```
"""

# %% 01. Setup
import math
from collections.abc import Callable, Sized
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cis6270 import plots
from cis6270.checkpoints import Checkpoint
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import in_parts
from cis6270.training import Trainer
from lecture_4.helpers.saved_models import rebuild_model, save_model, take_folder
from lecture_5.helpers import token_figures as figures
from lecture_5.helpers.sequence_runs import (
    add_sequence_flags,
    config_of,
    keep_strings,
    sequences_from_flags,
)
from lecture_5.helpers.sequences import tokens_of
from lecture_5.latent_diffusion import Transformer

if __name__ == "__main__":
    steps = Count(3000, "training steps")
    samples = Count(1000, "strings sampled", most=100_000)
    parser = lecture_parser("masked_diffusion", "Diffusion by erasing", steps, samples)
    add_sequence_flags(parser)
    run = Run(parser, flags="")
    take_folder(run, "masked_diffusion")
    run.introduce()
    # For the training cell: your own file, or else no data.
    data = sequences_from_flags(run, "masked_diffusion", default=None)
    run.remark(
        "Only cell 09 trains a network. The others need none.",
        'For a quick look, write flags="--steps 20" in this cell and run it again.',
    )

# %% [markdown]
# ## Erasing
#
# What takes the place of noise? Each token draws its own time, uniformly between 0 and 1. At that
# time it turns into a special symbol, the *mask*, and it stays one. A state that is never left is
# called an **absorbing state**, and this is also known as absorbing diffusion. At time $t$ each
# token is masked with probability $t$: the string $x_t$ is clean at 0, and all masks at 1.

# %% 02. The forward process
MASK = -1  # real tokens are numbered from 0


def absorb(tokens: Tensor, t: Tensor, uniform: Tensor) -> Tensor:
    """A copy of `tokens` [B, L], with MASK wherever `uniform` [B, L] is below its row's t [B]."""
    # BEGIN SOLUTION
    erased = uniform < t[:, None]  # [B, L] the tokens whose time has come
    return torch.where(erased, MASK, tokens)
    # END SOLUTION


if __name__ == "__main__":
    run.section("Erasing a sentence, with _ for the mask")
    sentence = torch.tensor([[ord(letter) for letter in "the cat sat on the mat"]])  # [1, L]
    own_times = torch.rand(sentence.shape)  # [1, L] drawn once, so that only t changes
    for time in (0.0, 0.25, 0.5, 0.75, 1.0):
        codes = absorb(sentence, torch.tensor([time]), own_times)[0].tolist()
        run.report({f"t = {time}": "".join("_" if code == MASK else chr(code) for code in codes)})
    run.remark(
        "A token is either untouched or gone, and once gone it never comes back.",
        "Write a sentence of your own. Up to which t can a friend fill in the blanks?",
    )

# %% [markdown]
# ## The loss, and why it divides by t
#
# A *predictor* looks at $x_t$, and gives each position $i$ a probability for every symbol. Its
# *surprise* at the true token $x^{(i)}$ is $-\log p(x^{(i)} \mid x_t)$, in *nats*, as the logarithm
# is the natural one. This is the cross-entropy of any classifier. We write $p$ for a model's
# probabilities, and $p_\text{data}$ for the true ones of the data.
#
# To generate, we run time backwards and reveal the tokens. A string costs the surprise at each of
# its tokens, paid once, at the moment when that token is revealed. Which moment is that? A token
# that is masked at time $t$ was erased at a time spread evenly between 0 and $t$. So in the next
# short stretch $dt$ backwards it is revealed with probability $dt / t$. Adding up the stretches,
#
# $$-\log p(x) \le \int_0^1 \frac1t\ E \sum_{i\ \text{masked}} -\log p(x^{(i)} \mid x_t)\ dt ,$$
#
# where $E$ averages over which tokens are masked. It is a *bound*, and not an equality, because it
# averages the cost over all orders of revealing, as the notes show. Training lowers it.


# %% 03. The bound
def bound(logits: Tensor, tokens: Tensor, noisy: Tensor, t: Tensor) -> Tensor:
    """The integrand above for each string, [B], in nats, from the logits [B, L, V] for `noisy`.

    The softmax of the logits over V is the predictor's p. `tokens` [B, L] is the clean x, `noisy`
    [B, L] is x_t, and t is [B], all above 0. A string with no mask costs 0.
    Logits may be so large that their `exp` overflows, and so far apart that a p rounds to 0.
    """
    # BEGIN SOLUTION
    by_symbol = logits.transpose(1, 2)  # [B, V, L] as cross_entropy wants them
    surprise = F.cross_entropy(by_symbol, tokens, reduction="none")  # [B, L]
    surprise = torch.where(noisy == MASK, surprise, 0)  # [B, L] a visible token costs nothing
    return surprise.sum(dim=1) / t
    # END SOLUTION


if __name__ == "__main__":
    run.section("A blind guess at 8 tosses of a coin, which should cost 8 log 2 = 5.5452")
    tosses = torch.randint(2, (1, 8))  # [1, 8]
    blind = torch.zeros(1, 8, 2)  # [1, 8, 2] equal logits: heads and tails are as likely
    evenly = (torch.arange(8)[None] + 0.5) / 8  # [1, 8] so that exactly 8 t tokens are masked
    for time in (0.25, 0.5, 1.0):
        now = torch.tensor([time])
        cost = bound(blind, tosses, absorb(tosses, now, evenly), now)
        run.report({f"bound at t = {time}": cost.item()})
    run.remark(
        "Only a share t of the tokens is masked. Dividing by t lets them stand for all eight.",
        "Multiply cost by time, to undo the weight. Which times would training then neglect?",
    )

# %% [markdown]
# ## A predictor that we know
#
# Take the smallest language with any grammar: strings of two tokens, each 0 or 1, which agree four
# times in five. Its whole law is a table of four probabilities, and the best predictor can be
# read from it. If the other token is visible we condition on it, and if not we sum over it:
#
# $$p(x^{(1)} \mid x^{(2)}) = \frac{p_\text{data}(x^{(1)}, x^{(2)})}{p_\text{data}(x^{(2)})}, \qquad
# p(x^{(1)}) = \sum_{x^{(2)}} p_\text{data}(x^{(1)}, x^{(2)}).$$

# %% 04. Two tokens
Predictor = Callable[[Tensor], Tensor]  # tokens [B, L], some of them MASK -> logits [B, L, V]

# TABLE[i, j] is the probability of the string (i, j). It is symmetric: one rule serves both tokens.
TABLE = torch.tensor([[0.4, 0.1], [0.1, 0.4]], dtype=torch.float64)


def table_predictor(noisy: Tensor) -> Tensor:
    """The exact log p(token | the other token, if it is visible): [B, 2, 2] for `noisy` [B, 2]."""
    alone = TABLE.sum(dim=1)  # [V] the law of one token, with nothing known of the other
    given_0 = TABLE[0] / alone[0]  # [V] its law if the other token is 0
    given_1 = TABLE[1] / alone[1]  # [V] and if the other is 1

    other = noisy.flip(dims=[1])  # [B, 2] at each position, the token of the other position
    other = other.unsqueeze(2)  # [B, 2, 1] to choose among laws of V numbers
    if_visible = torch.where(other == 0, given_0, given_1)  # [B, 2, V]
    p = torch.where(other == MASK, alone, if_visible)  # [B, 2, V]
    return p.log()


if __name__ == "__main__":
    run.section("Two tokens that agree four times in five")
    for name, neighbour in {"0": 0, "1": 1, "masked": MASK}.items():
        chances = table_predictor(torch.tensor([[MASK, neighbour]])).exp()  # [1, 2, V]
        run.report({f"p(first is 0, 1) if the second is {name}": chances[0, 0]})
    run.remark(
        "A visible neighbour turns an even guess into four to one. The time t is never needed.",
        "Put 0.25 everywhere in TABLE. What does a neighbour tell you then? Change it back.",
    )

# %% [markdown]
# ## How low can the bound go?
#
# Averaged over the data, a model's surprise is $-\sum_x p_\text{data}(x) \log p(x)$. That is least
# when the model is right, $p = p_\text{data}$, and is then the data's **entropy**. Does the
# best predictor's bound get that low? With two tokens we can work it out with no sampling.
# There are four strings and four ways to mask each, and a way that masks $m$ of the two tokens has
# the probability $t^m (1 - t)^{2 - m}$.


# %% 05. The best bound
def optimal_bound() -> float:
    """The bound of `table_predictor`: averaged over strings and masks, and integrated over t."""
    t = (torch.arange(100, dtype=torch.float64) + 0.5) / 100  # [100] middles of equal stretches
    average = torch.zeros_like(t)  # [100] the integrand at each time
    for string in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        tokens = torch.tensor(string).expand(len(t), 2)  # [100, 2] a copy for each time
        for masked in [(False, False), (False, True), (True, False), (True, True)]:
            noisy = torch.where(torch.tensor(masked), MASK, tokens)  # [100, 2]
            m = sum(masked)
            chance = TABLE[string] * t**m * (1 - t) ** (2 - m)  # [100] of this string, so masked
            cost = bound(table_predictor(noisy), tokens, noisy, t)  # [100]
            average = average + chance * cost
    return average.mean().item()  # an integral from 0 to 1 is a mean over t


if __name__ == "__main__":
    run.section("The best predictor's bound")
    entropy = -(TABLE * TABLE.log()).sum()
    run.check("optimal bound, and entropy", optimal_bound(), entropy, tolerance=1e-9, places=5)
    run.remark(
        "The bound is exactly the entropy: with true predictions, every order costs the same.",
        "In optimal_bound, try 0 * table_predictor(noisy), a blind guess. Is it log 4? Then undo.",
    )

# %% [markdown]
# ## Decoding
#
# Sampling a string is called *decoding*. Start with every token masked, and choose a random order
# of the positions: each string has its own, and all orders are equally likely. In each step, show
# the predictor the strings as they stand, and reveal the next few positions of each. A position's
# token is drawn from the softmax of its own logits, independently of all other draws. A token that
# has been revealed never changes.
#
# Fewer steps are quicker, but tokens revealed in the same step are drawn independently: neither
# sees the other. We measure the harm by the Kullback-Leibler (KL) divergence, which is 0 only
# between equal laws. From the true law to that of independent draws it is the tokens' **mutual
# information**:
#
# $$\text{KL} = \sum_x p_\text{data}(x)\,
# \log \frac{p_\text{data}(x)}{p_\text{data}(x^{(1)})\,p_\text{data}(x^{(2)})} .$$


# %% 06. Parallel decoding
@torch.no_grad()
def parallel_decode(
    predictor: Predictor,
    n: int,
    length: int,
    steps: int,
    watch: Callable[[Tensor], object] | None = None,
) -> Tensor:
    """n strings [n, L] of L = `length` tokens, as integers, decoded in 1 to L `steps`.

    The numbers of tokens that a string gains in its steps differ by one at most, and add up to L.
    Each step calls the predictor once, on all n strings; only its logits [n, L, V] tell you V.
    A logit may be -inf, or so large that its `exp` overflows.
    If `watch` is given, call it after each step with the strings [n, L]. It may keep that tensor,
    which must therefore never change again.
    n may be 40,000, so work on all the strings at once, with no Python loop over them.
    """
    # BEGIN SOLUTION
    tokens = torch.full((n, length), MASK)  # [n, L]
    order = torch.rand(n, length).argsort(dim=1)  # [n, L] each string's positions, shuffled
    rows = torch.arange(n).unsqueeze(1)  # [n, 1] so that each string is indexed by its own places
    for places in order.tensor_split(steps, dim=1):  # [n, about L / steps] this step's positions
        logits = predictor(tokens)  # [n, L, V]
        drawn = torch.distributions.Categorical(logits=logits).sample()  # [n, L] one for each place
        tokens = tokens.clone()  # whoever was shown the last state may have kept it
        tokens[rows, places] = drawn[rows, places]  # the other draws are thrown away
        if watch is not None:
            watch(tokens)
    return tokens
    # END SOLUTION


def parallel_cost() -> float:
    """The KL from the table to what `table_predictor` gives when both tokens are drawn at once."""
    all_masked = torch.tensor([[MASK, MASK]])  # [1, 2]
    p_first, p_second = table_predictor(all_masked)[0].exp()  # [V] each
    independent = torch.outer(p_first, p_second)  # [V, V] the product of the two tokens' own laws
    return (TABLE * (TABLE / independent).log()).sum().item()


if __name__ == "__main__":
    run.section("One token at a time, or both at once")
    run.report({"KL of drawing both at once": parallel_cost()}, places=5)
    for count, exact in [(2, 0.8), (1, 0.5)]:
        twos = parallel_decode(table_predictor, n=40_000, length=2, steps=count)  # [40000, 2]
        agreement = (twos[:, 0] == twos[:, 1]).double().mean()
        # A share of 40,000 draws errs by 0.0025 or less. We allow six times that.
        run.check(f"share that agree, {count} step(s)", agreement, exact, tolerance=0.015)
    run.remark(
        "In one step the tokens agree only by luck, though the predictor is perfect. No training "
        "removes this cost; only more steps do.",
        "Work out log 4 minus the last cell's entropy. Why is it this KL?",
    )

# %% [markdown]
# ## A toy grammar
#
# Now a language that takes some learning: strings of 8 brackets of three kinds, properly nested,
# such as `([]{})[]`. Which bracket may stand in one place depends on others far away.
#
# We can list the whole language. Every nested string is an opening bracket, a nested string
# *inside*, the matching closing bracket, and a nested string *after* it. Either may be empty. In
# the example, `[]{}` is inside and `[]` comes after.

# %% 07. Nested brackets
SYMBOLS = "([{)]}"  # token 0 is "(", token 1 is "[", and so on
LENGTH = 8


def nested(pairs: int) -> list[str]:
    """Every properly nested string of this many pairs of brackets."""
    if pairs == 0:
        return [""]
    strings = []
    for pairs_inside in range(pairs):  # the first pair encloses this many of the others
        insides = nested(pairs_inside)
        afters = nested(pairs - 1 - pairs_inside)
        for brackets, inside, after in product(["()", "[]", "{}"], insides, afters):
            strings.append(brackets[0] + inside + brackets[1] + after)
    return strings


def tokenise(strings: list[str]) -> Tensor:
    """Strings of brackets as tokens [B, L]."""
    return tokens_of(strings, SYMBOLS)


def spell(tokens: Tensor, symbols: str = SYMBOLS) -> list[str]:
    """Tokens [B, L] as strings of these symbols, with _ for a mask."""
    strings = []
    for row in tokens.tolist():
        letters = ["_" if token == MASK else symbols[token] for token in row]
        strings.append("".join(letters))
    return strings


if __name__ == "__main__":
    run.section("Synthetic strings of nested brackets")
    grammar = nested(LENGTH // 2)
    run.report({"some valid strings": "  ".join(grammar[::250])})
    run.report({"valid strings, and all strings": [len(grammar), len(SYMBOLS) ** LENGTH]})
    run.remark(
        "Fewer than one string in a thousand is valid, so a model will not pass by luck.",
        "Print nested(2), and find the inside and the after of each string.",
    )

# %% [markdown]
# ## A network that fills blanks
#
# The predictor is the `Transformer` of Section 5.5. It maps $L$ vectors and a time to $L$ new
# vectors of the same size, and each of those can depend on all $L$ positions. It is built from
# `tokens`, which there is the count $L$, and `channels`, the size of a vector.
#
# Since it reads vectors, each token becomes a *one-hot* vector: all zeros, but for a 1 at its
# symbol. The mask is read as a seventh symbol, and never written. The network needs no time: given
# which tokens are visible, $t$ says nothing more about the hidden ones.


# %% 08. The network
class TokenModel(nn.Module):
    """A `Predictor` for strings of these symbols and this length: by default, our brackets."""

    def __init__(self, symbols: str = SYMBOLS, length: int = LENGTH) -> None:
        super().__init__()
        self.symbols = symbols
        self.length = length
        self.transformer = Transformer(tokens=length, channels=len(symbols) + 1)

    def forward(self, tokens: Tensor) -> Tensor:
        V = len(self.symbols)
        # `position` is one of the transformer's weights, and tells us which device they are on.
        device = self.transformer.position.device  # the strings may be elsewhere
        symbols = torch.where(tokens == MASK, V, tokens)  # [B, L] the mask becomes symbol V
        one_hot = F.one_hot(symbols, V + 1).float().to(device)  # [B, L, V + 1]
        no_time = torch.zeros(1, device=device)  # the transformer asks for one, so always say 0
        output = self.transformer(one_hot, no_time)  # [B, L, V + 1]
        logits = output[:, :, :V]  # [B, L, V] without the mask's, which is never the answer
        return logits.to(tokens.device)

    def draw(self, labels: Sized, steps: int | None = None) -> Tensor:
        """A string for each label, as tokens [B, L]. With no classes, only their number counts."""
        return parallel_decode(
            self, len(labels), self.length, self.length if steps is None else steps
        )


if __name__ == "__main__":
    run.section("An untrained network")
    puzzle = tokenise(["([]{})[]"])  # [1, 8]
    puzzle[0, 5] = MASK
    guesses = TokenModel()(puzzle).softmax(dim=2)  # [1, 8, 6]
    run.report({"it reads": spell(puzzle)[0], "its chances for ( [ { ) ] }": guesses[0, 5]}, 2)
    run.remark(
        "Only ) fits the blank, but an untrained network spreads its bets over all six symbols.",
        "Mask position 0 as well. Which answers fit then, and why must the two blanks agree?",
    )

# %% [markdown]
# ## Learning the grammar
#
# A training step estimates the bound's integral with one time for each string: mask the string at
# that time, predict, and take the `bound`. The times of a batch are spread evenly, which is called
# *stratified* sampling, and gives a steadier mean than independent times do.
#
# We average over the times above 0.01 only: below that, a rare mask would weigh more than 100.
# Those are the easiest times, as nearly every token is visible. So leaving them out raises the
# estimate a little, by about 1% at most, and it can still be compared with the entropy.
#
# All valid strings are equally likely, so the entropy is the logarithm of their number. That is
# the lowest that the bound can go. With `--data` we learn windows of your own text or FASTA file
# instead, whose entropy nobody knows.
#
# The trained network is saved as `model.pt`. `load_model` reads it back, and so does `--model`.


# %% 09. Training
def string_bounds(model: Predictor, tokens: Tensor) -> Tensor:
    """An estimate of each string's bound, [B], for clean strings `tokens` [B, L]."""
    B = len(tokens)
    device = tokens.device
    offset = torch.rand((), device=device)  # one random number moves the whole comb of times
    teeth = torch.arange(B, device=device)  # [B]
    comb = (teeth + offset) / B  # [B] one point in each of B equal stretches of [0, 1)
    t = 1 - 0.99 * comb  # [B] evenly from 1 down to 0.01; which way they run does not matter
    noisy = absorb(tokens, t, torch.rand(tokens.shape, device=device))  # [B, L]
    logits = model(noisy)  # [B, L, V]
    return bound(logits, tokens, noisy, t)


def mean_bound(model: Predictor, language: Tensor, n: int) -> Tensor:
    """The loss: the mean bound of n strings, drawn from the valid ones, `language` [all, L]."""
    rows = torch.randint(len(language), (n,), device=language.device)  # [n]
    return string_bounds(model, language[rows]).mean()


def train_predictor(run: Run, language: Tensor, symbols: str = SYMBOLS) -> TokenModel:
    """A `TokenModel`, trained on the strings `language` [all, L]."""
    length = language.shape[1]
    B = max(24, 768 // length)  # 96 strings of brackets, and fewer of longer ones
    network = TokenModel(symbols, length).to(run.device)  # below, `trainer.network` is this network
    # Twice the course's usual rate. Every step does the same work, so a GPU may `replay` it.
    trainer = Trainer(network, lr=1e-2, seed=run.args.seed, replay=True)
    batch_loss = partial(mean_bound, trainer.network, language.to(run.device), n=B)
    # `fit` takes an optimiser step on each batch_loss(). It returns a frozen copy of the network,
    # in evaluation mode, whose weights are an average over the recent steps.
    return trainer.fit(batch_loss, run.args.steps, run.args.quiet)


def load_model(path: str | Path, device: torch.device | str = "cpu") -> TokenModel:
    """The network that a run saved. `spell(model.draw([0] * 5))` gives five strings."""

    def untrained(saved: Checkpoint) -> TokenModel:
        return TokenModel(saved.config.get("symbols", SYMBOLS), saved.config.get("length", LENGTH))

    return rebuild_model(path, "masked_diffusion", untrained, device)


if __name__ == "__main__":
    run.section("A trained network")
    valid_tokens = tokenise(grammar)  # [1134, 8]
    knows_brackets = data is None
    if run.args.model:  # saved by an earlier run
        trained = load_model(run.args.model, run.device)
        knows_brackets = (trained.symbols, trained.length) == (SYMBOLS, LENGTH)
    elif data is None:
        trained = train_predictor(run, valid_tokens)
        save_model(run, "masked_diffusion", trained)
    else:
        trained = train_predictor(run, data.tokens, data.symbols)
        save_model(run, "masked_diffusion", trained, config_of(data))

    if knows_brackets:
        reached = mean_bound(trained, valid_tokens, n=4096)
        run.report({"bound of the model, and entropy": [reached, math.log(len(grammar))]})
    elif data is not None:
        reached = mean_bound(trained, data.held_out, n=1024)
        blind_cost = trained.length * math.log(len(trained.symbols))
        run.report({"held-out bound, and a blind guess's": [reached, blind_cost]})
    run.remark(
        "After a full run on the brackets, the bound is close to the entropy.",
        "Give --data a text file of your own. How many nats does a letter cost?",
    )

# %% [markdown]
# ## How few steps will do?
#
# We decode with the one network, in fewer steps and in more, and count the valid strings. Your own
# data have no such test, so of those we only write samples, one token at a time.


# %% 10. Decoding in a few steps
def compare_step_counts(run: Run, trained: Predictor) -> None:
    valid = set(nested(LENGTH // 2))
    counts = [1, 2, 3, 4, 6, LENGTH]
    shares = []
    films = {}
    for count in counts:
        film: list[Tensor] = []  # the strings after each step
        decoded = parallel_decode(trained, run.args.samples, LENGTH, count, watch=film.append)
        written = spell(decoded)
        well_nested = [string for string in written if string in valid]
        share = len(well_nested) / len(written)
        shares.append(share)
        films[count] = [spell(state) for state in film]
        run.report({f"share valid in {count} step(s)": [share, "  ".join(written[:3])]})
    enough = run.args.samples >= 500  # for a share that chance moves by less than 0.01
    run.require("share valid, one token at a time", shares[-1], least=0.95, when=enough)

    for step, state in enumerate(film, start=1):  # of the last decoding, one token at a time
        run.report({f"three strings after step {step}": "  ".join(spell(state[:3]))})
    run.show("unmasking", figures.unmasking(films[LENGTH], films[4], valid))
    title = "Tokens drawn together do not agree"
    axes = "decoding steps", "share of valid strings"
    run.show("validity", plots.chart(title, {"valid": (counts, shares)}, *axes, markers=True))


if __name__ == "__main__":
    run.section("Decoding")
    if knows_brackets:
        compare_step_counts(run, trained)
    else:
        own_strings = in_parts(trained.draw, torch.zeros(run.args.samples), size=1000)
        keep_strings(run, spell(own_strings, trained.symbols))
    run.remark(
        "After a full run nearly every string is valid in 8 steps, and hardly any in 1. It is the "
        "same network: brackets that are revealed together cannot see each other. The few that "
        "fail in 8 steps are the network's own errors.",
        "Print spell(parallel_decode(trained, 10, LENGTH, 4)). Which brackets do not match?",
    )
    run.finish()
