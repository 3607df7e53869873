# %% [markdown]
"""
# Flows on the simplex

A token that jumps is all or nothing, and two that jump together are blind to each other.
Let a noisy token be a *blend* of letters, such as 60% A, 30% B and 10% C. Blends form a continuous
space, the *simplex*, whose corners are the pure letters. So a token can glide to its corner, by an
ordinary flow, and all the tokens can make up their minds together, a little at a time.

With three letters the simplex is a triangle, and we can draw the exact flow. We then bend the
triangle into a piece of a sphere, our one example of a flow on a curved space. Last we train on
Section 5.11's DNA.

In shapes, B counts the strings of a batch, L the tokens of a string, and V the letters.

Notes: Section 5.12. Run the cells in order, or

```sh
python lecture_5/simplex_flows.py
python lecture_5/simplex_flows.py --data promoters.fasta --length 32
python lecture_5/simplex_flows.py --model outputs/simplex_flows/model.pt
```
"""

# %% 01. Setup
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from cis6270.checkpoints import Checkpoint
from cis6270.runner import Count, Run, lecture_parser
from lecture_4.helpers.saved_models import rebuild_model, save_model, take_folder
from lecture_5.discrete_flows import (
    Denoiser,
    SequenceModel,
    held_out_losses,
    total_variation,
    train_on_strings,
)
from lecture_5.helpers import sequence_figures as figures
from lecture_5.helpers.dirichlet import dirichlet_speed
from lecture_5.helpers.sequence_runs import (
    add_sequence_flags,
    config_of,
    keep_strings,
    sequences_from_flags,
)
from lecture_5.helpers.sequences import law_of, tokens_of

if __name__ == "__main__":
    steps = Count(4000, "training steps")
    samples = Count(20_000, "strings sampled; 500 where no law is counted", most=200_000)
    parser = lecture_parser("simplex_flows", "Flows on the simplex", steps, samples)
    add_sequence_flags(parser)
    run = Run(parser, flags="")
    take_folder(run, "simplex_flows")
    run.introduce()
    # For the training cell: your own file, or else synthetic DNA.
    data = sequences_from_flags(run, "simplex_flows")
    run.remark(
        "Only the last cell trains a network.",
        'For a quick look, write flags="--steps 20 --samples 500" in this cell and run it again.',
    )

# %% [markdown]
# ## A noisy letter
#
# A point of the simplex has $V$ coordinates, which are positive and sum to 1. Pure noise is uniform
# over the simplex. For the letter $i$, we crowd the points towards its corner $e_i$, with a density
#
# $$q_\kappa(x \mid i)\ \propto\ x_i^{\,\kappa} .$$
#
# This is the **Dirichlet law** whose parameters are all 1, but for $1 + \kappa$ at $i$. The
# *concentration* $\kappa$ is our clock. It is 0 for pure noise, and grows as the letter gets clear.

# %% 02. The Dirichlet path
LETTERS = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64)  # p, the chances of A, B and C


def blend(letters: Tensor, kappa: Tensor | float, V: int) -> Tensor:
    """A noisy point [..., V] for each of the `letters` [...]. kappa must multiply that shape."""
    parameters = 1 + kappa * F.one_hot(letters, V).float()  # [..., V]
    return torch.distributions.Dirichlet(parameters).sample()


def chance_of_largest(kappa: float) -> float:
    """That the true letter has the largest of three coordinates, as the notes derive it."""
    return 1 - 2 / 2 ** (kappa + 1) + 1 / 3 ** (kappa + 1)


if __name__ == "__main__":
    run.section("The chance that the largest coordinate is the true letter")
    letters = torch.multinomial(LETTERS, 100_000, replacement=True)  # [100000]
    clouds = {}
    for kappa in (0.0, 2.0, 8.0):
        points = blend(letters, kappa, V=3)  # [100000, 3]
        right = (points.argmax(dim=1) == letters).double().mean()
        run.check(f"kappa = {kappa:g}", right, chance_of_largest(kappa), tolerance=0.008)
        clouds[f"κ = {kappa:g}"] = points
    run.show("path", figures.triangles("From pure noise to three letters", clouds))
    run.remark(
        "By kappa = 8 a point has all but chosen its corner, though it never quite gets there.",
        "Print chance_of_largest(16). That is where our sampler will stop.",
    )

# %% [markdown]
# ## Which letter is it?
#
# The Dirichlet law's constant is the same for every letter. So $x_i^\kappa$ is the *evidence* for
# the letter $i$, in Section 5.11's sense, and Bayes' rule gives the exact denoiser:
#
# $$p(i \mid x)\ \propto\ p_i\,x_i^{\,\kappa} .$$
#
# Every letter stays possible everywhere inside the triangle. So the decision is made gradually.


