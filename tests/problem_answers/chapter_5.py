"""Chapter 5's answers by the course's code, quadrature or search, and not by their derivations."""

import math
from collections import Counter
from functools import cache
from itertools import combinations, product

import numpy as np
import torch
from problem_answers.tools import (
    doubles,
    follow,
    follow_denoiser,
    integral,
    normal_average,
    regress,
    slope,
)
from scipy.optimize import fsolve, minimize_scalar
from scipy.stats import binom, chi, norm

from lecture_3.exact_denoiser import gaussian
from lecture_5 import discrete_flows, flow_maps
from lecture_5.couplings import sinkhorn
from lecture_5.distillation import gaussian_flow_map
from lecture_5.fid import frechet_distance, kid
from lecture_5.helpers.dirichlet import dirichlet_speed
from lecture_5.simplex_flows import follow_simplex
from lecture_5.steering import systematic


def centred_distance(factor, real_factor):
    zero = torch.zeros(len(factor), dtype=torch.float64)
    return frechet_distance(zero, doubles(factor), zero, doubles(real_factor)).item()


def turned_distance(c):
    turn, factor = np.array([[1, -1], [1, 1]]) / math.sqrt(2), np.diag([2.0, 1.0])
    return centred_distance(c * turn @ factor, factor)


def best_shrinking():
    return minimize_scalar(turned_distance, bounds=(0.1, 2), options={"xatol": 1e-8})


