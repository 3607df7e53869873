# %% [markdown]
"""
# Distillation: sampling in one or two steps

A solver follows the flow from noise to data in small steps, and each step costs an evaluation of
the network. A *flow map* jumps straight to the end. A network that has learned that map is called a
**consistency model**. We train one, the *student*, with the help of a finished diffusion model, the
*teacher*, from one fact: two points on the same path end in the same place.

Notes: Section 5.3. Run the cells in order, or

```sh
python lecture_5/distillation.py
python lecture_5/distillation.py --model outputs/distillation/model.pt
```
"""

# %% 01. Setup
import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cis6270.data import ImageSet, toy_dataset
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import in_parts
from cis6270.training import Trainer
from lecture_3.dsm_loss import MLP
from lecture_3.exact_denoiser import Model, exact_model, gaussian
from lecture_3.noise_schedulers import EDMNoiseScheduler
from lecture_3.ode_solvers import heun
from lecture_3.preconditioning import EDMPreconditioner
from lecture_3.sampling import Solver, Step, ddim, sample
from lecture_4.helpers.image_runs import add_checkpoint_flag
from lecture_4.helpers.image_settings import Settings, trainer_for
from lecture_4.helpers.saved_models import add_model_flag, take_folder
from lecture_4.image_diffusion import (
    SCHEDULER,
    GaussianDenoiser,
    ImageModel,
    draw_batch,
    shared_model,
)
from lecture_5.fid import yardstick
from lecture_5.helpers import flow_figures as figures
from lecture_5.helpers.comparison import Comparison, sheet_of_rows, show_saved
from lecture_5.helpers.flow_times import require_one_or_two
from lecture_5.helpers.generators import ImageGenerator, load_generator
from lecture_5.helpers.training_data import add_data_flag, check_data_flag

if __name__ == "__main__":
    steps = Count(1000, "training steps of each student")
    samples = Count(500, "images scored", most=100_000, least=2)
    parser = lecture_parser("distillation", "One or two steps", steps, samples)
    add_checkpoint_flag(parser)
    add_model_flag(parser)
    add_data_flag(parser)
    run = Run(parser, flags="")
    check_data_flag(run)
    take_folder(run, "distillation", trains_others=True)
    run.introduce()
    run.remark(
        "Two students are trained: one on numbers, where we know the answer, and one on images.",
        'For a quick look, write flags="--steps 20" in this cell and run it again.',
    )

# %% [markdown]
# ## A flow map that we know
#
# All through this script the noisy data is $x = x_0 + \sigma\epsilon$, and the time is the noise
# level $\sigma$ itself. Lecture 3 calls this the EDM path, after the paper *Elucidating the Design
# Space of Diffusion-Based Generative Models*. In code a *scheduler* stands for a path, and Lecture
# 4's `SCHEDULER` is this one; it serves for numbers as well as for images.
#
# The **flow map** $f(x, \sigma)$ is the clean point at which the flow from $x$ ends. Is that not
# just what the denoiser $\hat x_0$ gives? For data $N(0, s^2)$ we know both:
#
# $$f(x, \sigma) = \frac{s}{\sqrt{s^2 + \sigma^2}}\,x, \qquad
# \hat x_0(x, \sigma) = \frac{s^2}{s^2 + \sigma^2}\,x .$$
#
# The map shrinks the spread of $x$ to exactly that of the data, and so it gives a *sample*. The
# denoiser gives the *average* of all the data that could lie behind $x$, and shrinks much further.


# %% 02. The flow map of a Gaussian
def gaussian_flow_map(x: Tensor, sigma: float, std: float) -> Tensor:
    """Where the flow of N(0, std^2) data takes x, of any shape, from the level sigma >= 0 to 0."""
    # BEGIN SOLUTION
    noisy_std = math.sqrt(std**2 + sigma**2)  # the spread of x at this level
    shrink = std / noisy_std
    return shrink * x
    # END SOLUTION


def solve_flow(x: float, sigma: float) -> float:
    """The same for N(0, 1/4), the slow way: by following the flow in 400 steps."""
    scheduler = EDMNoiseScheduler(sigma_max=sigma)  # the same path, starting at this level
    denoiser = exact_model(gaussian(std=0.5), scheduler)  # from its formula
    levels = scheduler.timesteps(400)  # [401] from sigma down to 0
    start = torch.tensor([[x]], dtype=torch.float64)  # [1, 1] one point, of one coordinate
    # Lecture 3's loop, `sample`, walks a point down the levels. A *solver* is its rule for one
    # step: `heun` averages the slopes at the step's two ends, and draws nothing at random.
    end = sample(denoiser, scheduler, start, levels, solver=heun)  # [1, 1]
    return end.item()


