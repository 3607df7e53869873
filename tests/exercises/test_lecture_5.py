"""Exact values for the exercises of Lecture 5. The grader runs these same tests.

Where answers are random, a check lists facts that hold however the draws are made.
"""

import math
import tracemalloc
import weakref

import pytest
import torch
from torch import tensor
from torch.overrides import TorchFunctionMode

from cis6270.grading.expect import expect
from lecture_3.sampling import Level
from lecture_5 import (
    couplings,
    discrete_flows,
    distillation,
    fid,
    flow_maps,
    flow_matching,
    inverse_problems,
    latent_diffusion,
    masked_diffusion,
    reward_tuning,
    simplex_flows,
    steering,
)
from lecture_5.masked_diffusion import MASK

exercise = pytest.mark.exercise


def expect_all(facts, *args, names):
    """Each of the facts so named holds."""
    expect(facts, *args, want=dict.fromkeys(names, True))


@exercise("frechet_distance")
def test_frechet_distance():
    # The symmetric roots of [[2, 1], [1, 2]] and diag(1, 4), with means 5 apart.
    root = (tensor([[1.0, -1], [-1, 1]]) + math.sqrt(3)) / 2
    expect(
        fid.frechet_distance,
        tensor([3.0, 4]),
        root,
        torch.zeros(2),
        tensor([[1.0, 0], [0, 2]]),
        want=25.77122,
    )


@exercise("frechet_distance")
def test_frechet_distance_of_singular_covariances():
    origin = torch.zeros(2).double()
    factor, other = tensor([[3.0], [4]]).double(), tensor([[1.0, 0], [0, 0]]).double()
    expect(fid.frechet_distance, origin, factor, origin, other, want=20)


@exercise("frechet_distance")
def test_frechet_distance_of_triangles():
    factor, other = tensor([[1.0, 0], [2, 1]]), tensor([[3.0, 1], [0, 1]])
    expect(fid.frechet_distance, torch.ones(2), factor, torch.ones(2), other, want=7)


def streamed(rows, sizes, item):
    """Item 0, 1 or 2 of the answer, for these rows in batches of these sizes."""
    return fid.streaming_moments(batch for batch in rows.split(sizes))[item]


def six_rows():
    return tensor([[1.0, 0], [3, 2], [2, 7], [6, 1], [0, 4], [12, 10]]).double()


@exercise("streaming_moments", part="mean")
def test_streaming_count_and_mean():
    expect(streamed, six_rows(), [2, 1, 3], 0, want=6)
    expect(streamed, six_rows(), [2, 1, 3], 1, want=[4, 4])


@exercise("streaming_moments", part="covariance")
def test_streaming_covariance():
    expect(streamed, six_rows(), [2, 1, 3], 2, want=[[19.6, 10], [10, 14.8]])
    expect(streamed, six_rows().float(), [1, 5], 2, want=[[19.6, 10], [10, 14.8]])


class Memory(TorchFunctionMode):
    """Meanwhile, `held` gives the bytes in new tensors, arrays and lists that are still alive."""

    def __init__(self):
        super().__init__()
        self.alive = weakref.WeakValueDictionary()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.alive[id(result)] = result
        return result

    def held(self):
        blocks = (trace.size for trace in tracemalloc.take_snapshot().traces)
        in_python = sum(size for size in blocks if size > 256)  # the small ones are its own caches
        return in_python + sum(x.nbytes for x in list(self.alive.values()))


def long_stream(moments, batches):
    """Whether the answer is right, and whether memory grows over the last six, equal, batches."""
    memory, held = Memory(), []

    def stream():
        for batch in batches:
            yield batch.clone()
            held.append(memory.held())

    tracemalloc.start()
    try:
        with memory:
            n, mu, sigma = moments(stream())
    finally:
        tracemalloc.stop()
    growth = tensor(held[-6:]).diff()  # Python's own housekeeping can make one jump
    last = batches[-1]
    grows = growth.median() >= last.nbytes / 4 or growth.min() >= last[0].nbytes / 2
    rows = torch.cat(batches).double()
    right = [rows.mean(dim=0), rows.T.cov()]
    errors = [(got - want).abs().max() for got, want in zip([mu, sigma], right, strict=True)]
    return {
        "n and mu are right": bool(n == len(rows) and errors[0] < 1e-3),
        "Sigma is right": bool(errors[1] < 1e-4),
        "memory does not grow": len(held) == len(batches) and not grows,
    }