def coin_transport(count=400_000):
    """On a line, the best coupling pairs the draws in order."""
    quantiles = norm.ppf((np.arange(count) + 0.5) / count)
    return np.mean((quantiles - np.repeat([-1, 1], count // 2)) ** 2)


def expected_report(s):
    """Over pairs of samples in polar coordinates, where the kink lies on the grid's lines."""
    nodes, weights = np.polynomial.legendre.leggauss(60)
    radius = 5 * (nodes + 1)
    chance = 5 * weights * radius * np.exp(-(radius**2) / 2)
    angle = (np.arange(2000) + 0.5) * math.pi / 1000
    samples = s * radius[:, None, None] * np.stack([np.cos(angle), np.sin(angle)], axis=-1)
    return chance @ (samples.mean(-1) ** 2 + (samples.std(-1, ddof=1) - 1) ** 2).mean(-1)


@cache
def favourite():
    return minimize_scalar(expected_report, bounds=(0.1, 2), options={"xatol": 1e-7})


def expected_kid(s):
    """KID is a cubic in each draw, so a coin, which has a normal's first moments, is exact."""
    signs = doubles(list(product([-1, 1], repeat=4)))[..., None]
    return np.mean([float(kid(s * four[:2], four[2:])) for four in signs])


def coupled(correlation):
    """The covariance of (x0, eps), for s = 1/2."""
    return np.array([[0.25, correlation / 2], [correlation / 2, 1]])


def coupled_velocity(correlation, t):
    """At x = 1."""
    return regress(coupled(correlation), [-1, 1], [1 - t, t])[0][0]


def coupled_loss(correlation):
    return integral(lambda t: regress(coupled(correlation), [-1, 1], [1 - t, t])[1], 0, 1)


def coupled_bend(correlation):
    """Along the flow from eps = 1, by the definition."""
    (end,) = follow(lambda t, x: coupled_velocity(correlation, t) * x, 1, 0, [1.0])

    def rates(t, state):
        velocity = coupled_velocity(correlation, t) * state[0]
        return velocity, -((velocity - (1 - end)) ** 2)

    return follow(rates, 1, 0, [1.0, 0.0])[1]


def coupled_score(correlation, t):
    """At x = 1."""
    mix = np.array([1 - t, t])
    return slope(norm(0, math.sqrt(mix @ coupled(correlation) @ mix)).logpdf, 1.0)


def flow_factor():
    return gaussian_flow_map(doubles(1.0), 2.0, 0.5).item()


def trained_factor(stop):
    """Where autograd's gradient vanishes, on four pairs with the Gaussian's second moments."""
    x0, eps = doubles(list(product([-0.5, 0.5], [-1, 1]))).T

    def gradient(factors):
        factors = doubles(factors).requires_grad_()
        lower, upper = factors[0] * (x0 + 0.5 * eps), factors[1] * (x0 + 2 * eps)
        loss = (upper - (lower.detach() if stop else lower)) ** 2 + (lower - x0) ** 2
        return torch.autograd.grad(loss.mean(), factors)[0].numpy()

    return fsolve(gradient, [1.0, 1.0])[1]


def twice_observed(x, sigma, y):
    """E[x0 | x, y], for b = 1/2."""
    return regress(np.eye(3), [1, 0, 0], [[1, sigma, 0], [1, 0, 0.5]])[0] @ [x, y]


@cache
def guided_law(doubt):
    """The guided flow for y = 1 and b = 1/2, with the gradient of log p(y | x) by autograd."""

    def denoise(x, sigma):
        x = doubles(x).requires_grad_()
        x0 = x / (1 + sigma**2)
        variance = 0.25 + (regress(np.eye(2), [1, 0], [1, sigma])[1] if doubt else 0)
        (push,) = torch.autograd.grad(-((1 - x0) ** 2).sum() / (2 * variance), x)
        return (x0 + sigma**2 * push).detach().numpy()

    middle, moved = follow_denoiser(denoise, [0, 1e6])
    return middle, (moved - middle) ** 2


DEVIATIONS = np.diag([2.0, 1.0, 0.5])


def noisy_decoder():
    """By least squares. The variables are three standardised coordinates and two noises."""
    latents = np.c_[np.eye(2, 3), 0.5 * np.eye(2)]
    fits = [regress(np.eye(5), [*pixel, 0, 0], latents) for pixel in DEVIATIONS]
    return np.array([weights for weights, _ in fits]), sum(error for _, error in fits)


def latent_score(widening):
    return centred_distance(widening * noisy_decoder()[0], DEVIATIONS)


def blind_variance(length, least):
    masks = np.arange(length + 1)

    def moment(power):
        def at(t):
            return binom.pmf(masks, length, t) @ (masks * math.log(2) / t) ** power

        return integral(at, least, 1) / (1 - least)

    return moment(2) - moment(1) ** 2


def echo(length):
    return ((0,) * length, (1,) * length)


def parity(length):
    return tuple(bits for bits in product([0, 1], repeat=length) if sum(bits) % 2 == 0)


@cache
def surprise(language, position, visible):
    """The perfect predictor's mean surprise at a position, by counting equally likely strings."""

    def counts(places):
        parts = [tuple(string[i] for i in places) for string in language]
        tally = Counter(parts)
        return np.array([tally[part] for part in parts])

    return np.log(counts(visible) / counts([*visible, position])).mean()


def parity_bound(length):
    """The notes' integral, over every mask."""

    def integrand(t):
        return sum(
            t ** (length - shown - 1) * (1 - t) ** shown * surprise(parity(length), i, visible)
            for shown in range(length)
            for visible in combinations(range(length), shown)
            for i in set(range(length)) - set(visible)
        )

    return integral(integrand, 0, 1)


def decoding_cost(language, groups):
    """The mean of -log of the decoder's probability of a string, less the entropy."""
    total, visible = 0.0, ()
    for group in groups:
        total += sum(surprise(language, i, visible) for i in group)
        visible = tuple(sorted([*visible, *group]))
    return total - math.log(len(language))


def twins_cost():
    """Over every way to reveal eight positions two at a time."""

    def splits(left):
        if not left:
            yield []
        for pair in combinations(sorted(left), 2):
            yield from ([pair, *rest] for rest in splits(left - set(pair)))

    twins = tuple(bits * 2 for bits in product([0, 1], repeat=4))
    return np.mean([decoding_cost(twins, groups) for groups in splits(set(range(8)))])


def sorted_pair_cost():
    """Between two standard normal laws, from the density of the larger of two draws."""
    larger = integral(lambda z: z * 2 * norm.pdf(z) * norm.cdf(z), -10, 10)
    return 2 - 2 * larger**2


def share_saved(D):
    """With no central limit: given the one difference, the product is normal."""
    return 2 * chi.mean(D) * norm.expect(abs) / 2 / (2 * D)


def chance_of_keeping():
    cost, halves = (doubles([[0], [1]]) - doubles([0, 3])) ** 2 / 2, doubles([0.5, 0.5])
    return 2 * sinkhorn(cost, halves, halves, 1.0, 200)[0, 0].item()


def linear_mean_velocity(t):
    return flow_maps.mean_velocity(gaussian(std=1), doubles([[1.0]]), t, 0).item()


def loss_of_exact_jump(t):
    """The course's loss, on four pairs whose second moments are those of two standard normals."""

    def exact(x, t, r):
        return ((1 - ((1 - t) ** 2 + t**2).rsqrt()) / t)[:, None] * x

    x0, eps = doubles(list(product([-1, 1], repeat=2))).T[:, :, None]
    return flow_maps.meanflow_loss(exact, x0, eps, doubles([t] * 4), doubles([0] * 4)).item()


def efficiency(deviation):
    first, second = (normal_average(lambda z, n=n: math.exp(n * deviation * z)) for n in (1, 2))
    return first**2 / second


def heads_of_two():
    """By the course's comb, over every pair of coins and an even grid of u."""
    pairs, u = doubles(list(product([0, 1], repeat=2))), (torch.arange(100).double() + 0.5) / 100
    coins = pairs.repeat_interleave(100, dim=0)
    return coins.gather(1, systematic(coins * math.log(3), u.repeat(4))).mean().item()


def true_reward(exponent):
    def total(f):
        return integral(lambda x: f(x) * norm.pdf(x) * math.exp(exponent(x)), -12, 12)

    return total(lambda x: x - x**2 / 4) / total(lambda x: 1)


def level_that_forgets():
    def tuned_mean(sigma):
        return regress(np.diag([1, sigma**2]), [1, 0], [[1, 1]])[1]

    return fsolve(lambda sigma: tuned_mean(sigma[0]) - 0.99, [8.0])[0]


def one_bit_reversed():
    return discrete_flows.reverse_rates(doubles([[-1, 1], [1, -1]]), doubles([0.3, 0.7])).tolist()


def one_bit_sampler():
    """The chances of a step of the course's sampler, over its length."""
    denoise, pi = discrete_flows.perfect_denoiser(doubles([0.1, 0.9]), 2, 1), doubles([0.5, 0.5])
    chances = discrete_flows.step_chances(denoise, torch.tensor([[0], [1]]), 0.5, 0.4, pi, 2)
    return (chances[:, 0] / 0.1).tolist()


def coin_speed():
    return dirichlet_speed(doubles([0.5, 0.5]), 1.0)[0].item()


def coin_ends(p, starts):
    """By the course's flow, to kappa = 3."""
    x, prior = torch.stack([doubles(starts), 1 - doubles(starts)], dim=1), doubles([p, 1 - p]).log()
    kappas = (4 ** np.linspace(0, 1, 101) - 1).tolist()
    return follow_simplex(lambda evidence: evidence + prior, x, kappas)[-1, :, 0].numpy()


def coin_heads():
    starts = np.linspace(0.1, 0.2, 101)
    return 1 - np.interp(0.5, coin_ends(0.9, starts), starts)