if __name__ == "__main__":
    run.section("Data N(0, 1/4), from x = 1 at sigma = 2")
    one = torch.tensor([[1.0]])  # [1, 1]
    true_end = gaussian_flow_map(one, sigma=2, std=0.5).item()
    run.check("the flow's end", solve_flow(1, 2), true_end, tolerance=1e-4)
    exact_teacher = exact_model(gaussian(std=0.5), SCHEDULER)  # the denoiser
    run.report({"the denoiser's guess": exact_teacher(one, torch.tensor([2.0])).item()})
    run.remark(
        "One jump of the map lands where 400 steps do. One jump of the denoiser does not.",
        "Print gaussian_flow_map(80 * torch.randn(10_000), 80, 0.5).std(). Is it the data's 0.5?",
    )

# %% [markdown]
# ## What should the student answer?
#
# For real data we do not know $f$, and following the whole flow for every training example would
# be slow. But two facts fix the map: it is the same all along a path, and at $\sigma = 0$ it is $x$
# itself. So take a grid of noise levels. Let the teacher carry $x$ one level down, from $\sigma$ to
# $(x_n, \sigma_n)$, and ask the student where *that* point ends:
#
# $$\text{target for } f(x, \sigma) = \begin{cases} f(x_n, \sigma_n) & \text{if } \sigma_n > 0, \\
# x_n & \text{if } \sigma_n = 0. \end{cases}$$
#
# The student learns from itself, but not in a circle. The lowest level learns from the teacher
# alone, the next from the lowest, and so the right answer spreads up the grid.
#
# Let us work out one target, with a student that is already right at the lower level.

# %% 03. The target
# The noise levels. With so few the answer climbs quickly, but the teacher's steps are long.
GRID = torch.tensor([80, 5, 2, 0.85, 0.25, 0])


def perfect_student(x: Tensor, sigmas: Tensor, condition: Any = None) -> Tensor:
    """The exact map of N(0, 1/4), in the form of a model, for a batch that is all at one level."""
    return gaussian_flow_map(x, sigmas[0].item(), std=0.5)


if __name__ == "__main__":
    run.section("The target for x = 1 at sigma = 2, if the student is already right at 0.85")
    one_level_down = sample(exact_teacher, SCHEDULER, one, GRID[2:4], heun)  # [1, 1] x_n
    wanted = perfect_student(one_level_down, GRID[3:4])  # [1, 1]
    run.report({"the target, and the true end": [wanted.item(), true_end]})
    run.remark(
        "The target is 4% off. That is the error of the teacher's one long step, from 2 to 0.85.",
        "Change 0.85 to 1.8 in GRID, and watch the error all but vanish. Then change it back.",
    )

# %% [markdown]
# ## The consistency loss
#
# The gap between the student's output and its target is
#
# $$e = f(x, \sigma) - \operatorname{stopgrad}(\text{target}).$$
#
# The **stop-gradient** leaves a value as it is, but has training treat it as a constant; in torch
# it is `detach`. The target is the student's own answer at a cleaner level, where it knows better.
# Without the stop, training would also pull that better answer towards the worse one.
#
# The size of the gap is measured by the **pseudo-Huber loss**, with the mean over an item's pixels:
#
# $$\mathcal L = \sqrt{\operatorname{mean}(e^2) + c^2} - c .$$
#
# The constant $c$ says what counts as a small gap. Far below $c$, the loss is about $e^2 / 2c$, a
# squared error. Far above, it is about $|e|$, so that a few hard images cannot drown the others.
# Subtracting $c$ only makes a perfect match score 0. Our $c = 0.01$ is about one grey level: pixels
# run from -1 to 1 in steps of 2 / 255.


# %% 04. The loss
def consistency_loss(output: Tensor, target: Tensor, c: float = 0.01) -> Tensor:
    """L as above for each item of a batch [B, ...], then averaged: a scalar tensor.

    An item has one dimension or several, and c >= 0. No gradient reaches `target`.
    """
    # BEGIN SOLUTION
    gap = output - target.detach()  # [B, ...] e
    mean_square = (gap**2).flatten(1).mean(dim=1)  # [B] over each item's own pixels
    losses = (mean_square + c**2).sqrt() - c  # [B]
    return losses.mean()
    # END SOLUTION


