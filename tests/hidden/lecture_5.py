"""Random inputs for the exercises of Lecture 5. No handout holds this file."""

import math
import runpy
import sys
from functools import partial

import torch
from torch import nn

from cis6270.grading.catalogue import CHECKS
from cis6270.grading.hidden import Cases
from cis6270.tensors import per_item
from lecture_3.sampling import Level
from lecture_5.inverse_problems import block_average
from lecture_5.latent_diffusion import HEADS, TransformerBlock
from lecture_5.masked_diffusion import MASK

PUBLIC = runpy.run_path(str(CHECKS / "test_lecture_5.py"))
OWN_DTYPES = (torch.float32,)  # for a result whose dtype is not that of the arguments


def by(name):
    """Observe the facts that this function of the public checks lists, on other inputs."""
    return lambda function, arguments: PUBLIC[name](function, *arguments.values())


def magnified(result):
    """A million times as large, so that the comparison's least absolute slack hides nothing."""
    if isinstance(result, tuple | list):
        return [magnified(item) for item in result]
    return 1e6 * result if isinstance(result, torch.Tensor) else result


def closely(function, arguments):
    return magnified(function(*arguments.values()))


# Large sizes and extreme values, in float64, where rounding hides no cap, floor or added epsilon.
# The tolerance is wider wherever a right answer may hold a constant in float32.
exactly = partial(Cases, dtypes=(torch.float64,), observe=closely, tolerance=1e-9, count=4)
MANY = 1031  # more than any usual chunk, and a multiple of none


class Network(nn.Module):
    """A model for batches of any shape, which minds every one of its arguments."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(0.5 + torch.rand(4))

    def forward(self, x, t, condition=None):
        if t.shape != x.shape[:1]:
            raise ValueError(f"the model wants times of shape [{len(x)}], not {list(t.shape)}")
        t, w = per_item(t, x).to(x.dtype), self.weights
        label = 0 if condition is None else per_item(condition, x).to(x.dtype).cos()
        x = x / (1 + t**2).sqrt()
        return w[0] * x + w[1] * x.roll(1, -1).tanh() + w[2] * t.log1p().cos() / 2 + w[3] * label


# Section 5.1


@Cases("frechet_distance", tolerance=1e-3)
def gaussians(draw):
    D = draw.side(1, 6)
    # Roots of a singular covariance are too rough in float32.
    least = 1 if draw.dtype == torch.float64 else D + 2
    columns = [D, D] if draw.index == 9 else [draw.side(least, D + 4) for _ in range(2)]
    return {
        "mu": draw.normal(D),
        "factor": draw.normal(D, columns[0]),
        "mu_ref": draw.normal(D),
        "factor_ref": 2 * draw.normal(D, columns[1]),
    }


@exactly("frechet_distance", tolerance=1e-8, count=5)
def extreme_gaussians(draw):
    """Of full rank, so that the textbook's roots are exact enough too."""
    D, columns = draw.each((70, 150), (3, MANY), (4, 12), (4, 12), (2, 9))
    scale, centre = draw.each(0.1, 1, 1e-5, 1e3, 1), draw.each(0, 0, 0, 0, 1e3)
    return {
        "mu": centre + scale * draw.normal(D),
        "factor": scale * draw.normal(columns, D).T,
        "mu_ref": centre + scale * draw.normal(D),
        "factor_ref": scale * draw.normal(D, 2 * D + 3) * draw.uniform(0.3, 2, D, 1),
    }


@exactly("frechet_distance", tolerance=1e-5, count=3)
def like_gaussians(draw):
    """One has no spread, or both have one mean or one factor."""
    mu, factor = draw.normal(3), draw.normal(3, 7)
    return {
        "mu": mu,
        "factor": factor,
        "mu_ref": mu + draw.each(1, 0, 0.01) * draw.normal(3),
        "factor_ref": draw.each(0, -1.01, 1) * factor,
    }


def uneven_batches(draw):
    """Their means differ, and in some cases the first has one row, or is the only one."""
    sizes = draw.each([4, 1, 9], [1, 1, 6, 2], [7], [3, 12, 5, 1], [1, 1], [5, 2, 2])
    D, dtype = draw.each(3, 2, 5, 1, 4), draw.choice(torch.float32, torch.float64)
    return {"batches": [(draw.normal(B, D) + draw.normal(D) + 1).to(dtype) for B in sizes]}


def count_and_mean(function, arguments):
    n, mu, _ = function(batch for batch in arguments["batches"])
    return {"n": n, "mu": mu.double()}


def covariance(function, arguments):
    return {"Sigma": function(batch for batch in arguments["batches"])[2].double()}


def in_float64(function, arguments):
    _, mu, sigma = function(batch for batch in arguments["batches"])
    right = torch.cat(arguments["batches"]).double().T.cov()
    return {
        "the answer is in float64": mu.dtype == sigma.dtype == torch.float64,
        "Sigma is right": bool((sigma - right).abs().max() < 1e-4),
    }


streaming = partial(Cases, "streaming_moments", dtypes=OWN_DTYPES, count=6)
means = streaming("mean", observe=count_and_mean)(uneven_batches)
covariances = streaming("covariance", observe=covariance)(uneven_batches)


def long_or_wide(draw):
    """A stream that drifts: of many batches, of a large one, or of many features."""
    sizes, D = draw.each(([1, 2] * 130, 2), ([3, 4 * MANY, 2], 2), ([5, 4], 131))
    rows = draw.normal(sum(sizes), D).double() + torch.linspace(0, 3, sum(sizes))[:, None]
    return {"batches": list(rows.split(sizes))}


