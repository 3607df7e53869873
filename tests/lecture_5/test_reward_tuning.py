"""The tilt, three ways to it, and adapters.

The six-digit values are from the course's planning notes, which found them by two routes.
"""

import pytest
import torch
from helpers import close, double, make_run
from hypothesis import given
from hypothesis import strategies as st

from lecture_3.exact_denoiser import gaussian, log_density
from lecture_3.noise_schedulers import EDMNoiseScheduler
from lecture_3.sampling import ddpm, sample
from lecture_4.image_diffusion import ImageModel, Settings
from lecture_5 import reward_tuning as tuning
from lecture_5.flow_maps import two_humps


def test_the_quoted_values():
    goal = tuning.tilt(two_humps(), -1)
    close([goal.weights[0], tuning.mean_of(goal)], [0.895921, -1.93776], rtol=3e-6)
    close(tuning.mean_of(tuning.tilt(gaussian(), 2)), 0.5)
    close([tuning.best_tuned_mean(g) for g in (0.5, 1)], [0.272031, 0.478393], atol=1e-6)
    close(tuning.law_by_dpo(), [0.102583, 0.069712, 0.069712, 0.757992], atol=1e-6)


@given(st.floats(-4, 4))
def test_a_tilt_adds_the_reward_to_the_log_density(b):
    data, x = two_humps()._replace(stds=double([0.3, 0.9])), double([[-2.5], [0], [0.7], [2]])
    close((log_density(tuning.tilt(data, b), x) - log_density(data, x)).diff(), b * x[:, 0].diff())


def test_the_simulated_sampler_remembers_as_the_formula_says():
    close(2 * tuning.variance_given_start(0.5), 0.272031, rtol=0.04)


def test_an_untuned_walk_is_the_courses_ddpm_and_costs_nothing():
    x, z, model = torch.randn(5, 1).double(), torch.randn(5, 1).double(), tuning.denoise_humps
    end, kl = tuning.charged_walk(model, model, x, [4.0, 2.0, 0.5], lambda x: z)
    close(
        end,
        sample(
            lambda x, t, **_: model(x, t),
            EDMNoiseScheduler(),
            x,
            [4.0, 2.0, 0.5, 0.0],
            ddpm,
            noise=lambda: z,
        ),
    )
    assert not kl.any()


def test_the_best_shift_of_a_gaussian_gives_its_tilt():
    """The tilt of N(0, 1/4) by 2x is N(1/2, 1/4). Among all N(m, 1/4), training must rest there."""

    def denoiser_of(m):
        return lambda x, sigma: m + (x - m) * 0.25 / (0.25 + sigma[:, None] ** 2)

    m, sigmas = double(0.5).requires_grad_(), torch.logspace(2, -2, 800).tolist()
    end, kl = tuning.charged_walk(
        denoiser_of(m), denoiser_of(0), double([[0]]), sigmas, torch.zeros_like
    )
    close([end.item(), kl.item()], [0.5, 0.5], rtol=0.02)  # the KL between the two is 2 m^2
    assert torch.autograd.grad(kl - 2 * end[0], m)[0].abs() < 0.04


def test_a_short_tuning_moves_weight_to_the_left(tmp_path):
    model = tuning.tune_on_the_line(make_run(tmp_path, "--steps 15"))
    assert (tuning.walk_the_line(model, 2000, torch.device("cpu"))[0] < -0.5).float().mean() > 0.4


@pytest.fixture(params=[False, True], ids=["default", "plain"])
def frozen(request):
    model = ImageModel(Settings(size=8, width=8, plain=request.param)).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.05 * torch.randn_like(weight)
    return model


def test_new_adapters_change_nothing_even_in_training(frozen):
    _, kl = tuning.draw_charged(tuning.with_adapters(frozen).train(), frozen, torch.arange(3))
    assert kl.max() < 1e-6


def test_only_adapters_learn_and_the_charge_holds_them_back(frozen, tmp_path):
    before = {
        name: weight.clone()
        for name, weight in frozen.state_dict().items()
        if torch.is_tensor(weight)
    }
    found = {}
    for beta in (0.0, 100.0):
        tuned = tuning.tune_images(make_run(tmp_path, "--steps 24"), frozen, beta)
        torch.manual_seed(0)
        images, kl = tuning.draw_charged(tuned, frozen, torch.arange(40) % 10)
        found[beta] = tuning.brightness(images).mean(), kl.mean()
    for name, weight in tuned.state_dict().items():
        if torch.is_tensor(weight) and not name.endswith((".up", ".down")):
            assert torch.equal(weight, before[name.replace(".layer.", ".")]), name
    assert found[0][0] > found[100][0] and found[0][1] > 3 * found[100][1]