if __name__ == "__main__":
    run.section("The pseudo-Huber loss, at c = 0.01")
    gaps = [0.0001, 0.001, 0.1, 1.0]
    zero = torch.zeros(1, 1, dtype=torch.float64)
    run.report({"gap": gaps, "loss": [consistency_loss(zero + size, zero) for size in gaps]})
    run.remark(
        "Ten times the gap costs 100 times as much below c, but only about 10 times above it.",
        "Pass c=10. Which familiar loss is it then, up to a factor?",
    )

# %% [markdown]
# ## One step of distillation
#
# Now the pieces together, for a batch of clean data $x_0$, its noise $\epsilon$, and one level
# $\sigma$ of the grid. The student is shown $x = x_0 + \sigma\epsilon$. The teacher takes one of
# Heun's steps from there to the grid's next level, which gives the target as above. The result is
# the consistency loss of the student's answer against that target.
#
# The student's $f$ appears twice, so the function is given it twice: as `student`, which is being
# trained, and as `target_student`, which answers for the target. For us the two have the same
# weights. (The original paper lets the second be a running average of the first.)
#
# Two arguments are for the images of the last cell, and are None for numbers. `condition` holds
# each image's class label. `clip` is then 1, since pixels run from -1 (black) to 1 (white): every
# estimate of a *clean* image is cut to that range. Any answer below -1 then counts as exactly
# black, which makes a flat background easy to hit. The noisy $x$ and $x_n$ are never cut.


# %% 05. The loss of one batch
def distillation_loss(
    teacher: Model,
    student: Model,
    target_student: Model,
    x0: Tensor,
    eps: Tensor,
    k: int,
    condition: Any = None,
    clip: float | None = None,
) -> Tensor:
    """The `consistency_loss`, with its default c, for x0 and eps [B, ...] at sigma = GRID[k] > 0.

    Each of the three models is called as `model(x, sigmas, condition=condition)`, with sigmas [B].
    None may be asked at sigma = 0. A `clip` cuts every answer of all three to [-clip, clip].
    The gradient flows through the answer of `student` alone, and never through the target. An
    entry that has been cut passes none, as with `clamp`.
    You may write the teacher's step yourself, or use `sample`, which takes `condition` and `clip`
    as keywords, and does both for the model that it is given.
    """
    # BEGIN SOLUTION
    sigma = GRID[k].item()
    sigma_next = GRID[k + 1].item()
    x = x0 + sigma * eps  # [B, ...]

    def jump(network: Model, state: Tensor, level: float) -> Tensor:
        """f(state, level), for a batch that is all at one level."""
        sigmas = state.new_full([len(state)], level)  # [B]
        end = network(state, sigmas, condition=condition)  # [B, ...]
        return end if clip is None else end.clamp(-clip, clip)

    with torch.no_grad():  # the target is a constant, so nothing need be recorded for it
        one_step = GRID[k : k + 2]  # [2] sigma and sigma_n
        x_next = sample(teacher, SCHEDULER, x, one_step, heun, condition=condition, clip=clip)
        has_ended = sigma_next == 0  # then f(x_n, 0) is x_n itself, which anchors all the rest
        target = x_next if has_ended else jump(target_student, x_next, sigma_next)  # [B, ...]
    output = jump(student, x, sigma)  # [B, ...]
    return consistency_loss(output, target)
    # END SOLUTION


if __name__ == "__main__":
    run.section("The loss at each level, of the true map and of the denoiser in its place")
    clean = 0.5 * torch.randn(1000, 1)  # [1000, 1] data N(0, 1/4)
    its_noise = torch.randn(1000, 1)  # [1000, 1]
    run.report({"sigma": GRID[:-1]})
    for name, f in {"the true map": perfect_student, "the denoiser": exact_teacher}.items():
        losses = [distillation_loss(exact_teacher, f, f, clean, its_noise, k) for k in range(5)]
        run.report({f"loss of {name}": losses})
    run.remark(
        "Even the true map has a loss, as the teacher's long steps stray from the flow. At the "
        "lowest level the teacher's step is the denoiser's answer, so there the denoiser has none.",
        "Add a student that always answers 0. At which level alone does the loss object to it?",
    )