# %% 03. The exact denoiser
def denoise_letter(evidence: Tensor) -> Tensor:
    """The logits [..., 3] of one letter of the law LETTERS, from its log evidence [..., 3]."""
    return LETTERS.log() + evidence


if __name__ == "__main__":
    run.section("The posterior of A, B and C, at x = (0.2, 0.3, 0.5)")
    point = torch.tensor([0.2, 0.3, 0.5], dtype=torch.float64)
    for kappa in (0.0, 2.0, 8.0):
        run.report({f"kappa = {kappa:g}": denoise_letter(kappa * point.log()).softmax(dim=0)})
    run.remark(
        "At first the point says nothing, and the prior favours A. Later its lean to C wins.",
        "Find the kappa at which A and C are equally likely.",
    )

# %% [markdown]
# ## How fast must a point move?
#
# We need a velocity that turns $q_\kappa$ into $q_{\kappa + d\kappa}$. Let each point head straight
# for its letter's corner, at a speed $C$ that depends on how near it is:
#
# $$\frac{dx}{d\kappa} = C(x_i, \kappa)\,(e_i - x).$$
#
# Then only $b = x_i$ matters, which moves at the rate $C\,(1 - b)$. On a line a flow keeps
# quantiles (Section 5.8), so $b$'s distribution function $F$ must stay constant along the path:
# $\partial F / \partial\kappa + F'\,C\,(1 - b) = 0$. With three letters, and $n = \kappa + 1$,
#
# $$F = b^n\,\big(1 + n\,(1 - b)\big), \qquad F' = n\,(n + 1)\,b^{n - 1}\,(1 - b).$$


# %% 04. The speed
def triangle_speed(x: Tensor, kappa: float) -> Tensor:
    """C for each coordinate of the points x [..., 3], as if that were the true letter's."""
    n = kappa + 1
    slope_in_kappa = x**n * (x.log() * (1 + n * (1 - x)) + (1 - x))  # [..., 3] of F
    density = n * (n + 1) * x ** (n - 1) * (1 - x)  # [..., 3] F'
    return -slope_in_kappa / (density * (1 - x))


if __name__ == "__main__":
    run.section("The speed C, at x = (0.2, 0.3, 0.5) and kappa = 2")
    run.report({"by the formula": triangle_speed(point, 2.0)})
    gap = (dirichlet_speed(point, 2.0) - triangle_speed(point, 2.0)).abs().max()
    run.check("gap to the helper's table", gap, 0.0, tolerance=1e-6)
    run.remark(
        "The helper dirichlet_speed solves the same equation for any V. We use it from here on.",
        "Print the speeds at kappa = 20. Why may our steps in kappa grow longer as we go?",
    )

# %% [markdown]
# ## The flow
#
# We do not know the letter, so, as always, we average the velocities over its posterior:
#
# $$u(x, \kappa) = \sum_i p(i \mid x)\ C(x_i, \kappa)\ (e_i - x).$$
#
# Each $e_i - x$ sums to 0, so the coordinates keep their sum. In a string, every token has its own
# point, and the denoiser reads them all. We step by Heun's method (Section 3.12): take a trial step
# with $u$, find the velocity there too, and then take the true step with the mean of the two.


# %% 05. Following the flow
def simplex_velocity(x: Tensor, posterior: Tensor, speeds: Tensor) -> Tensor:
    """u, for the points x, each letter's posterior, and each letter's C. All are [..., V]."""
    # BEGIN SOLUTION
    pulls = posterior * speeds  # [..., V] the sum over i of these, times e_i
    return pulls - pulls.sum(dim=-1, keepdim=True) * x
    # END SOLUTION


def follow_simplex(
    denoise: Denoiser, x: Tensor, kappas: Sequence[float], speed: Callable = dirichlet_speed
) -> Tensor:
    """The points [len(kappas), ..., V] at the rising `kappas`, from x [..., V] at the first.

    `denoise` takes the log evidence, kappa log x, and returns logits, which may be huge.
    `speed(x, kappa)` gives C. Both have the shape of x. Take one step of Heun's from each kappa to
    the next. A coordinate may be 0 or less: in the logarithm only, raise any to at least 1e-12.
    """

    # BEGIN SOLUTION
    def velocity(points: Tensor, kappa: float) -> Tensor:
        evidence = kappa * points.clamp(min=1e-12).log()  # [..., V]
        posterior = denoise(evidence).softmax(dim=-1)  # [..., V]
        return simplex_velocity(points, posterior, speed(points, kappa))

    states = [x]
    for now, to in pairwise(kappas):
        h = to - now
        first = velocity(x, now)  # [..., V]
        second = velocity(x + h * first, to)  # [..., V] at the end of the trial step
        x = x + h * (first + second) / 2
        states.append(x)
    return torch.stack(states)
    # END SOLUTION