def eight_batches(offset):
    """Of 40 features, with a spread of 1 about this offset."""
    rows = offset + torch.randn(400, 40, dtype=torch.float64)
    return long_stream(fid.streaming_moments, rows.split([99, 1, *[50] * 6]))


STREAM_FACTS = "n and mu are right", "Sigma is right", "memory does not grow"


@exercise("streaming_moments", part="one pass")
def test_streaming_keeps_nothing():
    expect_all(eight_batches, 0, names=STREAM_FACTS)


@exercise("streaming_moments", part="far from zero")
def test_streaming_far_from_zero():
    def answers_in_float64(rows):
        _, mu, sigma = fid.streaming_moments(iter([rows]))
        return mu.dtype == sigma.dtype == torch.float64

    expect_all(eight_batches, 1e8, names=STREAM_FACTS)
    expect(answers_in_float64, six_rows().float(), want=True)


@exercise("kid")
def test_kid():
    x, y = tensor([[2.0, 0], [1, 0]]), tensor([[0.0, 2], [0, 1], [2, 0]])
    expect(fid.kid, x, y, want=-5 / 3)
    expect(fid.kid, tensor([[1.0], [2]]), tensor([[0.0], [1]]), want=9.5)


@exercise("share_covered")
def test_share_covered():
    support, queries = tensor([[0.0], [1], [3], [7]]), tensor([[-2.5], [-4], [12], [14], [2]])
    expect(fid.share_covered, queries, support, k=2, want=0.6)
    expect(fid.share_covered, tensor([[-1.0], [20]]), support, k=1, want=0.5)
    expect(fid.share_covered, tensor([[-0.5]]), support, k=2, want=1)
    support = tensor([[0.0, 0], [0, 1], [4, 0]])
    expect(fid.share_covered, tensor([[1.5, 0], [-2, 0], [9, 9]]), support, k=1, want=1 / 3)


@exercise("pair_loss")
def test_pair_loss():
    def x_plus_t(x, t, condition=None):
        return x + t[:, None]

    x0, eps = tensor([[2.0, 0], [1, 1]]), tensor([[-2.0, 4], [1, 3]])
    expect(flow_matching.pair_loss, x_plus_t, x0, eps, tensor([0.25, 1]), want=10.78125)
    x0, eps = tensor([[1.0], [0]]), tensor([[0.0], [2]])
    expect(flow_matching.pair_loss, x_plus_t, x0, eps, tensor([0.5, 1]), want=2.5)


@exercise("bend")
def test_bend():
    corner_and_line = tensor([[[0.0, 0], [0, 0]], [[1, 0], [1, 1]], [[1, 1], [2, 2]]])
    expect(flow_matching.bend, corner_and_line, want=1)
    expect(flow_matching.bend, tensor([0.0, 2, 2, 3]).view(4, 1, 1), want=6)


@exercise("gaussian_flow_map")
def test_gaussian_flow_map():
    expect(distillation.gaussian_flow_map, tensor([5.0, -1]), 4.0, 3.0, want=[3, -0.6])


@exercise("consistency_loss")
def test_consistency_loss():
    output = tensor([[[3.0, -3]], [[0, 0]]])
    expect(distillation.consistency_loss, output, torch.zeros(2, 1, 2), c=4.0, want=0.5)
    output = tensor([[[1.0, 1], [3, 5]]])
    expect(distillation.consistency_loss, output, torch.zeros(1, 2, 2), c=4.0, want=1)


