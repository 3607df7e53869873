# %% [markdown]
"""
# A first model

We are given examples, and want new ones like them. A diffusion model does it in two parts. We bury
the examples in noise, and train a network to guess that noise. Then we start from pure noise, and
take the guessed noise away a little at a time.

This script is a whole denoising diffusion probabilistic model (DDPM) in plain torch: a schedule, a
network, a loss, a training loop and a sampling loop. Its data is points in the plane, so it trains
in seconds. The rest of the chapter takes these five parts in turn.

Every script of the course is read in the same way.

- A line `# %%` starts a *cell*, which VS Code can run by itself. Each cell defines something, and
  then tries it out under `if __name__ == "__main__":`. What stands under that `if` runs when you
  run the script or the cell, but not when another file imports the definitions.
- A comment such as `# [B, 2]` gives the shape of the tensor that its line makes. B is the size of
  the *batch*: the number of examples that we handle at once.
- `run` keeps the books, and does none of the mathematics. `run.args` holds the flags.
  `run.section` prints a heading and resets the random seed. `run.report` prints numbers,
  `run.check` compares one with its exact value, and `run.require` with a bound. `run.show` shows a
  figure, or from a shell saves it under `outputs/`. `run.remark` says what to notice and to try.
- Side work is kept in `helpers/`. Here `figures` draws the plots, and `exact` works out the true
  answers from the data's recipe, so that we can mark the model.

Notes: Section 3.1. Run the cells in order, or

```sh
python lecture_3/first_model.py
python lecture_3/first_model.py --steps 300 --seed 1
```
"""

# %% 01. The data
import math

import torch
from torch import Tensor, nn

from cis6270.runner import Count, Run, lecture_parser
from lecture_3.helpers import first_exact as exact
from lecture_3.helpers import first_figures as figures

# Our data is eight blobs on a circle. The model will see only points, never this recipe.
ANGLES = 2 * math.pi * torch.arange(8) / 8  # [8]
CENTRES = 1.5 * torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1)  # [8, 2]
SPREAD = 0.1  # each blob's standard deviation


def draw_data(n: int) -> Tensor:
    """n clean points: [n, 2]."""
    blob = torch.randint(len(CENTRES), (n,))  # [n] all blobs are equally likely
    return CENTRES[blob] + SPREAD * torch.randn(n, 2)


if __name__ == "__main__":
    # Declare the flags --steps and --samples, each with its default and its meaning.
    # lecture_parser adds others, such as --seed. We read them as run.args.steps, and so on.
    steps = Count(4000, "training steps")
    samples = Count(1000, "points sampled", most=100_000)
    run = Run(lecture_parser("first_model", "A whole diffusion model", steps, samples), flags="")
    run.introduce()
    run.report({"one point of the data": draw_data(1)[0]})
    run.remark(
        "A point has two coordinates. An image has one for each pixel, and is treated alike.",
        'In a notebook, flags go in this cell: write flags="--steps 300" and run it again.',
    )

# %% [markdown]
# ## The schedule: from data to noise
#
# Step $k$ shrinks a point a little, and adds a little fresh standard noise $z_k$:
#
# $$x_k = \sqrt{\alpha_k}\ x_{k-1} + \sqrt{\beta_k}\ z_k, \qquad \alpha_k = 1 - \beta_k .$$
#
# The list of the $\beta_k$ is the *schedule*. A sum of independent Gaussian noises is one Gaussian
# noise, so we can jump from the clean point $x_0$ to any level with one standard draw $\epsilon$:
#
# $$x_k = a_k x_0 + \sigma_k \epsilon, \qquad a_k^2 = \alpha_1 \cdots \alpha_k, \qquad
# \sigma_k^2 = 1 - a_k^2 .$$

# %% 02. The schedule
K = 1000
# Ho et al.'s schedule. It is in float64, since 1 - a^2 loses digits where a is nearly 1.
beta = torch.linspace(1e-4, 0.02, K, dtype=torch.float64)  # [K]
beta = torch.cat([torch.zeros(1), beta])  # [K + 1] so that beta[k] is step k's, and 0 is clean
alpha = 1 - beta  # [K + 1]
a = alpha.cumprod(dim=0).sqrt()  # [K + 1] the size of the signal
sigma = (1 - a**2).sqrt()  # [K + 1] the size of the noise