def concentration(share: Tensor) -> Tensor:
    """kappa, from 0 to 16 as `share` goes from 0 to 1. It lingers where the flow is quick."""
    return 17**share - 1


def uniform_points(*shape: int) -> Tensor:
    """Pure noise of this shape, whose last number is V."""
    return torch.distributions.Dirichlet(torch.ones(shape)).sample()


KAPPAS = concentration(torch.linspace(0, 1, 13)).tolist()  # twelve steps

if __name__ == "__main__":
    run.section("The exact flow on the triangle")
    posterior = denoise_letter(2 * point.log()).softmax(dim=0)  # [3]
    u = simplex_velocity(point, posterior, triangle_speed(point, 2.0))  # [3]
    run.report({"u at x = (0.2, 0.3, 0.5), kappa = 2": u}, places=6)
    paths = follow_simplex(denoise_letter, uniform_points(20_000, 3).double(), KAPPAS)
    found = law_of(paths[-1].argmax(dim=1, keepdim=True), V=3)  # [3]
    run.report({"shares that end at A, B and C": found})
    # A share of 20,000 draws errs by 0.0035 or less. We allow five times that.
    run.check("largest gap to 0.5, 0.3, 0.2", (found - LETTERS).abs().max(), 0.0, tolerance=0.018)
    run.remark(
        "Nothing is random after the start. The flow cuts the triangle into three areas, in the "
        "proportions of the three letters.",
        "Use only the kappas 0 and 16, a single step. Which letter gets too much?",
    )

# %% [markdown]
# ## The triangle as a piece of a sphere
#
# Take square roots, $y = \sqrt x$. Then $\sum_i y_i^2 = 1$, so $y$ lies on a sphere. This is the
# natural shape for chances: the notes show that the angle between two such points measures how well
# the two laws can be told apart.
#
# Flow matching needs only a shortest way between two points, and on a sphere that is an arc of a
# **great circle**. If $y_0$ and $y_1$ are an angle $\theta$ apart, so that
# $\cos\theta = y_0 \cdot y_1$, then the point a share $t$ of the way along is
#
# $$y_t = \frac{\sin\big((1 - t)\,\theta\big)\,y_0 + \sin(t\,\theta)\,y_1}{\sin\theta} .$$


# %% 06. Great circles
def great_circle(y0: Tensor, y1: Tensor, t: float) -> Tensor:
    """y_t, for unit vectors y0 and y1 [..., V], which are neither equal nor opposite."""
    # BEGIN SOLUTION
    theta = (y0 * y1).sum(dim=-1, keepdim=True).acos()  # [..., 1]
    arc = ((1 - t) * theta).sin() * y0 + (t * theta).sin() * y1  # [..., V]
    return arc / theta.sin()
    # END SOLUTION


if __name__ == "__main__":
    run.section("Halfway from the letter A to the centre of the triangle")
    corner = torch.tensor([1.0, 0.0, 0.0])
    centre = torch.full([3], 1 / 3)
    halfway = great_circle(corner.sqrt(), centre.sqrt(), 0.5) ** 2  # [3] squared, back to chances
    run.report({"by a straight line": (corner + centre) / 2, "by a great circle": halfway})
    run.check("the sum of its chances", halfway.sum(), 1.0, tolerance=1e-6)
    run.remark(
        "On the sphere, halfway is much nearer to the corner: a chance's first steps from 0 count "
        "for more than its later ones.",
        "Average the two square roots instead, with no sines. Is the result on the sphere?",
    )

# %% [markdown]
# ## A flow on the sphere
#
# Join each letter's corner, at $t = 0$, to a noise that is uniform over our eighth of the sphere,
# at $t = 1$. Three things change from flat space, and they are the same on any curved one.
#
# 1. **A velocity is tangent.** Towards the corner $e_i$, at the angle $\theta_i$, it points along
#    the part of $e_i$ that is at right angles to $y$, and has the size $\theta_i / t$.
# 2. **A step leaves the surface**, and must be put back. We divide by the length.
# 3. **Areas change.** The ring at the angle $\theta / t$ shrinks to the ring at $\theta$. So the
#    evidence is $\sin(\theta_i / t) / \sin\theta_i$, and 0 if $\theta_i / t$ is over a right angle.