def all_three(function, arguments):
    n, mu, sigma = function(batch for batch in arguments["batches"])
    return {"n": n, "mu": magnified(mu), "Sigma": magnified(sigma)}


long_streams = streaming("one pass", observe=all_three, tolerance=1e-5, count=3)(long_or_wide)


@streaming("far from zero", observe=all_three, tolerance=1e-10, count=4)
def every_digit(draw):
    """Rounding to float32 shows, at whichever stage. One feature never changes."""
    dtypes = draw.each([torch.float32], [torch.float64], [torch.float32, torch.float64])
    scale, sizes = draw.each(1, 1e-4, 1, 1e4), draw.each([7, 3, 1, 6], [1, 9, 3])
    rows = scale * (draw.normal(sum(sizes), 4).double() / 3 * torch.tensor([1, 0, 2, 9]) + 0.7)
    return {"batches": [x.to(dtypes[i % len(dtypes)]) for i, x in enumerate(rows.split(sizes))]}


def long_batches(draw, offset):
    sizes = [draw.side(2, 9), 70, 1, *[40] * 6]
    centre = offset * draw.uniform(0.5, 1, 48).double() * draw.normal(48).sign()
    return {"batches": [centre + draw.normal(B, 48) + 0.3 * draw.normal(48) for B in sizes]}


@streaming("one pass", observe=by("long_stream"), count=1)
def near_zero(draw):
    return long_batches(draw, 1)


@streaming("far from zero", observe=by("long_stream"), count=1)
def far_from_zero(draw):
    return long_batches(draw, 1e8)


@streaming("far from zero", observe=in_float64, count=2)
def far_for_float32(draw):
    return {"batches": [1e4 + draw.normal(B, 3) for B in draw.each([1, 20, 9], [30, 4])]}


@streaming("far from zero", observe=in_float64, count=3)
def far_in_some_features(draw):
    centre = torch.tensor(draw.each([0, 1e8, -1e8], [-1e8, -1e8, -1e8], [3e6, 0, 0])).double()
    sizes = draw.each([1, 1, 20, 9], [30], [1] * 12)
    return {"batches": [centre + draw.normal(B, 3) for B in sizes]}


@Cases("kid", tolerance=1e-3, count=6)
def two_sets(draw):
    D = draw.side(1, 8)
    return {"x": draw.normal(draw.side(2, 9), D) - 0.5, "y": draw.normal(draw.side(2, 9), D) + 1}


@exactly("kid", count=5)
def large_sets_and_copies(draw):
    N, M, D = draw.each((MANY, 3, 2), (2, 270, 3), (5, 5, 2 * MANY), (6, 4, 2), (4, 4, 3))
    x, y = (draw.each(1, 1, 1, 100, 1) * draw.normal(rows, D) for rows in (N, M))
    x[-1], y[0] = x[0], x[0]  # a copy is another row
    # The estimate for a set against itself is below 0.
    return {"x": x, "y": draw.each(y, y, y, y, x.clone())}


def as_a_number(function, arguments):
    return float(function(*arguments.values()))


@Cases("share_covered", observe=as_a_number, dtypes=OWN_DTYPES, count=6)
def clouds(draw):
    D, M, dtype = draw.side(1, 5), draw.side(6, 40), draw.choice(torch.float32, torch.float64)
    given = {
        "queries": 2 * draw.normal(draw.each(50, M, 31, 1), D).to(dtype),
        "support": draw.normal(M, D).to(dtype),
    }
    return given | draw.each({}, {"k": 1}, {"k": 2}, {"k": 5}, {"k": M - 1})


@Cases("share_covered", observe=as_a_number, dtypes=OWN_DTYPES, count=6)
def whole_numbers_with_ties_and_copies(draw):
    D = draw.each(1, 2)
    support = draw.whole(-6, 6, 7, D)
    return {
        "queries": draw.whole(-11, 11, 60, D).float(),
        "support": torch.cat([support, support[:2]]).float(),
        "k": draw.each(1, 2, 3),
    }


@Cases("share_covered", observe=as_a_number, dtypes=OWN_DTYPES, count=5)
def large_or_tiny_clouds(draw):
    N, M, D, k = draw.each(
        (2 * MANY, 9, 2, 1), (99, MANY, 2, 1), (99, 70, 1, 33), (99, 9, 140, 2), (99, 9, 2, 2)
    )
    scale, spread = draw.each(1, 1, 1e6, 1, 1e-8), draw.each(2, 3, 3, 1.08, 2)
    return {
        "queries": scale * spread * draw.normal(N, D).double(),
        "support": scale * draw.normal(M, D).double(),
        "k": k,
    }


@Cases("share_covered", observe=as_a_number, dtypes=OWN_DTYPES, count=2)
def just_outside_a_ball(draw):
    """The rows at 0 are copies, whose balls are points. The ball about 9 reaches 7 and 11."""
    support = torch.tensor([0, 0, 6, 7, 9]).double()
    queries = torch.tensor([0, 0, 0, 11, 11 + 1e-9, 5 - 1e-9, 5 + 1e-9, 1e-4], dtype=torch.float64)
    sign = draw.each(1, -1)
    return {"queries": sign * queries[:, None], "support": sign * support[:, None], "k": 1}


