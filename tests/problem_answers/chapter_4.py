"""Chapter 4's answers by the course's code, quadrature or search, and not by their derivations."""

import math
from functools import cache

import numpy as np
import torch
from problem_answers.tools import doubles, follow_denoiser, normal_average, regress
from scipy.optimize import minimize, minimize_scalar
from scipy.special import ndtr
from scipy.stats import norm

from lecture_3.exact_denoiser import memorising_denoiser
from lecture_3.sampling import Level, ddim, walk
from lecture_4.conditional_unet import softmax_attention
from lecture_4.guidance import guide
from lecture_4.masked_loss import masked_mse
from lecture_4.reconstruction_metrics import gaussian_crps


def memorised(x, items, sigma=1.0):
    return memorising_denoiser(doubles([[x]]), doubles(items)[:, None], 1.0, sigma).item()


def guided_coin(x, sigma):
    return guide(memorised(x, [-1, 1], sigma), memorised(x, [1], sigma), 3)


def guided_coin_flow(x, sigma):
    return follow_denoiser(lambda x, sigma: guided_coin(x[0], sigma), [x], sigma, 1e-6)[0]


def guided_coin_steps(x, sigmas):
    def denoise(x, level):
        x0 = doubles([[guided_coin(x.item(), level.sigma)]])
        return x0, level.noise_in(x, x0)

    return walk(denoise, doubles([[x]]), [Level(1.0, float(s)) for s in sigmas], ddim).item()


@cache
def guided_between(low, high):
    """The flow is affine, so the ends of the starts 0 and sigma give its mean and variance."""

    def denoise(x, sigma):
        unconditional = x / (1 + sigma**2)
        conditional = 1 + (x - 1) / (1 + 4 * sigma**2)
        return guide(unconditional, conditional, 3 if low < sigma**2 < high else 1)

    middle, moved = follow_denoiser(denoise, [0, 1e6])
    return middle, (moved - middle) ** 2


def shared_brightness(pixels):
    """The covariance of an image whose pixels share a brightness, for b = 1/2."""
    return np.ones((pixels, pixels)) + np.eye(pixels) / 4


def window_weights(pixels, sigma):
    """Of the best guess of a window's first pixel, by the normal equations."""
    covariance = shared_brightness(pixels)
    return np.linalg.solve(covariance + sigma**2 * np.eye(pixels), covariance[0])


def window_error(pixels, sigma):
    covariance = shared_brightness(pixels)
    return covariance[0, 0] - window_weights(pixels, sigma) @ covariance[0]


def true_brightness(pixels):
    return math.sqrt(shared_brightness(pixels).mean())


