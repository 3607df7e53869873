# %% [markdown]
"""
# Tuning a model to a reward

Section 5.9 steered a model towards a reward, and paid for it with every sample. *Tuning* pays once:
it changes the weights, so that plain samples come out well rewarded.

But a model that is only told to earn reward will cheat. So we also charge it for straying from
what it was. We find the exact law that this should give, and a trap on the way to it. Then we tune
the image model, through small *adapters*, and lower the charge until it cheats.

Notes: Section 5.10. Run the cells in order, or

```sh
python lecture_5/reward_tuning.py
python lecture_5/reward_tuning.py --model outputs/reward_tuning/model.pt
```
"""

# %% 01. Setup
import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cis6270.runner import Count, Run, lecture_parser
from cis6270.training import Trainer
from lecture_3.dsm_loss import MLP
from lecture_3.exact_denoiser import Mixture, Model, gaussian, log_density, posterior_mean, shares
from lecture_3.sampling import Level, ddpm_posterior
from lecture_4.helpers.image_runs import add_checkpoint_flag
from lecture_4.helpers.image_settings import Settings
from lecture_4.helpers.saved_models import add_model_flag, take_folder
from lecture_4.image_diffusion import Block, ImageModel, shared_model
from lecture_5.fid import yardstick
from lecture_5.flow_maps import two_humps
from lecture_5.helpers import tuning_figures as figures
from lecture_5.helpers.comparison import class_judge, sheet_of_rows, show_saved
from lecture_5.helpers.generators import ImageGenerator, load_generator
from lecture_5.helpers.training_data import add_data_flag, check_data_flag
from lecture_5.masked_diffusion import TABLE

if __name__ == "__main__":
    steps = Count(180, "tuning steps on the line; each image model takes a third as many")
    samples = Count(200, "images judged", most=100_000, least=2)
    parser = lecture_parser("reward_tuning", "Tuning to a reward", steps, samples)
    add_checkpoint_flag(parser)
    add_model_flag(parser)
    add_data_flag(parser)
    run = Run(parser, flags="")
    check_data_flag(run)
    take_folder(run, "reward_tuning", trains_others=True)
    run.introduce()
    run.remark(
        "Cells 06 and 08 train: a small network on the line, and then the image model three times.",
        'For a quick look, write flags="--steps 20" in this cell and run it again.',
    )

# %% [markdown]
# ## The goal is a tilt
#
# Let $p$ be the model's law now, and $q$ its law after tuning. We want a high mean reward $r$, and
# we charge for the Kullback-Leibler (KL) divergence from $p$, at a rate $\beta$:
#
# $$\text{maximise}\quad E_q[r] - \beta\,\text{KL}(q \,\|\, p).$$
#
# The notes show that the best $q$ is the **tilted law**, where $Z$ makes it sum to 1:
#
# $$q(x) = p(x)\,e^{r(x) / \beta} \,/\, Z .$$
#
# Take $\beta = 1$ and a reward $r = b\,x$. Completing the square, a hump $N(\mu, s^2)$ moves to
# $N(\mu + b s^2,\ s^2)$, and its weight is multiplied by $e^{b\mu + b^2 s^2 / 2}$.


# %% 02. The tilted law
def tilt(data: Mixture, b: float) -> Mixture:
    """The law proportional to p(x) exp(b x), for a mixture on the line."""
    mu = data.means[:, 0]  # [M]
    variance = data.stds**2  # [M]
    log_weights = data.weights.log() + b * mu + b**2 * variance / 2  # [M]
    moved = mu + b * variance  # [M]
    return Mixture(log_weights.softmax(dim=0), moved[:, None], data.stds)


def mean_of(law: Mixture) -> float:
    return (law.weights @ law.means).item()


if __name__ == "__main__":
    run.section("Two tilts")
    run.report({"N(0, 1/4) with r = 2x: mean": mean_of(tilt(gaussian(), 2))})
    goal = tilt(two_humps(), -1)
    run.report({"two humps with r = -x: weights": goal.weights, "and the mean": mean_of(goal)})
    x = two_humps().sample(400_000)  # [400000, 1]
    weighted_mean = (torch.softmax(-x, dim=0) * x).sum()
    run.check("the same, by weighing samples", weighted_mean, mean_of(goal), tolerance=0.02)
    run.remark(
        "The left hump goes from 0.3 to 0.9. Each hump moves a little, and keeps its width.",
        "Tilt by b = -10, which is beta = 0.1. Is the left hump still where any data were?",
    )