def sizes(k: Tensor) -> tuple[Tensor, Tensor]:
    """a_k and sigma_k for the levels k [B], as columns [B, 1] that can multiply points [B, 2]."""
    a_table = a.float().to(k.device)  # [K + 1] in float32, and on the same CPU or GPU as k
    sigma_table = sigma.float().to(k.device)  # [K + 1]
    a_k = a_table[k]  # [B] one entry for each point
    sigma_k = sigma_table[k]  # [B]
    return a_k[:, None], sigma_k[:, None]  # None adds an axis: [B] becomes [B, 1]


if __name__ == "__main__":
    run.section("The schedule")
    shown = [0, 50, 100, 200, 400, K]
    run.report({"k": shown, "a_k": a[shown], "sigma_k": sigma[shown]})
    run.remark(
        "At k = 1000 under 1% of the signal is left, so x_K is noise that we can draw ourselves.",
        "Print a**2 + sigma**2.",
    )

# %% [markdown]
# ## The network: a guess of the noise
#
# The network $\hat\epsilon_\theta(x_k, k)$ sees a noisy point and its level, and guesses the
# $\epsilon$ in it. A hat marks a guess, and $\theta$ stands for the weights. One network serves all
# the levels.
#
# We give it a head start. At high noise $x_k$ is nearly $\epsilon$ itself, so the layers $F$ supply
# only a correction, which counts for less as the signal fades:
#
# $$\hat\epsilon_\theta(x_k, k) = \sigma_k x_k + a_k F_\theta(x_k, k) .$$


# %% 03. The network
class Network(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, width),
            nn.SiLU(),  # a smooth ReLU
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, 2),
        )

    def forward(self, x: Tensor, k: Tensor) -> Tensor:
        """The guess of the noise [B, 2] in the points x [B, 2], whose levels are k [B]."""
        a_k, sigma_k = sizes(k)  # [B, 1] each
        inputs = torch.cat([x, a_k, sigma_k], dim=1)  # [B, 4] the two sizes tell it the level
        return sigma_k * x + a_k * self.layers(inputs)


if __name__ == "__main__":
    run.section("The network")
    network = Network().to(run.device)
    run.report({"weights": sum(weights.numel() for weights in network.parameters())})
    run.remark(
        "It is an ordinary network, from four numbers to two. Nothing in it is random.",
        "Once you have run the whole script, try width 16. Which checks miss?",
    )

# %% [markdown]
# ## The loss
#
# We add the noise ourselves, so we know the right answer. Training is plain regression on it, over
# random points, levels and noises. With $D = 2$ coordinates,
#
# $$L(\theta) = E\ \tfrac1D \lVert \hat\epsilon_\theta(a_k x_0 + \sigma_k \epsilon,\ k) - \epsilon
# \rVert^2 .$$
#
# Each point of a batch gets a level $k$ of its own, uniform on $1, \dots, K$, and standard noise of
# its own. Both are drawn anew at every call. The network is asked once, about the whole batch, and
# the mean stands for $E$.


# %% 04. The loss
def noise_loss(network: nn.Module, x_0: Tensor) -> Tensor:
    """The mean squared error of the guessed noise, on a batch of clean points x_0 [B, 2].

    `network(x, k)` takes float32 points [B, 2] and whole numbers [B]; `sizes` gives a_k and
    sigma_k. The result is a tensor of one number, whose gradient reaches the network's weights.
    """
    # BEGIN SOLUTION
    k = torch.randint(1, K + 1, (len(x_0),), device=x_0.device)  # [B] a level for each point
    eps = torch.randn_like(x_0)  # [B, 2]
    a_k, sigma_k = sizes(k)  # [B, 1] each
    x_k = a_k * x_0 + sigma_k * eps  # [B, 2]
    eps_hat = network(x_k, k)  # [B, 2]
    return ((eps_hat - eps) ** 2).mean()
    # END SOLUTION


if __name__ == "__main__":
    run.section("The loss, before any training")
    points = draw_data(10_000).to(run.device)  # [10000, 2]
    run.report({"loss of the untrained network": noise_loss(network, points).item()})
    run.remark(
        "To guess 0 every time would lose 1, the noise's variance. The head start does far better.",
        "Score that guess: in the network's place, write lambda x, k: 0 * x.",
    )