# Sections 5.2 and 5.3


def large_shape(draw):
    """Many items, large items, and then small batches of several ranks."""
    return draw.each((MANY, 2), (2, 3, 19, 23), (5, 2, 1, 3, 2), (5, 3))


@Cases("pair_loss", gradients=["model"], count=8)
def pairs(draw):
    shape = draw.shape()
    return {
        "model": draw.network(Network()),
        "x0": draw.normal(*shape),
        "eps": draw.normal(*shape),
        "t": draw.uniform(0, 1, shape[0]),
    }


@exactly("pair_loss", gradients=["model"], tolerance=1e-11)
def extreme_pairs(draw):
    shape, scale = large_shape(draw), draw.each(1, 1, 300, 1)
    t = draw.uniform(0, 1, shape[0])
    t[:4] = torch.tensor([0, 1, 1e-6, 1 - 1e-6])[: len(t)]
    return {
        "model": draw.network(Network()),
        "x0": scale * draw.normal(*shape),
        "eps": scale * draw.normal(*shape),
        "t": t,
    }


@Cases("bend", count=6)
def paths(draw):
    return {"states": draw.normal(draw.side(3, 9), draw.batch_size, draw.side())}


@exactly("bend", tolerance=1e-6, count=6)
def extreme_paths(draw):
    """Long, many, wide, of one step, nearly straight, and far from zero."""
    T, B, D = draw.each((1024, 2, 2), (2, MANY, 2), (4, 2, MANY), (1, 3, 2), (4, 3, 2), (4, 3, 2))
    states = draw.each(1, 1, 1, 1, 1e-3, 1) * draw.normal(T + 1, B, D) + draw.each(
        0, 0, 0, 0, 0, 1e5
    )
    states = states + torch.linspace(0, 1, T + 1)[:, None, None] * draw.normal(B, D)
    states[:, 0] = states[0, 0].clone()  # a path that stands still
    return {"states": states}


@Cases("gaussian_flow_map", count=6)
def noisy_points(draw):
    return {
        "x": draw.normal(*draw.shape(ranks=(1, 2, 4))),
        "sigma": draw.each(draw.number(0.1, 3), 80, draw.number(3, 20), 0.0),
        "std": draw.number(0.2, 3),
    }


@exactly("gaussian_flow_map", tolerance=1e-6, count=6)
def extreme_levels(draw):
    sigma, std = draw.each((1e4, 0.5), (1e-3, 0.1), (0.0, 1e-4), (2e-5, 1e-5), (3.0, 500.0), (4, 3))
    x = draw.each(1e4, 1, 1, 1e-5, 500, 1) * draw.normal(*draw.each((MANY,), (2, 3, 4), (1,)))
    return {"x": x, "sigma": sigma, "std": std}


def with_a_tracked_target(function, arguments):
    target = arguments["target"].clone().requires_grad_()
    loss = function(*(arguments | {"target": target}).values())
    reaches = getattr(loss, "requires_grad", False)
    if reaches:
        (slope,) = torch.autograd.grad(loss.sum(), target, retain_graph=True, allow_unused=True)
        reaches = slope is not None and bool(slope.any())
    return {"the loss": loss, "a gradient reaches the target": reaches}


@Cases("consistency_loss", gradients=["output"], observe=with_a_tracked_target, count=8)
def gaps(draw):
    shape = draw.shape()
    target = draw.normal(*shape)
    sizes = draw.uniform(0.1, 2, shape[0]) * draw.each(1, 1, 1, 0.05)
    sizes[2:3] = 0  # a perfect match, where a root taken too early has no gradient
    given = {"output": target + per_item(sizes, target) * draw.normal(*shape), "target": target}
    return given | draw.each({}, {"c": draw.number(0.1, 1)}, {"c": 0.05}, {})


@exactly("consistency_loss", gradients=["output"], tolerance=1e-10, count=6)
def extreme_gaps(draw):
    """Each c is exact in float32 too."""
    size, c = draw.each((1, 0.5), (1, 2**-7), (1e3, 16.0), (1e-4, 2**-7), (1e-6, 2**-20), (1, 0.0))
    target = 3 * draw.normal(*large_shape(draw))
    return {"output": target + size * draw.normal(*target.shape), "target": target, "c": c}


def lesson(draw, k, one_student=False, shape=None):
    shape, student = shape or draw.shape(ranks=(2, 4, 3)), draw.network(Network())
    return {
        "teacher": draw.network(Network()).requires_grad_(False),
        "student": student,
        "target_student": student if one_student else draw.network(Network()),
        "x0": draw.normal(*shape),
        "eps": draw.normal(*shape),
        "k": k,
    }


distilling = partial(Cases, "distillation_loss", tolerance=5e-4)


@distilling("last level", count=2)
def last_level(draw):
    return lesson(draw, 4)


@distilling("higher levels", count=4)
def higher_levels(draw):
    return lesson(draw, draw.each(0, 1, 2, 3))


@distilling("labels and clipping", count=5)
def images(draw):
    labels = draw.whole(0, 9, draw.batch_size)
    condition, clip = draw.each((labels, 1.0), (labels, None), (None, 1.4), (labels, 0.7))
    given = lesson(draw, draw.each(1, 3, 2, 0, 4), one_student=True)
    return given | {"condition": condition, "clip": clip}


@distilling("gradient", gradients=["student"], count=3)
def training(draw):
    given = lesson(draw, draw.each(2, 4, 0), one_student=True)
    return given | draw.each({}, {"condition": None, "clip": 100.0})