# %% 07. The exact flow on the sphere
def follow_sphere(y: Tensor, steps: int = 100) -> Tensor:
    """The points [steps + 1, B, 3] from y [B, 3] at t = 1, down to t = 0.1."""
    states = [y]
    for t, r in pairwise(torch.linspace(1, 0.1, steps + 1).tolist()):
        theta = y.clamp(max=1 - 1e-12).acos()  # [B, 3] to each corner
        reachable = theta / t <= math.pi / 2  # [B, 3]
        crowding = (theta / t).sin() / theta.sin()  # [B, 3] the old ring's length over the new
        # A step may leave a point just out of every corner's reach. It then goes to the nearest.
        all_but_zero = 1e-9 * y**50  # [B, 3] by far the largest for the nearest corner
        evidence = torch.where(reachable, crowding, all_but_zero)  # [B, 3]
        posterior = denoise_letter(evidence.log()).softmax(dim=1)  # [B, 3]
        pulls = posterior * theta / (t * theta.sin())  # [B, 3] a tangent's length is sin(theta)
        tangent = pulls - (pulls * y).sum(dim=1, keepdim=True) * y  # [B, 3] at right angles to y
        y = F.normalize(y + (t - r) * tangent, dim=1)
        states.append(y)
    return torch.stack(states)


if __name__ == "__main__":
    run.section("The exact flow on the sphere")
    starts = F.normalize(torch.randn(10_000, 3, dtype=torch.float64).abs(), dim=1)  # uniform
    on_sphere = follow_sphere(starts) ** 2  # [101, 10000, 3] as chances again
    found = law_of(on_sphere[-1].argmax(dim=1, keepdim=True), V=3)  # [3]
    run.report({"shares that end at A, B and C": found})
    run.check("sphere: largest gap to 0.5, 0.3, 0.2", (found - LETTERS).abs().max(), 0.0, 0.025)
    both = {"Dirichlet": paths[:, :120], "great circles, drawn flat": on_sphere[:, :120]}
    run.show("flows", figures.triangles("Two flows to the same three letters", both))
    run.remark(
        "Other paths, and the same law. These have kinks, where a corner falls out of reach.",
        "Print a posterior at t = 0.5. Why has every point made up its mind by then?",
    )

# %% [markdown]
# ## A trained Dirichlet flow
#
# Section 5.11's network reads evidence, so it serves here unchanged, and so does its training. Only
# the corruption and the sampler are new. At the end each token takes its largest coordinate.
#
# The points are continuous, so we cannot list them and push their law. We sample instead, and count
# the strings. Even true strings would show some total variation by chance, so we measure that too.
#
# The trained network is saved as `model.pt`. `load_model` reads it back, and so does `--model`.


# %% 08. Training, and the law of the samples
def corrupt_by_blending(x0: Tensor, V: int) -> Tensor:
    """The log evidence [B, L, V] of the strings x0 [B, L], each at a kappa of its own."""
    kappa = concentration(torch.rand(len(x0), 1, 1))  # [B, 1, 1]
    return kappa * blend(x0, kappa, V).log()


class SimplexModel(SequenceModel):
    """The same network. `draw(labels, guidance)` now follows the Dirichlet flow."""

    def draw_part(self, denoise: Denoiser, n: int) -> Tensor:
        noise = uniform_points(n, self.length, len(self.symbols))  # [n, L, V]
        return follow_simplex(denoise, noise, KAPPAS)[-1].argmax(dim=2)


def load_model(path: str | Path, device: torch.device | str = "cpu") -> SimplexModel:
    """The network that a run saved. `model.draw([1] * 5, guidance=2)` gives five strings."""

    def untrained(saved: Checkpoint) -> SimplexModel:
        return SimplexModel(*(saved.config[name] for name in ("symbols", "length", "classes")))

    return rebuild_model(path, "simplex_flows", untrained, device)


if __name__ == "__main__":
    run.section("A trained network")
    model: SequenceModel
    if run.args.model or data is None:  # saved by an earlier run
        model = load_model(run.args.model, run.device)
    else:
        model = SimplexModel(data.symbols, data.tokens.shape[1], data.classes)
        model = train_on_strings(run, model, data, corrupt_by_blending)
        save_model(run, "simplex_flows", model, config_of(data))
    if data is not None:
        losses = held_out_losses(model, data, corrupt_by_blending)
        run.report({"held-out loss: model, frequencies alone": losses})

    any_class = len(model.classes)
    to_be_counted = data is not None and data.law is not None and not run.trial
    count = run.args.samples if to_be_counted or "samples" in run.given else 500
    strings = model.draw([any_class] * count)
    keep_strings(run, strings)
    if data is not None and data.law is not None:
        truth = data.law[any_class]  # [4096]
        counted = law_of(tokens_of(strings, model.symbols), V=4)  # [4096]
        by_chance = total_variation(law_of(data.tokens[:count], V=4), truth)
        run.report({"total variation of as many true strings": by_chance})
        enough = count >= 20_000  # for chance alone to give under 0.05
        run.require("total variation", total_variation(counted, truth), most=0.1, when=enough)
        run.show("law", figures.laws(truth, {"Dirichlet": counted}))
    run.remark(
        "After a full run the samples' law is close to the truth, from 24 evaluations. No token "
        "jumps, so the error is the network's, the counting's, and that of Heun's steps.",
        "Make KAPPAS four steps. What share of the strings then lacks the motif?",
    )
    run.finish()