# %% [markdown]
# ## From preferences, with no reward
#
# Often nobody can write the reward down, but people can say which of two samples they prefer.
# Suppose that they choose $x$ over $x'$ with the chance $\operatorname{sigmoid}(r(x) - r(x'))$.
#
# Solve the tilt for the reward: $r = \beta \log (q / p)$, plus a constant that a difference
# cancels. So we can fit $q$ to the choices directly. This is **direct preference optimisation**
# (DPO). For a winner $x_w$ and a loser $x_l$, its loss is
#
# $$-\log \operatorname{sigmoid}\Big(\beta \log \frac{q(x_w)}{p(x_w)} -
# \beta \log \frac{q(x_l)}{p(x_l)}\Big).$$
#
# We try it on Section 5.6's strings of two bits, where the unspoken reward is the number of ones.


# %% 03. DPO finds the same tilt
def dpo_loss(log_q: Tensor, log_p: Tensor, beta: float) -> Tensor:
    """The loss [B] of each pair. `log_q` and `log_p` are [B, 2]: the winner's, then the loser's.

    The logarithms may be in the thousands.
    """
    # BEGIN SOLUTION
    implied_reward = beta * (log_q - log_p)  # [B, 2]
    lead = implied_reward[:, 0] - implied_reward[:, 1]  # [B] of the winner
    return -F.logsigmoid(lead)
    # END SOLUTION


BITS = TABLE.flatten()  # [4] p of the strings 00, 01, 10 and 11
ONES = torch.tensor([0.0, 1, 1, 2], dtype=torch.float64)  # [4] their rewards


def law_by_dpo() -> Tensor:
    """The q [4] with the least loss, on average over all pairs and all choices."""
    pairs = torch.cartesian_prod(torch.arange(4), torch.arange(4))  # [16, 2] winner and loser
    shown = BITS[pairs].prod(dim=1)  # [16] the chance that these two are compared
    chosen = torch.sigmoid(ONES[pairs[:, 0]] - ONES[pairs[:, 1]])  # [16] and that the first wins
    logits = BITS.log()  # [4] q starts as p
    for _ in range(300):
        logits.requires_grad_()
        losses = dpo_loss(logits.log_softmax(dim=0)[pairs], BITS.log()[pairs], beta=1.0)  # [16]
        (slope,) = torch.autograd.grad((shown * chosen * losses).sum(), logits)
        logits = logits.detach() - 15 * slope  # the loss is very flat, so the step can be long
    return logits.softmax(dim=0)


if __name__ == "__main__":
    run.section("The law of 00, 01, 10 and 11")
    tilted = torch.softmax(BITS.log() + ONES, dim=0)  # [4]
    learned = law_by_dpo()
    run.report({"before": BITS, "tilted": tilted, "by DPO": learned})
    run.check("largest gap", (learned - tilted).abs().max(), 0.0, tolerance=1e-6)
    run.remark(
        "DPO never sees a reward, only choices, and it arrives at the tilt.",
        "Let people always choose more ones: multiply the rewards by 100 in `chosen`. What is q?",
    )

# %% [markdown]
# ## A trap: the start cannot be tuned
#
# Tuning changes a sampler's steps, and pays for each change by how far it moves that step's law
# (cell 05). It cannot change the noise that the sampler starts from. So the
# best that it can do is to tilt the law of the end *given the start*. If the start all but decides
# the end, there is little left to tilt.
#
# Take $N(0, 1/4)$ on Section 5.2's straight path, with fresh noise of constant size $g$ (Section
# 3.8). The notes find that the start explains the share $e^{-\pi g^2}$ of the end's variance. The
# reward $2x$ moves a Gaussian by twice its variance, so the tuned mean is
#
# $$2 \cdot \tfrac14\,\big(1 - e^{-\pi g^2}\big), \quad \text{where the tilt has } \tfrac12 .$$


# %% 04. A sampler that remembers
def best_tuned_mean(g: float) -> float:
    """The formula above."""
    return 2 * 0.25 * (1 - math.exp(-math.pi * g**2))


def variance_given_start(g: float, count: int = 20_000, steps: int = 400) -> float:
    """Measured: how much the ends of many samples differ, if all begin at one noise."""
    x = torch.ones(count)  # [count]
    h = 1 / steps
    for step in range(steps):
        t = 1 - (step + 0.5) * h
        variance = (1 - t) ** 2 / 4 + t**2  # of the noised data
        velocity = (t - (1 - t) / 4) / variance * x  # [count] the flow's
        score = -x / variance  # [count]
        x = x - h * velocity + h * g**2 / 2 * score + g * math.sqrt(h) * torch.randn(count)
    return x.var().item()