@exercise("consistency_loss")
def test_consistency_loss_holds_the_target_fixed():
    def gradient_reaches_output_and_target():
        output, target = torch.ones(1, 2, requires_grad=True), torch.zeros(1, 2, requires_grad=True)
        distillation.consistency_loss(output, target).backward()
        return [x.grad is not None and bool(x.grad.any()) for x in (output, target)]

    expect(gradient_reaches_output_and_target, want=[True, False])


def shrinking(name, factor):
    """The model factor * x / (1 + sigma^2) + label."""

    def model(x, t, condition=None):
        assert t.shape == (len(x),), "a model wants one sigma for each item"
        return factor * x / (1 + t[:, None] ** 2) + (0 if condition is None else condition[:, None])

    model.__name__ = name
    return model


TEACHER, STUDENT, OTHER = shrinking("teacher", 1), shrinking("student", 2), shrinking("other", 0.7)


def x0_and_eps():
    return tensor([[1.0], [-0.5]]), tensor([[2.0], [-1]])


@exercise("distillation_loss", part="last level")
def test_distillation_at_the_last_level():
    expect(distillation.distillation_loss, TEACHER, STUDENT, OTHER, *x0_and_eps(), 4, want=1.048877)


@exercise("distillation_loss", part="higher levels")
def test_distillation_at_a_higher_level():
    expect(distillation.distillation_loss, TEACHER, STUDENT, OTHER, *x0_and_eps(), 2, want=0.550163)


@exercise("distillation_loss", part="labels and clipping")
def test_distillation_with_labels_and_clipping():
    given = TEACHER, STUDENT, STUDENT, *x0_and_eps()
    expect(distillation.distillation_loss, *given, 2, condition=tensor([1, 3]), want=2.244864)
    expect(distillation.distillation_loss, *given, 4, condition=tensor([1, 3]), want=1.048877)
    expect(distillation.distillation_loss, *given, 4, clip=1, want=0.142144)
    expect(
        distillation.distillation_loss,
        TEACHER,
        OTHER,
        OTHER,
        *x0_and_eps(),
        2,
        clip=0.8,
        want=0.178652,
    )


@exercise("distillation_loss", part="gradient")
def test_distillation_trains_the_output_alone():
    def slope_in_the_students_factor(x0, eps, k):
        factor = tensor(2.0, requires_grad=True)
        student = shrinking("student", factor)
        distillation.distillation_loss(TEACHER, student, student, x0, eps, k).backward()
        return factor.grad

    expect(slope_in_the_students_factor, *x0_and_eps(), 2, want=-0.74997)


def row_mean(x):
    return x.mean(dim=1, keepdim=True).expand_as(x)


@exercise("replace_observed")
def test_replace_observed():
    expect(
        inverse_problems.replace_observed,
        tensor([[1.0, 3]]),
        tensor([[5.0, 5]]),
        row_mean,
        want=[[4, 6]],
    )


@exercise("pull")
def test_pull():
    def pull_when_x0_is_x_squared(x, y, project):
        x = x.clone().requires_grad_()
        return inverse_problems.pull(x**2, x, y, project)

    expect(
        pull_when_x0_is_x_squared, tensor([[1.0, 3]]), tensor([[7.0, 7]]), row_mean, want=[[4, 12]]
    )


@exercise("latent_scaling")
def test_latent_scaling():
    latents = tensor([[[1.0, 10], [1, 0]], [[1, 0], [5, -2]]])
    expect(latent_diffusion.latent_scaling, latents, want=([2, 2], [2, 5.416026]))
    latents = tensor([[[0.0], [1], [2]], [[4], [5], [6]]])
    expect(latent_diffusion.latent_scaling, latents, want=([3], [math.sqrt(5.6)]))


@exercise("gated_branch")
def test_gated_branch():
    x = tensor([[[10.0, 30], [70, 10]]])
    controls = tensor([[1.0, 2], [1, 2], [0.5, 3]]).view(3, 1, 1, 2)
    want = [[[10.5, 105], [74.5, 13]]]
    expect(latent_diffusion.gated_branch, x, torch.square, *controls, want=want)