finely = partial(exactly, "distillation_loss", tolerance=1e-5)


def large_lesson(draw, k):
    given = lesson(draw, k, shape=large_shape(draw))
    return given | {"x0": 3 * given["x0"]}


@finely("last level", count=2)
def large_last_level(draw):
    return large_lesson(draw, 4)


@finely("higher levels")
def large_higher_levels(draw):
    return large_lesson(draw, draw.each(3, 0, 1, 2))


@finely("labels and clipping", count=5)
def labels_and_clip_at_every_level(draw):
    given = large_lesson(draw, draw.each(1, 3, 0, 2, 4))
    labels = draw.each(1, 1, 1, 0, 1) * draw.whole(0, 999, len(given["x0"]))
    return given | {"condition": labels, "clip": draw.each(2.5, 0.3, 1, 2.0, 0.6)}


def slopes(function, arguments):
    """Whether backward gives the slope of the answer's own loss, in the student's weights alone."""
    models = [arguments[name] for name in ("student", "teacher", "target_student")]
    weights = [model.weights.requires_grad_() for model in models]
    loss = function(*arguments.values())
    slope, *others = torch.autograd.grad(loss, weights, materialize_grads=True)
    start, direction = weights[0].detach().clone(), torch.tensor([1, 0.7, 0.4, 0.2]).double()
    weights[0].data = start + 1e-7 * direction
    rise = (function(*arguments.values()) - loss).item() / 1e-7
    weights[0].data = start
    return {
        "the gradient is the slope of the loss": abs((slope @ direction).item() - rise) < 1e-4,
        "a gradient reaches the teacher or the target": any(bool(g.any()) for g in others),
    }


@finely("gradient", observe=slopes, count=3)
def training_on_images(draw):
    given = lesson(draw, draw.each(1, 4, 3), shape=(5, 2, 4))
    given["student"].weights.data *= 2  # so that it is cut in entries where its target is not
    condition = draw.each(draw.whole(0, 9, 5), None, draw.whole(0, 9, 5))
    return given | {"condition": condition, "clip": draw.each(1.0, 0.7, None)}


# Section 5.4


def observation(draw):
    """A batch, a projection, and what that shows of another batch."""
    kind = draw.each("one mask", "blocks", "a mask each", "means")
    shape = draw.shape(ranks=(4,) if kind == "blocks" else (2, 3, 4))
    shape = (*shape[:-1], shape[-1] + 1)
    mask = draw.mask(*shape[kind == "one mask" :])
    project = {
        "blocks": partial(block_average, side=2),
        "means": lambda x: x.mean(dim=-1, keepdim=True).expand_as(x),
    }.get(kind, lambda x: x * mask)
    return draw.normal(*shape), project(draw.normal(*shape)), project


@Cases("replace_observed", count=8)
def estimates(draw):
    return dict(zip(["x0", "y", "project"], observation(draw), strict=True))


def extreme_observation(draw, symmetric):
    """P mixes an item's entries, or shows none, or all. Some of y is 0."""
    shape = draw.each((MANY, 3), (2, 3, 19, 23), (5, 2, 1, 3, 2), (5, 3), (2, 4), (3, 4))
    u = draw.normal(shape[-1])
    v = u if symmetric else u + 0.5 * u.roll(1)
    mask = draw.each(1, draw.mask(*shape), 1, 1, 0, 1)

    def project(x):
        return (x @ u)[..., None] * v / (u @ v) if draw.index in (0, 2, 3) else x * mask

    scale = draw.each(1, 1, 1e3, 1e-5, 1, 1)
    truth = scale * draw.normal(*shape) * draw.mask(*shape)
    return scale * draw.normal(*shape), project(truth), project


@exactly("replace_observed", count=6)
def extreme_estimates(draw):
    return dict(zip(["x0", "y", "project"], extreme_observation(draw, False), strict=True))


def through_the_denoiser(function, arguments):
    denoiser, x, y, project = arguments.values()
    x = x.clone().requires_grad_()
    return function(denoiser(x, torch.ones(len(x))), x, y, project)


@Cases("pull", observe=through_the_denoiser, count=8)
def states(draw):
    x, y, project = observation(draw)
    denoiser = draw.network(Network()).requires_grad_(False)  # its Jacobian is not symmetric
    return {"the source of x0": denoiser, "x": x, "y": y, "project": project}


def through_a_steep_denoiser(function, arguments):
    steepness, x, y, project = arguments.values()
    x = x.clone().requires_grad_()
    return magnified(function(steepness * (x + x.roll(1, -1).sin()), x, y, project))


@exactly("pull", observe=through_a_steep_denoiser, count=6)
def extreme_states(draw):
    x, y, project = extreme_observation(draw, True)
    return {"the slope of x0": draw.each(1, 1e-4, 30, 1), "x": x, "y": y, "project": project}


# Section 5.5


@Cases("latent_scaling", count=6)
def latents(draw):
    N, C = draw.side(2, 6), draw.side()
    spread = draw.uniform(0.2, 3, C)
    return {"latents": draw.normal(C) + spread * draw.normal(draw.batch_size, N, C)}