if __name__ == "__main__":
    run.section("The best tuned mean, which ought to be 0.5")
    for g in (0.0, 0.5, 1.0):
        run.check(f"g = {g}", 2 * variance_given_start(g), best_tuned_mean(g), tolerance=0.025)
    run.remark(
        "With no fresh noise, no change can be paid for. Only a sampler that forgets its start "
        "finds the tilt. DDPM from a high noise level does, so we tune with that.",
        "Add g = 2. How near does it come?",
    )

# %% [markdown]
# ## The charge, step by step
#
# We cannot compute a diffusion model's law, but we know each of its steps. DDPM's step from $x$ is
# Gaussian, with the mean $A\,\hat x_0 + B\,x$ and a variance $v$ (Section 3.7). The tuned model and
# a *frozen* copy of the old one differ only in $\hat x_0$. Two Gaussians of one variance have the
# divergence $\|\text{gap of their means}\|^2 / (2v)$, and a path's divergence is the sum:
#
# $$\text{KL} = \sum_\text{steps} \frac{\|A\,(\hat x_0^\text{tuned} -
# \hat x_0^\text{frozen})\|^2}{2v} .$$
#
# Both are asked at the *tuned* model's states. The very last step adds no noise, so any change to
# it would cost infinitely much: we leave that step to the frozen model.
#
# Given its noises, a sample is a smooth function of the weights. So we can simply backpropagate
# the reward and the charge through all the steps.


# %% 05. A sampler with a gradient
def charged_walk(
    tuned: Model,
    frozen: Model,
    x: Tensor,
    sigmas: Sequence[float],
    noise: Callable = torch.randn_like,
) -> tuple[Tensor, Tensor]:
    """Samples [B, ...] and the KL [B] of each one's path, from x [B, ...] at the level sigmas[0].

    The levels fall, and are all above 0; a is 1. `ddpm_posterior(Level(1, now), Level(1, to))`
    gives A, B and v. A step goes to A x0 + B x + sqrt(v) z, with the tuned model's x0, and calls
    `noise(x)` once for z. The KL is summed over the steps, and over all of a sample's numbers.
    From the last level, the frozen model's estimate is the sample. A model takes (x, sigma [B]).
    Gradients must pass everywhere: through the states too, and so through the frozen model's input.
    """
    # BEGIN SOLUTION
    kl = x.new_zeros(len(x))  # [B]
    for now, to in pairwise(sigmas):
        A, B, v = ddpm_posterior(Level(1, now), Level(1, to))
        sigma = x.new_full([len(x)], now)  # [B]
        x0 = tuned(x, sigma)  # [B, ...]
        gap = A * (x0 - frozen(x, sigma))  # [B, ...] between the two steps' means
        kl = kl + (gap**2).flatten(1).sum(dim=1) / (2 * v)
        x = A * x0 + B * x + math.sqrt(v) * noise(x)  # [B, ...]
    last = x.new_full([len(x)], sigmas[-1])  # [B]
    return frozen(x, last), kl
    # END SOLUTION


def denoise_humps(x: Tensor, sigma: Tensor) -> Tensor:
    """The exact denoiser of the two humps: our "pretrained" model on the line."""
    return posterior_mean(two_humps(), x, 1.0, sigma[:, None])


if __name__ == "__main__":
    run.section("One step from sigma = 2 to 1, with an estimate that is 1 too high")
    _, charge = charged_walk(
        lambda x, sigma: denoise_humps(x, sigma) + 1, denoise_humps, torch.zeros(1, 1), [2.0, 1.0]
    )
    run.check("KL", charge.item(), 0.75**2 / (2 * 0.75), tolerance=1e-6)  # A and v are both 3/4
    run.remark(
        "The charge is the squared shift of the step, in units of its own noise.",
        "Step from 0.2 to 0.1 instead. Why is the same change so much dearer at low noise?",
    )

# %% [markdown]
# ## Tuning on the line
#
# The tuned denoiser is the exact one plus a small network, which starts at zero. The reward is
# $r = -x$, and $\beta = 1$. Nothing in the loss knows the tilt, and there are no training data: the
# model learns from its own samples.