# %% [markdown]
# ## Consistency distillation
#
# Training is now: draw clean data, its noise and a level of the grid, and take a step down the
# gradient of that loss. We try it first where we can check it, with the exact denoiser of
# $N(0, 1/4)$ as the teacher.


# %% 06. Training a student
def distil(
    run: Run,
    teacher: Model,
    trainer: Trainer,
    next_batch: Callable[[], tuple[Tensor, Any]],
    top: int = 0,
    clip: float | None = None,
) -> Any:
    """Train the trainer's model, the student, at the levels from GRID[top] down.

    `next_batch()` gives clean data, and its labels or None.
    """
    student = trainer.model
    trainer.replay = False  # a GPU cannot record one step and repeat it, since the level changes

    def batch_loss() -> Tensor:
        x0, condition = next_batch()  # [B, ...]
        k = int(torch.randint(top, len(GRID) - 1, ()))  # never the last; one for the whole batch
        eps = torch.randn_like(x0)  # [B, ...]
        # `trainer.network` is the same student: one f gives both the target and the output.
        # (On several GPUs it is the student in a wrapper, which shares gradients among them.)
        return distillation_loss(teacher, trainer.network, student, x0, eps, k, condition, clip)

    # `fit` takes an optimiser step on each batch_loss(). It returns a frozen copy of the network,
    # in evaluation mode, whose weights are an average over the recent steps.
    return trainer.fit(batch_loss, run.args.steps, run.args.quiet)


def gaussian_batch(device: torch.device) -> tuple[Tensor, None]:
    """128 draws of N(0, 1/4), [128, 1], which have no labels."""
    return 0.5 * torch.randn(128, 1, device=device), None


if __name__ == "__main__":
    run.section("A student of the exact teacher")
    network = MLP(dimensions=1, width=32)  # a multilayer perceptron, for points of one coordinate
    # Lecture 3's preconditioner scales the network's input and output to suit the noise level, and
    # adds a share of x. As sigma falls to 0 only x is left, as f(x, 0) = x demands.
    small = EDMPreconditioner(network).to(run.device)
    numbers = partial(gaussian_batch, run.device)
    small = distil(run, exact_teacher, Trainer(small, seed=run.args.seed), numbers)

    starts = torch.linspace(-2, 2, 9)[:, None]  # [9, 1] of which row 6 is x = 1
    at_level_2 = torch.full([9], 2.0, device=run.device)  # [9]
    learned = small(starts.to(run.device), at_level_2).cpu()  # [9, 1]
    exact = gaussian_flow_map(starts, sigma=2, std=0.5)  # [9, 1]
    run.report({"f(1, 2): learned, exact": [learned[6, 0], exact[6, 0]]})
    run.require("largest error for |x| < 2", (learned - exact).abs().max(), most=0.1)
    run.remark(
        "After a full run the student is near the map's 0.24, though its teacher answers 0.06.",
        "Train for --steps 20. Is that long enough for the answer to climb to sigma = 2?",
    )

# %% [markdown]
# ## One or two steps
#
# To sample, draw noise at $\sigma = 80$ and jump once. A second jump mends some of the first's
# errors: add *fresh* noise $z$ to the result, up to a lower level $\sigma_n$, and jump again.
#
# $$x_n = f(x, \sigma) + \sigma_n z .$$
#
# That is one more solver for Lecture 3's loop. The loop hands it a `step`, which holds the model's
# answer, `step.x0`, and the level that we are going to, `step.to`.

# %% 07. Jump, add noise, and jump again
LEVELS = {1: [80.0, 0.0], 2: [80.0, 0.85, 0.0]}  # by number of jumps; the student knows only GRID's


def jump_and_renoise(step: Step) -> Tensor:
    """The model's answer, noised afresh to the next level."""
    a_next = step.to.a  # the size of the signal there: always 1 on our path
    sigma_next = step.to.sigma  # sigma_n, which is 0 after the last jump
    z = step.noise()  # [B, ...] fresh standard noise
    return a_next * step.x0 + sigma_next * z