def wavy(*shape):
    """Fixed numbers that look random."""
    return (torch.arange(math.prod(shape), dtype=torch.float64) ** 2).sin().float().view(shape)


def corner_of_a_blocks_answer(silenced, N=3):
    """Two items of N tokens go through a block of width 8, with these layers set to zero."""
    block = latent_diffusion.TransformerBlock(8).requires_grad_(False)
    for name, weight in block.named_parameters():
        weight.copy_(0 if name.rpartition(".")[0] in silenced else 0.5 * wavy(*weight.shape))
    answer = block(wavy(2, 3, 8)[:, :N].clone(), wavy(2, 8).flip(1))
    assert answer.shape == (2, N, 8), f"the answer has the shape {list(answer.shape)}"
    return answer[:, 1, :3]


@exercise("TransformerBlock.forward", part="attention")
def test_a_block_whose_mlp_says_nothing():
    want = [[1.3173, -0.2867, 4.1541], [-0.2356, 1.5361, 0.2634]]
    expect(corner_of_a_blocks_answer, ["mlp.2"], want=want, atol=1e-3)


@exercise("TransformerBlock.forward", part="MLP")
def test_a_block_whose_attention_says_nothing():
    want = [[1.4483, -0.8354, -0.4192], [-0.3081, 0.5608, -0.1798]]
    expect(corner_of_a_blocks_answer, ["qkv", "out"], N=2, want=want, atol=1e-3)


@exercise("TransformerBlock.forward", part="whole block")
def test_a_whole_block():
    want = [[2.3491, 0.6304, 4.0916], [-0.0953, 1.1594, 0.2]]
    expect(corner_of_a_blocks_answer, [], want=want, atol=1e-3)


@exercise("absorb")
def test_absorb():
    tokens, uniform = tensor([[0, 1, 2], [3, 4, 5]]), tensor([[0.1, 0.5, 0.9]] * 2)
    expect(
        masked_diffusion.absorb, tokens, tensor([0.2, 0.7]), uniform, want=[[-1, 1, 2], [-1, -1, 5]]
    )
    tokens, uniform = tensor([[1, 2], [3, 4]]), tensor([[0.0, 0.25], [0.25, 0.5]])
    expect(masked_diffusion.absorb, tokens, tensor([0, 0.5]), uniform, want=[[1, 2], [-1, 4]])


@exercise("bound")
def test_bound():
    logits = tensor([[[1.0, 1], [1, 3], [1, 7]], [[1, 1], [1, 3], [1, 7]]]).log() + 1
    tokens, noisy = tensor([[0, 0, 0], [1, 1, 1]]), tensor([[-1, 0, -1], [1, 1, 1]])
    expect(
        masked_diffusion.bound, logits, tokens, noisy, tensor([0.4, 0.25]), want=[math.log(1024), 0]
    )


def sure_of(symbols, vocabulary):
    """Logits that leave no doubt."""
    return 50.0 * torch.nn.functional.one_hot(symbols, vocabulary)


def film_of(decode, n, length, steps, *watch):
    """The strings that the predictor is shown, and last the result. Its answers keep changing."""
    shown = []

    def predictor(tokens):
        shown.append(tokens.clone())
        return sure_of(torch.full((n, length), (len(shown) - 1) % 9), 9)

    result = decode(predictor, n, length, steps, *watch)
    return torch.stack([*shown, result])


def facts_of_the_steps(decode, n, length, steps):
    film = film_of(decode, n, length, steps)
    visible = film != MASK
    gains = visible.sum(dim=2).diff(dim=0)
    return {
        "integers [n, L]": film.shape[1:] == (n, length) and film.dtype == torch.int64,
        "enough calls": len(film) - 1 >= steps,
        "no extra calls": len(film) - 1 <= steps,
        "all masks at first": not visible[0].any(),
        "no mask at last": bool(visible[-1].all()),
        "revealed tokens stay": bool((film[1:] == film[:-1])[visible[:-1]].all()),
        "every step gains": len(gains) > 0 and bool(gains.min() > 0),
        "even groups": len(gains) > 0 and bool(gains.max() - gains.min() <= 1),
    }