@exactly("latent_scaling", tolerance=1e-8, count=6)
def extreme_latents(draw):
    shape = draw.each((MANY, 2, 2), (2, MANY, 2), (2, 2, 131), (3, 1, 2), (3, 4, 2), (3, 4, 2))
    latents = draw.each(1, 1, 1, 1e-6, 1e4, 1) * (
        draw.normal(*shape) + draw.each(1, 1, 1, 1, 1, 300)
    )
    latents[0, 0, 0] *= draw.each(50, 0, 1, 1, 1, 1)
    return {"latents": latents}


@Cases("gated_branch", gradients=["x", "branch", "shift", "scale", "gate"], count=6)
def tokens_and_controls(draw):
    B, N, width = draw.batch_size, draw.side(), draw.side(3, 8)
    return {
        "x": 3 * draw.normal(B, N, width) + torch.arange(width),
        "branch": draw.network(nn.Sequential(nn.Linear(width, width), nn.Tanh())),
        **{name: draw.normal(B, 1, width) for name in ("shift", "scale", "gate")},
    }


@exactly("gated_branch", gradients=["x", "shift", "scale", "gate"], tolerance=1e-8, count=5)
def extreme_tokens(draw):
    """Nearly flat tokens show LN's eps. A new block's controls are 0, and must still learn."""
    B, N, width = draw.each((131, 2, 3), (1, 270, 3), (2, 2, 270), (2, 3, 4), (2, 3, 4))
    spread, size = draw.each(1, 1e-3, 100, 1, 1), draw.each(1, 1, 1, 30, 0)
    return {
        "x": spread * draw.normal(B, N, width),
        "branch": lambda tokens: tokens.roll(1, 1) + tokens.sin(),
        **{name: size * draw.normal(B, 1, width) for name in ("shift", "scale", "gate")},
    }


def block(draw, *silenced):
    """A block and its inputs. The `silenced` layers are zero, so that their branch adds nothing."""
    B, N, width = draw.batch_size, draw.side(2, 6), HEADS * draw.each(2, 3, 1, 4)
    module = draw.network(TransformerBlock(width))
    for name in silenced:
        for weight in module.get_submodule(name).parameters():
            nn.init.zeros_(weight)
    return {"self": module, "x": draw.normal(B, N, width), "embedding": 2 * draw.normal(B, width)}


@Cases("TransformerBlock.forward", "attention", count=3)
def attention_alone(draw):
    return block(draw, "mlp.2")


@Cases("TransformerBlock.forward", "MLP", count=2)
def mlp_alone(draw):
    return block(draw, "qkv", "out")


@Cases("TransformerBlock.forward", "whole block", gradients=["self", "x", "embedding"], count=4)
def both_branches(draw):
    return block(draw)


# The tokens are spread widely, so that the eps of a student's own LN does not matter.
whole_block = partial(exactly, "TransformerBlock.forward", "whole block", tolerance=1e-5)