if __name__ == "__main__":
    run.section("The spread of samples after two jumps; the data's is 0.5")
    noise = 80 * torch.randn(10_000, 1)
    by_map = sample(perfect_student, SCHEDULER, noise, LEVELS[2], jump_and_renoise)  # [10000, 1]
    by_denoiser = sample(exact_teacher, SCHEDULER, noise, LEVELS[2], jump_and_renoise)
    run.report({"spread: flow map, denoiser": [by_map.std(), by_denoiser.std()]})
    run.remark(
        "Jumps of the map keep the data's spread. Jumps of the denoiser lose more than half of it.",
        "Use LEVELS[1], a single jump. What is left of the denoiser's spread?",
    )

# %% [markdown]
# ## A head start
#
# The grid's top step, from 80 to 5, is so long that on images the teacher's one step goes astray,
# and a student would copy its faults. We can do without it. Noise of size 5 leaves only an image's
# rough outline, and Lecture 4's Gaussian describes that well: a class's mean $\mu$, and its
# variance $v_i$ along each principal direction $u_i$. So we draw from that Gaussian, and add noise:
#
# $$x = \mu + \sum_i \sqrt{v_i}\,z_i\,u_i + 5\,\epsilon .$$
#
# The $z_i$ and $\epsilon$ are standard noise. No network is asked, and yet we are at $\sigma = 5$.

# %% 08. Starting below the top level
TOP = 1  # images start at GRID[TOP], which is 5
IMAGE_LEVELS = {1: [5.0, 0.0], 2: [5.0, 0.85, 0.0]}  # by number of jumps


def head_start(fitted: GaussianDenoiser, labels: Tensor, shape: tuple[int, ...]) -> Tensor:
    """For each of the labels [B], a noisy image of this `shape` (C, H, W), at GRID[TOP]."""
    u = fitted.directions[labels]  # [B, K, K] a column for each direction, in the basis
    v = fitted.variances[labels]  # [B, K]
    amounts = v.sqrt() * torch.randn_like(v)  # [B, K] how far to go along each direction
    coordinates = torch.einsum("bki,bi->bk", u, amounts)  # [B, K] the sum over i
    rough = fitted.means[labels] + coordinates @ fitted.basis.T  # [B, D] from the basis to pixels
    x = rough + GRID[TOP].item() * torch.randn_like(rough)  # [B, D]
    return x.reshape(len(labels), *shape)


if __name__ == "__main__":
    run.section("At sigma = 5: the spread along the first class's strongest direction")
    drawings, classes = toy_dataset(2000)  # [2000, 1, 28, 28] and [2000]
    fitted = GaussianDenoiser(D=28 * 28, classes=10)
    fitted.fit(drawings, classes)
    strongest = fitted.basis @ fitted.directions[0, :, -1]  # [D] the variances rise, so the last
    first_class = drawings[classes == 0]  # [200, 1, 28, 28]
    noised = first_class + 5 * torch.randn_like(first_class)
    started = head_start(fitted, classes[classes == 0], (1, 28, 28))  # the same shape
    spreads = [(x.flatten(1) @ strongest).std() for x in (noised, started)]
    run.report({"spread: noised drawings, head start": spreads})
    run.remark(
        "The two are alike, and wider than the noise's own 5: the outline still shows.",
        "Take the amounts out of head_start. What spread is left, and what would samples lose?",
    )

# %% [markdown]
# ## A fast image generator
#
# Now the teacher is Lecture 4's image model, which by default has learned the course's small
# synthetic drawings. The student starts as a copy of it. We count the cost of an image in
# evaluations of the network. For a fair contest the teacher gets the same head starts.
#
# Its quality is Section 5.1's *distance*: a fixed network, `edges`, turns images into features, and
# we compare those of generated images with those of real ones. Lower is better, down to the
# *floor*, the distance that real images themselves score. `yardstick` sets up that measurement.
#
# The student is saved as `model.pt`, without its teacher. `load_model` reads it back, and so does
# `--model`.


# %% 09. Teacher against student
class Student(ImageGenerator):
    """A network that jumps, and its head start. The base class adds `draw(labels)` and `save`."""

    kind = "distillation"

    def __init__(self, settings: Settings, network: ImageModel) -> None:
        super().__init__(settings)
        self.network = network
        self.gaussian = GaussianDenoiser(math.prod(self.shape), self.any_class)

    def start(self, labels: Tensor) -> Tensor:
        return head_start(self.gaussian, labels.to(self.here.device), self.shape)

    def draw_part(self, labels: Tensor, steps: int = 2) -> Tensor:
        require_one_or_two(steps)
        x = self.start(labels)  # [B, C, H, W]
        return draw_from(x, labels, self.network, IMAGE_LEVELS[steps], jump_and_renoise)