# %% [markdown]
# ## Training
#
# Each step draws a new batch, finds the gradient of its loss, and lets an *optimiser* move the
# weights against that gradient. Torch adds each new gradient to the one that it holds, so the old
# one must be cleared. The *learning rate* sets how far the weights move. We take long strides at
# first, and then let the weights settle: step $i = 0, \dots, N - 1$ has the rate
#
# $$\text{rate}_i = \text{rate}_0\ (1 - i / N) .$$
#
# The loss cannot reach 0, since many pairs $(x_0, \epsilon)$ give the same $x_k$. Its least value
# is its *floor*. We know the recipe of our data, so a helper can compute that (Section 3.4).

# %% 05. Training
BATCH_SIZE = 512  # points are cheap, and a large batch gives a steady gradient


def train_network(
    network: nn.Module, optimizer: torch.optim.Optimizer, steps: int, device: torch.device
) -> list[float]:
    """Take N = `steps` steps down `noise_loss`, and return each step's loss as a plain float.

    Each step has BATCH_SIZE new points of `draw_data`, on `device`, and its loss is the one that
    it descends. The rate is `optimizer.param_groups[0]["lr"]`, which comes in as rate_0, and may
    be left at any value. N is 1 or more.
    """
    # BEGIN SOLUTION
    settings = optimizer.param_groups[0]
    first_rate = settings["lr"]
    losses = []
    for step in range(steps):
        settings["lr"] = first_rate * (1 - step / steps)
        x_0 = draw_data(BATCH_SIZE).to(device)  # [B, 2]
        loss = noise_loss(network, x_0)
        optimizer.zero_grad()  # forget the last step's gradient
        loss.backward()  # find the gradient of the loss in every weight
        optimizer.step()  # move the weights against it
        losses.append(loss.item())
    return losses
    # END SOLUTION


if __name__ == "__main__":
    run.section("Training")
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)  # a high rate, for a short run
    losses = train_network(network, optimizer, run.args.steps, run.device)
    with torch.no_grad():  # we only measure, so torch need not prepare for a gradient
        final_loss = noise_loss(network, draw_data(200_000).to(run.device)).item()
    floor = exact.loss_floor(CENTRES, SPREAD, a[1:], sigma[1:])  # over the levels 1 to K
    run.report({"loss at the first step": losses[0], "the floor": floor})
    # Chance moves a mean over 200,000 points by about 0.5%, so it may fall just below the floor.
    run.require("loss on new points", final_loss, least=0.97 * floor, most=1.05 * floor)
    run.show("training", figures.training(losses, floor))
    run.remark(
        "The loss stops well above 0, and yet the network is nearly as good as any can be.",
        "Run with --steps 300. The loss is only a little higher; how do the samples look?",
    )

# %% [markdown]
# ## Sampling: from noise to data
#
# Start from pure noise, and undo the steps one by one. Each time, take away step $k$'s share of the
# guessed noise, undo its shrinking, and add a little fresh noise $z$, since we cannot be sure where
# the point came from. Section 3.1 derives the rule:
#
# $$x_{k-1} = \frac{1}{\sqrt{\alpha_k}} \Big(x_k - \frac{\beta_k}{\sigma_k}\,\hat\epsilon\Big) +
# \frac{\sigma_{k-1}}{\sigma_k} \sqrt{\beta_k}\ z .$$
#
# Here $\hat\epsilon$ is the network's guess for $x_k$, and every step draws a new $z$ for every
# point. The last step, from $k = 1$, adds no noise, since $\sigma_0 = 0$.


# %% 06. Sampling
@torch.no_grad()
def walk_back(network: nn.Module, x: Tensor, start: int, keep: list[int]) -> dict[int, Tensor]:
    """Carry the points x [B, 2] from the level `start` down to 0, by the rule above.

    Ask the network once at each level from `start` to 1, with float32 points and the level of each,
    [B]. Return {k: x_k} for just the levels in `keep`, which may include `start` and 0.
    Each x_k is float32, like x. `start` is any level from 0 to K, and none in `keep` is above it.
    The tables `beta`, `alpha` and `sigma` are indexed by k itself.
    """
    # BEGIN SOLUTION
    kept = {start: x} if start in keep else {}
    for k in range(start, 0, -1):
        level_of_each = torch.full([len(x)], k, device=x.device)  # [B]
        eps_hat = network(x, level_of_each)  # [B, 2]

        share = float(beta[k] / sigma[k])  # how much of the guessed noise is step k's
        cleaner = x - share * eps_hat  # [B, 2] take that much away
        mean = cleaner / math.sqrt(alpha[k])  # [B, 2] undo the step's shrinking

        deviation = float(sigma[k - 1] / sigma[k]) * math.sqrt(beta[k])  # 0 at the last step
        z = torch.randn_like(x)  # [B, 2]
        x = mean + deviation * z  # [B, 2] now at level k - 1
        if k - 1 in keep:
            kept[k - 1] = x
    return kept
    # END SOLUTION