def sampled_brightness(side, window):
    """Run the flow on a whole image with one noisy pixel. All pixels act alike, and add."""
    shifts = np.arange(window) - window // 2
    rows = (np.arange(side)[:, None] + np.roll(shifts, -(window // 2))) % side  # its own first
    seen = (rows[:, None, :, None] * side + rows[None, :, None, :]).reshape(side**2, -1)
    start = 1e4 * np.eye(side**2)[0]
    end = follow_denoiser(lambda x, s: x[seen] @ window_weights(window**2, s), start, 1e4, 1e-3)
    return end.mean() * side


def weight_on_itself(pixels, squared_radius):
    angles = 2 * math.pi * torch.arange(pixels, dtype=torch.float64) / pixels
    places = math.sqrt(squared_radius) * torch.stack([angles.cos(), angles.sin()], dim=1)
    return softmax_attention(places, places, torch.eye(pixels, dtype=torch.float64))[0, 0].item()


def least_copying_error(pixels, width):
    """With the best queries there are, for random keys."""
    summary = torch.randn(pixels, width, dtype=torch.float64).softmax(dim=0).T
    mixing = torch.linalg.pinv(summary) @ summary
    return (mixing - torch.eye(pixels)).square().sum().item() / pixels


def uniform_crps(values):
    """From the definition, for a uniform truth and the law of the `values` [..., M] in [0, 1]."""
    error = (values**2 + (1 - values) ** 2).mean(-1) / 2
    return error - abs(values[..., None] - values[..., None, :]).mean((-1, -2)) / 2


def best_placed(count):
    return minimize(uniform_crps, np.linspace(0.3, 0.7, count), tol=1e-9).fun


def drawn(count):
    """The definition is a mean over pairs, so a grid of pairs gives its average."""
    grid = (np.arange(1000) + 0.5) / 1000
    distance = abs(grid[:, None] - grid).mean()
    return distance - (1 - np.eye(count)).mean() * distance / 2


def draws_to_equal(count):
    best = best_placed(count)
    return min(range(24, 41), key=lambda draws: abs(drawn(draws) - best))


def over_winds(function):
    """The mean of function(wind, its chance of being seen), for N(30, 10^2) and l = 20."""
    return normal_average(lambda z: function(30 + 10 * z, math.exp(-((30 + 10 * z) ** 2) / 800)))


def seen_share():
    return over_winds(lambda wind, chance: chance)


def seen_wind():
    mean = over_winds(lambda wind, chance: chance * wind) / seen_share()
    variance = over_winds(lambda wind, chance: chance * (wind - mean) ** 2) / seen_share()
    return mean, math.sqrt(variance)


def weighted_worth():
    return 1 / over_winds(lambda wind, chance: chance * (1 / chance) ** 2)


def stand_in_share(storms):
    """One storm is seen with the wind 0. In the others ERA5 stands in, with the wind 1."""
    target, weight = doubles([0] + [1] * (storms - 1)), doubles([1] + [0.05] * (storms - 1))
    return minimize_scalar(
        lambda answer: masked_mse(torch.full_like(target, answer), target, weight).item()
    ).x


def outside(b, widening=5**0.5):
    return normal_average(lambda z: ndtr(b * z / widening) ** 2 + ndtr(-b * z / widening) ** 2)


def pooled_crps_ratio(widening=5**0.5):
    return sum(b * gaussian_crps(widening / b) for b in (1, 3)) / (4 * gaussian_crps(1))


PIXELS = np.diag([1.0, 4.0])


def two_pixels():
    gain, variance = regress(PIXELS, [1, 0], [0.5, 0.5])
    return {"mean": gain[0], "variance": variance}


def shifted_pixels():
    def first(pixels):
        return (pixels + 1 - pixels.mean())[0]

    mean = first(np.zeros(2))
    return {"mean": mean, "variance": sum((first(row) - mean) ** 2 for row in np.sqrt(PIXELS))}


def shifted_crps_ratio():
    """Score the shifted law against the posterior at each c, and then average over c."""
    exact, shifted = two_pixels(), shifted_pixels()

    def distance(mean, variance):
        ratio = mean / math.sqrt(variance)
        return mean * (2 * ndtr(ratio) - 1) + 2 * math.sqrt(variance) * norm.pdf(ratio)

    def score(z):
        bias = (shifted["mean"] - exact["mean"]) * z * math.sqrt(PIXELS.mean())
        refund = distance(0, 2 * shifted["variance"]) / 2
        return distance(bias, exact["variance"] + shifted["variance"]) - refund

    return normal_average(score) / (distance(0, 2 * exact["variance"]) / 2)


def prompt_excess(sigma, blur=0.0):
    """By regression, on the independent parts (c, b z, sigma eps, the encoder's noise)."""
    covariance = np.diag([0.75, 0.25, sigma**2, blur + 1e-14])
    x0, x, encoded = [1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 0, 1]
    return regress(covariance, x0, [x])[1] - regress(covariance, x0, [x, encoded])[1]


def prompt_information(blur=0.0):
    logs = np.linspace(-7, 7, 141)
    return sum(prompt_excess(math.exp(u), blur) * math.exp(-2 * u) for u in logs) * 0.1