def draw_from(x: Tensor, labels: Tensor, model: ImageModel, sigmas: Any, solver: Solver) -> Tensor:
    """Take the noisy images x [B, C, H, W] down the levels `sigmas`. The result is on the CPU."""
    device = next(model.parameters()).device

    def draw(rows: Tensor) -> Tensor:
        """A part of the images, small enough to fit in memory."""
        part = x[rows].to(device)
        condition = labels[rows].to(device)
        return sample(model, SCHEDULER, part, sigmas, solver, condition=condition, clip=1.0)

    return in_parts(draw, torch.arange(len(x)), size=200)


def train_student(run: Run, teacher: ImageModel, settings: Settings, data: ImageSet) -> Student:
    """A copy of the teacher, taught to jump."""
    network = copy.deepcopy(teacher).requires_grad_()
    gentle = replace(settings, lr=1.5e-3)  # a low rate, for weights that are already trained
    trainer = trainer_for(network, gentle, run.args.seed, precision="auto")  # Lecture 4's
    images = partial(draw_batch, data.kept_on(run.device), run.device, 32, settings.flips)
    student = Student(settings, distil(run, teacher, trainer, images, top=TOP, clip=1.0))

    # The head start's Gaussian. We fit our own, since a teacher trained with --plain has none.
    many = draw_batch(data, torch.device("cpu"), settings.images_for_gaussian, settings.flips)
    student.gaussian.fit(*many)
    return student.to(run.device)


def load_model(path: str | Path, device: torch.device | str = "cpu") -> Student:
    """The student that a run saved: `draw(labels)` jumps twice, `draw(labels, steps=1)` once."""

    def untrained(settings: Settings) -> Student:
        return Student(settings, ImageModel(settings))

    return load_generator(path, Student.kind, untrained, device)


if __name__ == "__main__":
    run.section("Images, scored with the edges network")
    if run.args.model:  # saved by an earlier run: we only draw with it
        show_saved(run, load_model(run.args.model, run.device), yardstick)
    else:
        teacher = shared_model(run)  # Lecture 4's model: loaded, or trained if none is saved
        contest = Comparison(run, teacher, yardstick)  # the same labels, data and distance
        student = train_student(run, teacher, contest.settings, contest.data)
        student.save(run)

        starts = in_parts(student.start, contest.labels, size=200)  # [samples, C, H, W]
        from_starts = partial(draw_from, starts, contest.labels)
        # Images by number of evaluations. At 1 and 2, both models are asked at the same levels.
        by_student = {
            n: from_starts(student.network, IMAGE_LEVELS[n], jump_and_renoise) for n in (1, 2)
        }
        # `heun` would ask the teacher twice in a step. `ddim` asks once, and adds no fresh noise.
        by_teacher = {n: from_starts(teacher, IMAGE_LEVELS[n], ddim) for n in (1, 2)}
        # The very steps that the student was taught: two evaluations each, and one for the last.
        by_teacher[7] = from_starts(teacher, GRID[TOP:], heun)

        teacher_scores = contest.score_by_steps("teacher", by_teacher)
        student_scores = contest.score_by_steps("student", by_student)
        [floor] = contest.score({"real images": contest.real})
        above_floor = (student_scores[1] - floor) / (teacher_scores[1] - floor)
        # We claim this only of the course's own drawings, and of enough of them for a steady score.
        course_drawings = not contest.settings.data  # `data` names your own images, if any
        claimed = course_drawings and len(contest.labels) >= 200
        run.require("student / teacher at 1, above the floor", above_floor, most=0.25, when=claimed)

        run.show("distance", figures.distances(teacher_scores, student_scores, floor))
        rows = {f"teacher, {n}": images for n, images in by_teacher.items()}
        rows |= {f"student, {n}": images for n, images in by_student.items()}
        run.show("samples", sheet_of_rows("One start to a column, by number of evaluations", rows))
    run.remark(
        "The teacher's single step is a blur, an average of drawings. After a full run the "
        "student's is a drawing. A perfect student's single step would copy the row 'teacher, 7'.",
        "Give the student the solver ddim, which adds no fresh noise. Is its second step as good?",
    )
    run.finish()
