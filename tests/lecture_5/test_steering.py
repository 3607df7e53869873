"""Particles against an exact posterior.

The six-digit values are from the course's planning notes, which found them by two routes.
"""

import math
from functools import partial

import pytest
import torch
from helpers import close, double
from hypothesis import given
from hypothesis import strategies as st

from cis6270.console import InputError
from lecture_3.exact_denoiser import exact_model, gaussian
from lecture_3.sampling import ddpm, denoiser, levels
from lecture_4.image_diffusion import ImageModel, Settings
from lecture_5 import steering
from lecture_5.steering import EDGE, EDM, NOISE, Y

LEFT, EVIDENCE = 0.902011, 0.0694996


def test_the_exact_posterior():
    law = steering.exact_posterior()
    found = (
        steering.chance_of_left(law),
        (law.weights @ law.means).item(),
        steering.exact_evidence(),
    )
    close(found, [LEFT, -1.34388, EVIDENCE], rtol=4e-6)


@pytest.mark.parametrize("s, chance", [(1e-6, 0.99999), (0.5, 0.9952)])
def test_guidance_is_too_sure(s, chance):
    close(steering.guided_chance(steering.near(Y, NOISE, s)), chance, atol=5e-5)


@given(st.lists(st.floats(-30, 30), min_size=1, max_size=9), st.floats(0.001, 0.999))
def test_a_particle_gets_its_copies_rounded_up_or_down(log_weights, u):
    log_weights = double([log_weights])
    K = log_weights.shape[1]
    copies = torch.bincount(steering.systematic(log_weights, double([u]))[0], minlength=K)
    assert (copies - K * log_weights.softmax(1)).abs().max() < 1 + 1e-9


@pytest.mark.parametrize("K, left, allowed", [(1, 0.30054, 0.015), (256, LEFT, 0.02)])
def test_one_particle_is_the_prior_and_many_the_posterior(K, left, allowed):
    end, evidence = steering.steer_humps(K, total=16_384)
    close((end < EDGE).double().mean(), left, atol=allowed)
    close(evidence, EVIDENCE, rtol=0.07)  # which has no bias at any K


def test_a_misleading_potential_adds_no_bias_and_groups_do_not_mix():
    """DDPM's samples of N(0, 1) are N(0, v). The reward c x moves their mean to c v."""
    c = double([1.0, -0.5]).repeat_interleave(20_000)
    denoise, path = denoiser(exact_model(gaussian(std=1), EDM), EDM), levels(EDM, EDM.timesteps(12))

    def misleading(x0, sigma):
        return (c if sigma == 0 else 0.3) * x0[:, 0] + 7 * sigma

    x = 80 * torch.randn(len(c), 1).double()
    v = steering.steer(denoise, x, path, ddpm, misleading, 1)[0].var().item()
    end, log_mean = steering.steer(denoise, x, path, ddpm, misleading, 20_000)
    close(end.view(2, -1).mean(dim=1), [v, -v / 2], atol=0.04)
    close(log_mean, [v / 2, v / 8], atol=0.04)


@pytest.fixture
def coin():
    """An image model whose class k is all k / 4, times a fair sign."""
    model = ImageModel(Settings(size=8, width=8)).eval()

    def forward(x, t, labels):
        level = (labels / 4).view(-1, 1, 1, 1)
        evidence = (level * x).sum(dim=(1, 2, 3), keepdim=True) / t.view(-1, 1, 1, 1) ** 2
        return (level * evidence.tanh()).expand_as(x)

    model.forward = forward
    return model


def test_each_image_has_its_own_label_and_observation(coin):
    wanted = torch.tensor([0.5, -0.75, -1.0, 1.0]).view(4, 1, 1, 1).expand(4, 1, 8, 8)
    observed = steering.keep_top(wanted).repeat_interleave(100, dim=0)
    fits = steering.near(observed, 0.5, 2.0, steering.keep_top)
    close(steering.steer_images(coin, torch.tensor([2, 3, 4, 4]), fits, 100, 8), wanted, atol=1e-4)


@pytest.mark.parametrize("reward", [steering.reward_all_along, steering.reward_at_the_end])
def test_the_reward_tilts_the_odds_by_its_exponential(reward, coin):
    tempered = partial(reward, pay=1 / 64)  # a white image has 64 lit pixels, and a black one none
    drawn = steering.steer_images(coin, torch.full([300], 4), tempered, 16, 6)
    close((drawn.mean(dim=(1, 2, 3)) > 0).float().mean(), 1 / (1 + math.exp(-1)), atol=0.08)


def test_too_many_particles_are_refused_at_once(coin):
    with pytest.raises(InputError, match="the limit is"):
        steering.steer_images(coin, torch.zeros(1000).long(), steering.reward_all_along, 4096, 2)