# %% 06. Does tuning find the tilt?
# Many levels, since DDPM's steps are a little too narrow, which makes each change cost too much.
LINE_LEVELS = torch.logspace(math.log10(16), math.log10(0.15), 70).tolist()  # from 16 to 0.15


class Corrected(nn.Module):
    """The two humps' denoiser, plus a learned correction."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp = MLP(dimensions=1, width=48)
        for weight in self.mlp.layers[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Tensor, sigma: Tensor) -> Tensor:
        variance = 1 + sigma[:, None] ** 2  # [B, 1] roughly that of x
        correction = self.mlp(x / variance.sqrt(), sigma.log() / 4)  # [B, 1]
        room = sigma[:, None] ** 2 / variance  # [B, 1] at low noise x0 has no room to move
        return denoise_humps(x, sigma) + room * correction


def walk_the_line(model: Model, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    start = LINE_LEVELS[0] * torch.randn(count, 1, device=device)  # [B, 1]
    return charged_walk(model, denoise_humps, start, LINE_LEVELS)


def tune_on_the_line(run: Run) -> Model:
    trainer = Trainer(Corrected().to(run.device), lr=3e-2, seed=run.args.seed)  # few steps, so bold

    def batch_loss() -> Tensor:
        x0, kl = walk_the_line(trainer.network, 512, run.device)  # [B, 1] and [B]
        reward = -x0[:, 0]  # [B]
        return (kl - reward).mean()

    return trainer.fit(batch_loss, run.args.steps, run.args.quiet)


if __name__ == "__main__":
    run.section("The two humps, tuned to r = -x")
    before, _ = walk_the_line(denoise_humps, 10_000, torch.device("cpu"))
    after, kl = walk_the_line(tune_on_the_line(run), 10_000, run.device)
    after = after.cpu()
    weights = shares(two_humps(), after)  # [2]
    run.report({"weights before": shares(two_humps(), before), "weights after": weights})
    run.report({"mean after, and the tilt's": [after.mean(), mean_of(goal)], "KL": kl.mean()})
    run.require("gap to the tilt's weights", (weights - goal.weights).abs().max(), most=0.05)
    run.show("tilt", figures.tilt(before, after, partial(log_density, goal)))
    run.remark(
        "After a full run the left hump has about nine tenths. The right one is not wiped out, "
        "though its reward is lower: that would cost more than it earns.",
        "In batch_loss, multiply kl by 0.1. Where do the samples go?",
    )

# %% [markdown]
# ## Low-rank adapters
#
# A real model is too large to copy and retrain for each reward. So we freeze its weights, and learn
# a change of *low rank* (LoRA). A convolution's weight $W$ is a matrix with a row for each output
# channel. With a small rank $R$,
#
# $$W' = W + U D, \qquad U \text{ is [outputs, } R], \quad D \text{ is } [R, \text{ inputs}].$$
#
# $U$ starts at zero, so that tuning starts from the old model. $D$ starts at random: were both
# zero, each would block the other's gradient.


# %% 07. LoRA
def adapted_weight(weight: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """W + U D, in the shape of `weight` [outputs, ...]. `up` is U, and `down` is D.

    A row of U D holds an output's weights in the order that `flatten` gives them.
    """
    # BEGIN SOLUTION
    change = up @ down  # [outputs, inputs]
    return weight + change.reshape(weight.shape)
    # END SOLUTION


class Adapter(nn.Module):
    """A frozen 3 x 3 convolution, with a change of low rank that can be learned."""

    def __init__(self, layer: nn.Conv2d, rank: int = 2) -> None:
        super().__init__()
        self.layer = layer
        outputs, inputs = layer.weight.flatten(1).shape
        self.up = nn.Parameter(torch.zeros(outputs, rank))
        self.down = nn.Parameter(torch.randn(rank, inputs) / math.sqrt(inputs))

    def forward(self, x: Tensor) -> Tensor:
        weight = adapted_weight(self.layer.weight, self.up, self.down)
        return F.conv2d(x, weight, self.layer.bias, padding=1)


def with_adapters(model: ImageModel) -> ImageModel:
    """A frozen copy of the model, with an adapter on both convolutions of every block."""
    adapted = copy.deepcopy(model).requires_grad_(False)
    for block in [part for part in adapted.modules() if isinstance(part, Block)]:
        block.add_module("first", Adapter(block.first))  # in the place of the old layer
        block.add_module("second", Adapter(block.second))
    return adapted


if __name__ == "__main__":
    run.section("An image model with adapters")
    everything = list(with_adapters(ImageModel(Settings())).parameters())
    learned_count = sum(weight.numel() for weight in everything if weight.requires_grad)
    run.report({"weights: learned, in all": [learned_count, sum(w.numel() for w in everything)]})
    run.remark(
        "We shall tune about one weight in thirty. In a large model the share is far smaller.",
        "Set the rank to 8. How does the count grow?",
    )

# %% [markdown]
# ## Reward hacking
#
# Suppose that we want bold drawings, and so reward the mean brightness. That reward is only a stand
# in for our wish. Among real drawings the two agree. But the brightest image of all is no drawing.
#
# We tune Lecture 4's model three times, with $\beta$ falling to zero. A classifier of real
# drawings, which tuning never sees, says whether each sample is still of its class.
#
# The most careful model is saved as `model.pt`. `load_model` reads it back, and so does `--model`.


# %% 08. Tuning the image model
def brightness(images: Tensor) -> Tensor:
    """The reward [B]: from -1 for a black image to 1 for a white one."""
    return images.mean(dim=(1, 2, 3))


def draw_charged(tuned: Model, frozen: ImageModel, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Images [B, C, H, W] for the labels [B], in ten steps, and their KL [B]."""

    def estimate(model: Model, x: Tensor, sigma: Tensor) -> Tensor:
        return model(x, sigma, labels).clamp(-1, 1)  # a model in training does not clip itself

    sigmas = frozen.scheduler.timesteps(10)[:-1].tolist()  # without the final 0
    x = sigmas[0] * torch.randn(len(labels), *frozen.shape, device=labels.device)
    return charged_walk(partial(estimate, tuned), partial(estimate, frozen), x, sigmas)