@whole_block()
def large_blocks(draw):
    """Many items, many tokens, wide heads, and strong controls that make the attention sharp."""
    B, N, d = draw.each((131, 1, 2), (1, 270, 2), (2, 3, 17), (2, 5, 3))
    x = 10 * draw.normal(B, N, HEADS * d)
    x[0, 0], x[-1, -1] = 0, x[-1, N // 2].clone()  # a blank token and a copy are tokens too
    return {
        "self": draw.network(TransformerBlock(HEADS * d)).train(draw.each(True, False)),
        "x": x,
        "embedding": draw.each(2, 2, 1, 30) * draw.normal(B, HEADS * d),
    }


@whole_block(gradients=["self", "x"], count=1)
def new_block(draw):
    """Its gates are 0, and must still learn."""
    given = block(draw, "modulation")
    return given | {"x": 10 * given["x"]}


# Section 5.6


@Cases("absorb", dtypes=OWN_DTYPES, count=8)
def strings(draw):
    B, L, dtype = draw.batch_size, draw.side(1, 9), draw.choice(torch.float32, torch.float64)
    t, uniform = torch.rand(B, dtype=dtype), torch.rand(B, L, dtype=dtype)
    if draw.index % 3 == 0:  # quarters, so that there are ties, and the times 0 and 1
        t, uniform = (4 * t).round() / 4, (4 * uniform).floor() / 4
    return {"tokens": draw.whole(0, 200, B, L), "t": t, "uniform": uniform}


def with_its_own_memory(function, arguments):
    result = function(*arguments.values())
    shared = result.data_ptr() == arguments["tokens"].data_ptr()
    return {"the result": result, "the result is a copy": not shared}


@Cases("absorb", dtypes=OWN_DTYPES, observe=with_its_own_memory, count=5)
def close_calls(draw):
    """Each draw is a hair from its t. In the last two cases none is below it, and then all are."""
    B, L = draw.each((MANY, 3), (3, MANY), (4, 5), (2, 3), (2, 3))
    t = torch.rand(B, dtype=torch.float64) * draw.each(1, 1, 1e-9, 0, 0) + draw.each(0, 0, 0, 0, 1)
    sides = draw.normal(B, L).sign().double() if draw.index < 4 else -torch.ones(B, L).double()
    tokens = draw.whole(0, 2**40, B, L) * draw.mask(B, L, share=0.8)
    return {"tokens": tokens, "t": t, "uniform": t[:, None] * (1 + 1e-12 * sides)}


@Cases("bound", gradients=["logits"], count=8)
def predictions(draw):
    B, L, V = draw.batch_size, draw.side(1, 8), draw.side(2, 7)
    tokens, masked = draw.whole(0, V - 1, B, L), draw.mask(B, L)
    masked[1:2], masked[2:3] = False, True
    return {
        "logits": 2 * draw.normal(B, L, V),
        "tokens": tokens,
        "noisy": torch.where(masked, MASK, tokens),
        "t": draw.uniform(0.01, 1, B),
    }


@exactly("bound", gradients=["logits"], count=6)
def extreme_predictions(draw):
    B, L, V = draw.each((MANY, 2, 2), (2, MANY, 3), (2, 2, MANY), (3, 5, 4), (3, 5, 4), (3, 5, 4))
    tokens = draw.whole(0, V - 1, B, L)
    logits = draw.each(1, 1, 1, 900, 1, 1) * draw.normal(B, L, V) + draw.each(0, 0, 0, 0, 2000, 0)
    return {
        "logits": logits,
        "tokens": tokens,
        "noisy": torch.where(draw.mask(B, L, share=0.7), MASK, tokens),
        "t": draw.uniform(0.1, 1, B) * draw.each(1, 1, 1, 1, 0, 1e-7) + draw.each(0, 0, 0, 0, 1, 0),
    }


decoding = partial(Cases, "parallel_decode", dtypes=OWN_DTYPES)


@decoding("steps", observe=by("facts_of_the_steps"), count=8)
def schedules(draw):
    length, steps = draw.each((8, 6), (7, 3), (1, 1), (8, 8), (11, 4), (5, 1), (2, 2), (8, 4))
    # Enough strings that a fault which strikes at random shows in one of them.
    return {"n": 1 if length == 1 else 20 + draw.batch_size, "length": length, "steps": steps}


@decoding("steps", observe=by("facts_of_the_steps"), count=3)
def long_schedules(draw):
    n, length, steps = draw.each((MANY, 2, 1), (1, 270, 7), (1, 37, 35))
    return {"n": n, "length": length, "steps": steps}


def work_for_more_strings(function, arguments):
    def calls(n):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            function(lambda tokens: torch.zeros(*tokens.shape, 2), n, 2, 2)
        finally:
            sys.setprofile(None)
        return len(events)

    few, many = calls(2), calls(arguments["n"])
    return {"there is a Python loop over the strings": many - few > arguments["n"]}


@decoding("steps", observe=work_for_more_strings, count=1)
def many_strings(draw):
    return {"n": 300}


def decoded(function, n, chances, steps):
    """Tokens [n, L] that are 1 with these chances, else 0, and the step in which each came."""
    logits, shown = torch.tensor([[1 - p, p] for p in chances]).log(), []

    def predictor(tokens):
        shown.append(tokens == MASK)
        return logits.repeat(len(tokens), 1, 1)

    tokens = function(predictor, n, len(chances), steps)
    return tokens, torch.stack(shown).sum(dim=0)


def is_chance(sums, n):
    """A sum of n terms of mean 0 and variance 1 strays further once in 1e10, or less."""
    return bool(sums.abs().max() < 7 * math.sqrt(n))


def echoes(x):
    """For each column of x [n, F] and each lag, the sum of products of rows so far apart."""
    power = torch.fft.rfft(x, 2 * len(x), dim=0).abs() ** 2
    return torch.fft.irfft(power, dim=0)[1 : len(x)]


def fair_orders(function, arguments):
    _, when = decoded(function, *arguments.values())
    late = when - when.float().mean(dim=1, keepdim=True)
    late = late / late.square().mean().sqrt()
    return {
        "no position tends to come sooner": is_chance(late.sum(dim=0), len(late)),
        "the strings' orders are independent": is_chance(echoes(late), len(late)),
    }


@decoding("order", observe=fair_orders, count=1)
def uneven_groups_and_unequal_doubts(draw):
    return {"n": 2048, "chances": [0.5, 0.99, 0.2], "steps": 2}


def independent_draws(function, arguments):
    n, length, steps = arguments.values()
    runs = [decoded(function, n, [0.4] * length, steps) for _ in range(2)]
    by_place = torch.cat([tokens for tokens, _ in runs], dim=1)
    by_step = torch.cat([tokens.gather(1, when.argsort(dim=1)) for tokens, when in runs], dim=1)
    both = (torch.stack([by_place, by_step]) - 0.4) / math.sqrt(0.4 * 0.6)  # [2, n, 2 L]
    return {
        "a token's law is the same in every step": is_chance(both.sum(dim=1), n),
        "positions, steps and calls draw independently": is_chance((both.mT @ both).triu(1), n),
        "the strings draw independently": is_chance(echoes(both[:, :, 0].T), n),
    }


@decoding("draws", observe=independent_draws, count=2)
def several_steps(draw):
    return {"n": draw.each(2048, 1024), "length": draw.each(2, 4), "steps": 2}


def tails(function, arguments):
    """The first `common` symbols share 1 - `tail`, as many share the rest, and others nothing."""
    n, common, tail = arguments.values()
    law = torch.tensor([1 - tail, tail, 0]).repeat_interleave(common)
    logits = law.log() + 200
    kinds = function(lambda tokens: logits.repeat(*tokens.shape, 1), n, 1, 1) // common
    rare, expected = int((kinds == 1).sum()), n * tail
    return {
        "rare symbols have their share": rare > 0 and abs(rare - expected) < 7 * expected**0.5,
        "a symbol of no chance is drawn": bool((kinds > 1).any()),
    }


@decoding("draws", observe=tails, count=2)
def rare_symbols(draw):
    return {"n": draw.each(5000, 200), "common": draw.each(1, 140), "tail": draw.each(0.004, 0.4)}


@decoding("order", observe=by("facts_of_the_order"), count=2)
def orders(draw):
    return {"n": 500, "length": draw.each(3, 4), "steps": draw.each(3, 2)}


@decoding("draws", observe=by("facts_of_the_draws"), count=1)
def laws(draw):
    return {"n": 10_000, "law": [0.65, 0.05, 0.2, 0.1]}


def own_logits(function, arguments):
    """The predictor is sure of a symbol that depends on the string, the position and the step."""
    n, length, steps = arguments.values()
    wanted = torch.full((n, length), MASK)
    table, calls = torch.randint(9, (length + 1, n, length)), []

    def predictor(tokens):
        symbols = table[min(len(calls), length)]
        calls.append(symbols)
        wanted[tokens == MASK] = symbols[tokens == MASK]
        return PUBLIC["sure_of"](symbols, 9)

    result = function(predictor, n, length, steps)
    follows = bool(calls) and torch.equal(result, wanted)
    return {"a token follows the logits of its own string, position and step": follows}


@decoding("draws", observe=own_logits, count=3)
def sure_predictions(draw):
    return {"n": draw.each(6, 12, 20), "length": 6, "steps": draw.each(3, 2, 6)}


@decoding("watch", observe=by("facts_of_watching"), count=3)
def films(draw):
    return {"n": 20 + draw.batch_size, "length": 6, "steps": draw.each(3, 1, 6)}


# Section 5.7


def transport_problem(draw, *batch, temperature=None, rounds=None):
    N, M = draw.side(2, 6), draw.side(2, 6)
    return {
        "cost": draw.uniform(1, 4, *batch, N, M),
        "p": draw.normal(N).softmax(0),
        "q": draw.normal(M).softmax(0),
        "temperature": temperature or draw.number(0.3, 2),
        "rounds": rounds or draw.each(1, 2, 5, 3),
    }


@Cases("sinkhorn", part="rounds")
def one_transport_problem(draw):
    return transport_problem(draw)


@Cases("sinkhorn", part="rounds", dtypes=(torch.float64,), count=2)
def slow_transport(draw):
    return transport_problem(draw, temperature=0.03, rounds=draw.each(40, 150))


@Cases("sinkhorn", part="low temperature", dtypes=(torch.float64,), count=6)
def cold_transport(draw):
    return transport_problem(draw, temperature=2.0**-10)


@Cases("sinkhorn", part="batches")
def several_transport_problems(draw):
    return transport_problem(draw, *draw.shape((1, 2)))


@Cases("brownian_bridge")
def ends_of_bridges(draw):
    shape = draw.shape((1, 2, 4))
    return {
        "x0": draw.normal(*shape),
        "x1": draw.normal(*shape),
        "t": draw.uniform(0, 1, shape[0]),
        "temperature": draw.each(0.1, 2.0, 0.0, 30.0),
        "z": draw.normal(*shape),
    }


# Section 5.8


class TwoTimes(nn.Module):
    """A model of x, t and r, in which each item's entries depend on each other."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(0.5 + torch.rand(3))

    def forward(self, x, t, r):
        t, r, w = per_item(t, x), per_item(r, x), self.weights
        return w[0] * x * (1 + t) + w[1] * (x.roll(1, -1) * r).tanh() + w[2] * (2 * t - 3 * r).sin()


def jumps(draw, length):
    shape = draw.shape()
    t = draw.uniform(0.1, 1, shape[0])
    return {
        "model": draw.network(TwoTimes()),
        "x0": draw.normal(*shape),
        "eps": draw.normal(*shape),
        "t": t,
        "r": t * (1 - length * draw.uniform(0.2, 1, shape[0])),
    }


@Cases("meanflow_loss", part="no jump")
def no_jumps(draw):
    return jumps(draw, 0)


@Cases("meanflow_loss", part="target")
def long_jumps(draw):
    return jumps(draw, 1)


@Cases("meanflow_loss", part="gradient", gradients=["model"])
def jumps_to_learn_from(draw):
    return jumps(draw, 1)


@Cases("matching_gradient")
def two_scores(draw):
    return {name: draw.normal(draw.batch_size, 1) for name in ("own_score", "teacher_score", "z")}


# Section 5.9


@Cases("systematic", dtypes=(torch.float64,))
def weighted_particles(draw):
    G, K = draw.batch_size, draw.each(1, 3, 8, 50, 5)
    log_weights = 2 * draw.normal(G, K) + draw.each(0, 5000, -5000)
    log_weights[:, :-1][draw.mask(G, K - 1, share=0.3)] = -math.inf
    return {"log_weights": log_weights, "u": draw.uniform(0, 1, G) * draw.each(1, 1, 1, 0)}


def steered(what):
    def observe(function, arguments):
        x, sigmas, K, offset = arguments.values()
        shown, draws = [], torch.Generator().manual_seed(len(x))

        def choose(log_w):
            shown.append(log_w.clone())
            return torch.randint(K, log_w.shape, generator=draws)

        end, log_mean = function(
            lambda x, level: ((x / (1 + level.sigma)).tanh(), x.cos()),
            x,
            [Level(1.0, sigma, sigma) for sigma in sigmas],
            lambda step: step.x0 + step.to.sigma * step.eps + step.x * step.now.sigma / 9,
            lambda x0, sigma: x0.flatten(1).sum(dim=1) / (1 + sigma) + offset,
            K,
            choose,
        )
        return {"weights": shown, "survivors": end, "evidence": log_mean - offset}[what]

    return observe


def groups_of_particles(draw):
    G, *item = draw.shape()
    K, sigmas = draw.each(3, 5, 2, 1, 8), draw.uniform(0.1, 4, draw.side(1, 4)).tolist()
    return {
        "x": draw.normal(G * K, *item),
        "sigmas": [*sorted(sigmas, reverse=True), 0.0],
        "K": K,
        "offset": 2000.0 * (draw.index == 10),
    }


steered_weights = Cases("steer", "weights", observe=steered("weights"))(groups_of_particles)
steered_survivors = Cases("steer", "survivors", observe=steered("survivors"))(groups_of_particles)
steered_evidence = Cases("steer", "evidence", observe=steered("evidence"))(groups_of_particles)


# Section 5.10


@Cases("dpo_loss", gradients=["log_q"])
def preferred_pairs(draw):
    log_q, log_p = -draw.each(5, 5, 5000) * draw.uniform(0, 1, 2, draw.batch_size, 2)
    return {"log_q": log_q, "log_p": log_p, "beta": draw.number(0.2, 3)}


def two_denoisers(draw):
    sigmas = draw.uniform(0.2, 6, draw.each(2, 4, 3, 6, 1)).tolist()
    return {
        "tuned": draw.network(Network()),
        "frozen": draw.network(Network()).requires_grad_(False),
        "x": draw.normal(*draw.shape()),
        "sigmas": sorted(sigmas, reverse=True),
    }


def charged(*kept):
    def observe(function, arguments):
        draws = torch.Generator().manual_seed(1)
        result = function(
            *arguments.values(), lambda x: torch.randn(x.shape, generator=draws).to(x.dtype)
        )
        return [result[index] for index in kept]

    return observe


walked_samples = Cases("charged_walk", "samples", observe=charged(0))(two_denoisers)
walked_charges = Cases("charged_walk", "charge", observe=charged(1))(two_denoisers)
walked_slopes = Cases("charged_walk", "gradient", ["tuned"], observe=charged(0, 1))(two_denoisers)


@Cases("adapted_weight", gradients=["up", "down"])
def adapters(draw):
    weight, rank = draw.normal(*draw.shape((2, 4))), draw.side(1, 3)
    up, down = draw.normal(len(weight), rank), draw.normal(rank, weight[0].numel())
    return {"weight": weight, "up": up, "down": down}


# Section 5.11


@Cases("reverse_rates")
def chains(draw):
    N = draw.side(2, 7)
    jumps = draw.uniform(0, 3, N, N) * draw.mask(N, N, share=0.8)
    return {"rates": jumps - jumps.sum(dim=1).diag(), "p": (2 * draw.normal(N)).softmax(0)}


def laws_of_tokens(draw, length):
    chances = (2 * draw.normal(draw.batch_size, length, draw.side(2, 4))).softmax(dim=2)
    return {"p": draw.uniform(0, 0.3, draw.batch_size), "chances": chances}


@Cases("push_law", part="one token")
def single_tokens(draw):
    return laws_of_tokens(draw, 1)


@Cases("push_law", part="two tokens")
def pairs_of_tokens(draw):
    return laws_of_tokens(draw, 2)


@Cases("push_law", part="any length")
def longer_strings(draw):
    return laws_of_tokens(draw, draw.each(3, 4, 5, 6))


# Section 5.12


def blends(draw, *shape):
    return draw.normal(*shape).softmax(dim=-1)


@Cases("simplex_velocity")
def blends_and_pulls(draw):
    shape = *draw.shape((1, 2)), draw.side(2, 5)
    speeds = draw.uniform(0, 2, *shape)
    return {"x": blends(draw, *shape), "posterior": blends(draw, *shape), "speeds": speeds}


def gliding(draw, kappas):
    return {
        "denoise": lambda evidence: (
            evidence + (evidence.roll(1, -1) / 9).sin() + 1000 * (draw.index == 9)
        ),
        "x": blends(draw, *draw.shape((1, 2)), draw.side(2, 5)),
        "kappas": kappas,
        "speed": lambda x, kappa: (1 + x) / (3 + kappa),
    }


def first_velocity(function, arguments):
    return function(*arguments.values()).diff(dim=0) * 2**24


@Cases("follow_simplex", part="velocity", dtypes=(torch.float64,), observe=first_velocity)
def short_glides(draw):
    return gliding(draw, [draw.each(0.5, 2.0, 5.0), draw.each(0.5, 2.0, 5.0) + 2**-24])


@Cases("follow_simplex", part="Heun")
def long_glides(draw):
    return gliding(draw, draw.uniform(0.2, 1, draw.each(2, 3, 6, 1)).cumsum(0).tolist())


@Cases("follow_simplex", part="edges")
def glides_from_an_edge(draw):
    arguments = gliding(draw, [0.0, draw.number(0.2, 1), 1.5])
    arguments["x"][..., 0] = 0
    arguments["x"] /= arguments["x"].sum(dim=-1, keepdim=True)
    return arguments


@Cases("great_circle", tolerance=1e-3)
def arcs(draw):
    shape = *draw.shape((1, 2)), draw.side(3, 6)
    y0, y1 = nn.functional.normalize(draw.normal(2, *shape), dim=-1)
    return {"y0": y0, "y1": y1, "t": draw.number(0, 1)}