@exercise("parallel_decode", part="steps")
def test_decoding_takes_even_steps():
    names = ["integers [n, L]", "enough calls", "no extra calls", "all masks at first"]
    names += ["no mask at last", "revealed tokens stay", "every step gains", "even groups"]
    for length, steps in [(6, 2), (8, 3), (5, 4)]:
        expect_all(
            facts_of_the_steps, masked_diffusion.parallel_decode, 30, length, steps, names=names
        )


def allowance(chance, n):
    """How far the share of n draws may stray: chance goes further less than once in a million."""
    return 5.6 * math.sqrt(chance * (1 - chance) / n)


def facts_of_the_order(decode, n, length, steps):
    """Each token is the number of masks that its string had then. The steps divide the length."""

    def masks_left(tokens):
        counts = (tokens == MASK).sum(dim=1, keepdim=True)
        return sure_of(counts.expand(tokens.shape), tokens.shape[1] + 1)

    counts = decode(masks_left, n, length, steps).unique(dim=0, return_counts=True)[1]
    chance = math.factorial(length // steps) ** steps / math.factorial(length)
    first, second = (decode(masks_left, 1, 12, 12) for _ in range(2))
    return {
        "strings differ in order": len(counts) > 1,
        "all orders are as likely": bool((counts / n - chance).abs().max() < allowance(chance, n)),
        "each call has new orders": not torch.equal(first, second),
    }


@exercise("parallel_decode", part="order")
def test_each_string_has_its_own_random_order():
    names = "strings differ in order", "all orders are as likely", "each call has new orders"
    expect_all(facts_of_the_order, masked_diffusion.parallel_decode, 300, 3, 3, names=names)


def facts_of_the_draws(decode, n, law):
    """Two tokens in one step. The first has this law, and the second has it in reverse."""
    law = tensor(law, dtype=torch.float64)
    logits = torch.stack([law.log() + 5, law.flip(0).log() + 3])  # a constant changes no softmax
    first, second = decode(lambda tokens: logits.repeat(len(tokens), 1, 1), n, 2, 1).T
    second = len(law) - 1 - second
    symbols = torch.arange(len(law))[:, None]
    shares = torch.stack([(drawn == symbols).sum(dim=1) / n for drawn in (first, second)])
    excess = (shares - law) / tensor([allowance(chance, n) for chance in law.tolist()])
    together = torch.stack([first == 0, second == 0]).double().cov()[0, 1]
    return {
        "symbol 0 is not too common": bool(excess[:, 0].max() < 1),
        "symbol 0 is not too rare": bool(excess[:, 0].min() > -1),
        "the others have their shares": bool(excess[:, 1:].abs().max() < 1),
        "draws are independent": bool(together.abs() < allowance(0.5, n) / 2),
    }


@exercise("parallel_decode", part="draws")
def test_tokens_are_drawn_from_their_own_softmax():
    names = ["symbol 0 is not too common", "symbol 0 is not too rare"]
    names += ["the others have their shares", "draws are independent"]
    law = [0.6, 0.3, 0.1]
    expect_all(facts_of_the_draws, masked_diffusion.parallel_decode, 800, law, names=names)


def facts_of_watching(decode, n, length, steps):
    kept, copies = [], []

    def watch(tokens):
        kept.append(tokens)
        copies.append(tokens.clone())

    after = film_of(decode, n, length, steps, watch)[1:]
    return {
        "once in each step": len(kept) == len(after) > 0,
        "it sees the step's result": all(map(torch.equal, copies, after)),
        "its last has no mask": len(copies) > 0 and bool((copies[-1] != MASK).all()),
        "what it keeps stays": all(map(torch.equal, kept, copies)),
    }


@exercise("parallel_decode", part="watch")
def test_watch_sees_each_step():
    names = ["once in each step", "it sees the step's result"]
    names += ["its last has no mask", "what it keeps stays"]
    expect_all(facts_of_watching, masked_diffusion.parallel_decode, 30, 4, 2, names=names)


@exercise("sinkhorn", part="rounds")
def test_sinkhorn_round_by_round():
    # The first table is proportional to [[3, 1/2], [3/2, 1]]. Scale its rows, and then its columns.
    cost, p, q = tensor([[0.0, 2], [2, 0]]) * math.log(2), tensor([0.5, 0.5]), tensor([0.75, 0.25])
    once = [[15 / 34, 5 / 76], [21 / 68, 7 / 38]]
    expect(couplings.sinkhorn, cost, p, q, 2.0, 1, want=once)
    # In the limit both sums are right, and the diagonal's product is 4 times the other's.
    a = (4.75 - math.sqrt(4.75**2 - 18)) / 6
    expect(couplings.sinkhorn, cost, p, q, 2.0, 30, want=[[a, 0.5 - a], [0.75 - a, a - 0.25]])


@exercise("sinkhorn", part="low temperature")
def test_a_cold_plan_matches():
    cost, halves = tensor([[9.0, 8], [8, 9]]).double(), tensor([0.5, 0.5]).double()
    expect(couplings.sinkhorn, cost, halves, halves, 0.001, 3, want=[[0, 0.5], [0.5, 0]])


@exercise("sinkhorn", part="batches")
def test_each_problem_has_its_own_plan():
    cost, halves = tensor([[[0.0, 1], [1, 0]], [[0, 0], [0, 0]]]) * math.log(4), tensor([0.5, 0.5])
    want = [[[0.4, 0.1], [0.1, 0.4]], [[0.25, 0.25], [0.25, 0.25]]]
    expect(couplings.sinkhorn, cost, halves, halves, 1.0, 2, want=want)


@exercise("brownian_bridge")
def test_brownian_bridge():
    x0, x1, z = torch.ones(3, 1), torch.full((3, 1), 6.0), torch.ones(3, 1)
    t = tensor([0.0, 0.2, 1])
    expect(couplings.brownian_bridge, x0, x1, t, 4.0, z, want=[[1], [2.8], [6]])


def bent_u(x, t, r):
    return x * t[:, None] + 3 * r[:, None]


@exercise("meanflow_loss", part="no jump")
def test_meanflow_without_a_jump():
    # x = 2 and 0, v = 4 and 0, and u = 1.25 and 0.75.
    x0, eps, t = tensor([[1.0], [0]]), tensor([[5.0], [0]]), tensor([0.25, 0.25])
    expect(flow_maps.meanflow_loss, bent_u, x0, eps, t, t.clone(), want=4.0625)


@exercise("meanflow_loss", part="target")
def test_meanflow_target():
    # x = 4, v = 4, u = 3.75, and du/dt = v t + x = 7. So the target is 4 - 7 / 2.
    x0, eps = tensor([[1.0]]), tensor([[5.0]])
    expect(flow_maps.meanflow_loss, bent_u, x0, eps, tensor([0.75]), tensor([0.25]), want=10.5625)


def slope_of_meanflow_loss(loss):
    """In w, for the model u = w x, at w = 1."""
    w = tensor(1.0, requires_grad=True)
    ends = tensor([[1.0]]), tensor([[5.0]]), tensor([0.75]), tensor([0.25])
    return torch.autograd.grad(loss(lambda x, t, r: w * x, *ends), w)[0]


@exercise("meanflow_loss", part="gradient")
def test_meanflow_target_is_held_still():
    # u = 4, and the target is 2. The slope is 2 (u - target) x.
    expect(slope_of_meanflow_loss, flow_maps.meanflow_loss, want=16)


@exercise("matching_gradient")
def test_matching_gradient():
    own, teacher, z = tensor([[-1.0], [2]]), tensor([[-3.0], [3]]), tensor([[2.0], [-1]])
    expect(flow_maps.matching_gradient, own, teacher, z, want=2.5)


@exercise("systematic")
def test_systematic():
    log_weights = tensor([[0.1, 0.6, 0.05, 0.25]] * 2).log()
    want = [[0, 1, 1, 3], [1, 1, 2, 3]]
    expect(steering.systematic, log_weights, tensor([0.2, 0.9]), want=want)
    dead_first = tensor([[-math.inf, 1000, -math.inf, 1000]])
    expect(steering.systematic, dead_first, tensor([0.0]), want=[[1, 1, 3, 3]])


def steered_by_hand(steer, x, sigmas, K):
    """The estimate is x / 2, a step adds eps = x + 1 to it, and log h is x0 + sigma.

    In a group of two, the second particle always takes both places.
    """
    shown = []

    def choose(log_w):
        shown.append(log_w.clone())
        return torch.full(log_w.shape, K - 1)

    end, log_mean = steer(
        lambda x, level: (x / 2, x + 1),
        x,
        [Level(1.0, sigma, sigma) for sigma in sigmas],
        lambda step: step.x0 + step.eps,
        lambda x0, sigma: x0.flatten(1).sum(dim=1) + sigma,
        K,
        choose,
    )
    return {"log w at each level": shown, "the particles": end, "log evidence": log_mean}


@exercise("steer", part="weights")
def test_weights_are_rises_of_the_potential():
    # Both survivors are the second particle. It goes 4, 7, 11.5, and its log h 5, 4.5, 11.5.
    want = {"log w at each level": [[[4, 5]], [[-0.5, -0.5]], [[7, 7]]]}
    expect(steered_by_hand, steering.steer, tensor([[2.0], [4]]), [3.0, 1.0, 0.0], 2, want=want)


@exercise("steer", part="survivors")
def test_each_group_copies_its_own_particles():
    x, want = tensor([[2.0], [4], [6], [8]]), {"the particles": [[7], [7], [13], [13]]}
    expect(steered_by_hand, steering.steer, x, [3.0, 0.0], 2, want=want)


@exercise("steer", part="evidence")
def test_the_mean_weights_multiply():
    want = {"log evidence": [math.log((math.exp(4) + math.exp(5)) / 2) + 2]}
    expect(steered_by_hand, steering.steer, tensor([[2.0], [4]]), [3.0, 0.0], 2, want=want)


@exercise("dpo_loss")
def test_dpo_loss():
    # The winners lead by 2 (1 - -1) = 4, by nothing, and by -2000.
    log_q, log_p = (
        tensor([[-1.0, -4], [-2, -3], [-1001, -1]]),
        tensor([[-2.0, -3], [-2, -3], [-1, -1]]),
    )
    expect(reward_tuning.dpo_loss, log_q, log_p, 2.0, want=[0.0181499, math.log(2), 2000])


def walked_by_hand(walk):
    """From x = (8, 8) through the levels 4, 2 and 1, with A = 3/4, B = 1/4, and v = 3, then 3/4.

    The frozen estimate is x / 2, the tuned one is w more, with w = 2, and every z is 1.
    """
    w = tensor(2.0, requires_grad=True)
    x = torch.full((1, 2), 8.0)
    end, kl = walk(lambda x, _: x / 2 + w, lambda x, _: x / 2, x, [4.0, 2.0, 1.0], torch.ones_like)
    slope = torch.autograd.grad(end.sum() + kl.sum(), w)[0]
    return {"samples": end, "KL": kl, "slope of their sum in w": slope}


@exercise("charged_walk", part="samples")
def test_the_tuned_model_walks_and_the_frozen_one_ends():
    end = (0.625 * (6.5 + math.sqrt(3)) + 1.5 + math.sqrt(0.75)) / 2
    expect(walked_by_hand, reward_tuning.charged_walk, want={"samples": [[end, end]]})


@exercise("charged_walk", part="charge")
def test_every_step_is_charged():
    expect(walked_by_hand, reward_tuning.charged_walk, want={"KL": [0.75 + 3]})


@exercise("charged_walk", part="gradient")
def test_the_gradient_passes_through_every_step():
    want = {"slope of their sum in w": 0.75 * 1.625 + 3.75}
    expect(walked_by_hand, reward_tuning.charged_walk, want=want)


@exercise("adapted_weight")
def test_adapted_weight():
    weight, up, down = torch.ones(2, 1, 3), tensor([[1.0], [2]]), tensor([[1.0, 10, 100]])
    expect(reward_tuning.adapted_weight, weight, up, down, want=[[[2, 11, 101]], [[3, 21, 201]]])


@exercise("reverse_rates")
def test_reverse_rates():
    rates, p = tensor([[-1.0, 1], [3, -3]]), tensor([0.2, 0.8])
    expect(discrete_flows.reverse_rates, rates, p, want=[[-12, 12], [0.25, -0.25]])


@exercise("push_law", part="one token")
def test_pushing_one_token():
    chances = tensor([[[0.5, 0.5, 0]], [[0, 0.2, 0.8]]])
    expect(discrete_flows.push_law, tensor([0.4, 0.5]), chances, want=[0.2, 0.3, 0.4])


@exercise("push_law", part="two tokens")
def test_pushing_two_tokens():
    chances = tensor([[[1.0, 0], [0.25, 0.75]], [[0.5, 0.5], [1, 0]]])
    expect(discrete_flows.push_law, tensor([0.8, 0.2]), chances, want=[0.3, 0.6, 0.1, 0])


@exercise("push_law", part="any length")
def test_pushing_three_tokens():
    chances = tensor([[[0.0, 1], [0.9, 0.1], [0.4, 0.6]]])
    want = [0, 0, 0, 0, 0.36, 0.54, 0.04, 0.06]
    expect(discrete_flows.push_law, tensor([1.0]), chances, want=want)


@exercise("simplex_velocity")
def test_simplex_velocity():
    x, posterior, speeds = tensor([0.2, 0.3, 0.5]), tensor([0.5, 0.5, 0]), tensor([4.0, 2, 9])
    expect(simplex_flows.simplex_velocity, x, posterior, speeds, want=[1.4, 0.1, -1.5])


def steady(x, kappa):
    return torch.ones_like(x)


@exercise("follow_simplex", part="velocity")
def test_a_short_step_follows_the_posterior():
    def velocity(follow):  # the posterior is (0.04, 0.64) over its sum
        x = tensor([0.2, 0.8], dtype=torch.float64)
        return follow(lambda evidence: evidence, x, [2.0, 2 + 1e-7], steady).diff(dim=0) / 1e-7

    expect(velocity, simplex_flows.follow_simplex, want=[[1 / 17 - 0.2, 16 / 17 - 0.8]])


@exercise("follow_simplex", part="Heun")
def test_heuns_steps_on_the_simplex():
    # The first letter is sure, and C = kappa / 4. The gap to its corner is multiplied by 11 / 16.
    def sure(evidence):
        return tensor([1000.0, 0])

    def speed(x, kappa):
        return torch.full_like(x, kappa / 4)

    want = [[0.2, 0.8], [1 - 0.55, 0.55]]
    expect(simplex_flows.follow_simplex, sure, tensor([0.2, 0.8]), [1.0, 2.0], speed, want=want)


@exercise("follow_simplex", part="edges")
def test_a_coordinate_of_zero():
    # At kappa = 0 the posterior is even. The trial step ends at (1/2, 1/2), where it is even too.
    want = [[1, 0], [0.75, 0.25]]
    expect(
        simplex_flows.follow_simplex, lambda e: e, tensor([1.0, 0]), [0.0, 1.0], steady, want=want
    )


@exercise("great_circle")
def test_great_circle():
    y0, y1 = tensor([1.0, 0]), tensor([0.5, math.sqrt(0.75)])  # 60 degrees apart
    want = [math.cos(math.radians(15)), math.sin(math.radians(15))]
    expect(simplex_flows.great_circle, y0, y1, 0.25, want=want)