def tune_images(run: Run, frozen: ImageModel, beta: float) -> ImageModel:
    trainer = Trainer(with_adapters(frozen).to(run.device), lr=1e-2, seed=run.args.seed)

    def batch_loss() -> Tensor:
        labels = torch.randint(max(1, frozen.any_class), (10,), device=run.device)  # [B]
        images, kl = draw_charged(trainer.network, frozen, labels)
        return (beta * kl - brightness(images)).mean()

    return trainer.fit(batch_loss, math.ceil(run.args.steps / 3), run.args.quiet)


class TunedModel(ImageGenerator):
    """An image model with its adapters. The base class adds `draw(labels)` and `save`."""

    kind = "reward_tuning"

    def __init__(self, network: ImageModel) -> None:
        super().__init__(network.settings)
        self.network = network

    def draw_part(self, labels: Tensor, steps: int = 10) -> Tensor:
        return self.network.draw(labels, steps)


def load_model(path: str | Path, device: torch.device | str = "cpu") -> TunedModel:
    """The tuned model that a run saved, ready to `draw`."""

    def untrained(settings: Settings) -> TunedModel:
        return TunedModel(with_adapters(ImageModel(settings)))

    return load_generator(path, TunedModel.kind, untrained, device)


if __name__ == "__main__":
    run.section("Tuned for brightness")
    if run.args.model:  # saved by an earlier run: we only draw with it
        show_saved(run, load_model(run.args.model, run.device), yardstick)
    else:
        frozen = shared_model(run)  # Lecture 4's model: loaded, or trained if none is saved
        settings, share_right = class_judge(run, frozen.settings)  # a classifier of its real images
        frozen.settings = settings  # which name the images' new place, if --data gave one
        models = {"not tuned": frozen}
        for beta in (0.007, 0.002, 0.0):
            models[f"beta = {beta:g}"] = tune_images(run, frozen, beta)
        TunedModel(models["beta = 0.007"]).save(run)

        labels = frozen.labels(run.args.samples)
        first_seed = run.args.samples * run.args.seed  # so that two values of --seed share no image
        seeds = range(first_seed, first_seed + len(labels))  # the same noises for every model
        rows = {}
        for name, model in models.items():
            rows[name] = model.draw(labels, seeds=seeds)
            scores = [brightness(rows[name]).mean(), share_right(rows[name], labels)]
            run.report({f"{name}: reward, share of its class": scores})
        run.show("hacking", sheet_of_rows("As the charge falls, the reward is hacked", rows))
    run.remark(
        "After a full run the reward rises in every row. At first the drawings grow bold. With no "
        "charge they are blank white: the model did what we said, and not what we meant.",
        "Reward darkness instead. What is the cheat then?",
    )
    run.finish()