if __name__ == "__main__":
    run.section("A thousand small steps")
    n = run.args.samples
    noise = torch.randn(n, 2, device=run.device)  # [n, 2]
    early = list(range(K, 300, -100))  # little happens at first, so keep every 100th level
    late = list(range(300, -1, -10))  # and from 300 down to 0, every 10th
    filmed = early + late
    states = walk_back(network, noise, start=K, keep=filmed)  # [n, 2] for each of those levels
    run.show("walk", figures.film(states))
    snapshots = {k: states[k] for k in (K, 200, 100, 50, 0)}  # [n, 2] each
    run.show("samples", figures.samples(snapshots, data=draw_data(n)))

    # on_a_blob is one number: the share of the points within 3 deviations of a centre.
    # shares [8] counts every point, on a blob or not, towards its nearest centre.
    on_a_blob, shares = exact.landings(states[0], CENTRES, SPREAD)
    run.report({"share of true data on a blob": exact.TRUE_SHARE_ON_A_BLOB})
    enough = n >= 1000  # with fewer points, chance alone could break these bounds
    run.require("share of samples on a blob", on_a_blob, least=0.93, when=enough)
    run.require("share of the rarest blob (true 1/8)", shares.min(), least=0.08, when=enough)
    run.remark(
        "Noise has become new points, in all eight blobs. 'On a blob' is within 3 deviations.",
        "In walk_back, leave out the fresh noise. What happens to the blobs?",
    )

# %% [markdown]
# ## Why not one big step?
#
# A guess of the noise is also a guess of the clean point. Solve $x_k = a_k x_0 + \sigma_k \epsilon$
# for $x_0$:
#
# $$\hat x_0 = (x_k - \sigma_k \hat\epsilon) / a_k .$$
#
# So why walk? Because a squared error is least at the *average* of all the answers that are
# possible. From pure noise every blob is possible, and their average is the empty middle of the
# circle. The average of many images is a blur.


# %% 07. One big step
@torch.no_grad()
def one_big_step(network: nn.Module, x: Tensor, k: int) -> Tensor:
    """The guess of the clean points [B, 2], straight from the points x [B, 2] at level k."""
    level_of_each = torch.full([len(x)], k, device=x.device)  # [B]
    a_k, sigma_k = sizes(level_of_each)  # [B, 1] each
    eps_hat = network(x, level_of_each)  # [B, 2]
    return (x - sigma_k * eps_hat) / a_k


if __name__ == "__main__":
    run.section("One big step")
    jumps = {k: one_big_step(network, states[k], k) for k in (K, 200, 100, 50)}  # [n, 2] each
    run.show("one_step", figures.one_step(jumps, CENTRES))

    data_mean = CENTRES.mean(dim=0)  # [2] the middle of the circle
    # A perfect network's guess: the average of the clean points that could lie behind each x_K.
    best = exact.best_clean_guess(noise.cpu(), CENTRES, SPREAD, a[K], sigma[K])  # [n, 2]
    best_distance = (best - data_mean).norm(dim=1).mean()
    our_distance = (jumps[K].cpu() - data_mean).norm(dim=1).mean()
    run.report({"from the data's mean: a perfect network": best_distance})
    run.require("from the data's mean: our network", our_distance, most=0.4)  # the blobs are at 1.5
    on_a_blob, _ = exact.landings(jumps[K], CENTRES, SPREAD)
    run.require("share on a blob, after one big step", on_a_blob, most=0.01)
    run.remark(
        "The same network, from the same noise, now lands near the data's mean, where no data is."
        " More training cannot help: a perfect network lands closer still.",
        "Jump from level 400 as well. What shape do the guesses make?",
    )
    run.finish()
