"""The straight path, reflow, and the comparison on images."""

import math

import pytest
import torch
from helpers import close
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

from cis6270.console import InputError
from lecture_3.dsm_loss import MSEDSMLoss
from lecture_3.exact_denoiser import exact_model, five_blobs, gaussian
from lecture_3.noise_schedulers import EDMNoiseScheduler
from lecture_3.ode_solvers import SOLVERS
from lecture_3.sampling import generate, sample
from lecture_4.helpers.image_settings import Settings
from lecture_4.image_diffusion import ImageModel
from lecture_5.flow_matching import (
    FLOW,
    FlowNoiseScheduler,
    bend,
    image_flow_loss,
    loss_floor,
    pair_loss,
    velocity_from,
)

TOP = torch.tensor([0.0, 1.7])  # the centre of the first blob


def still(x, t, condition=None):
    return 0 * x


def log_p(x):
    weights, means, stds = five_blobs()
    blobs = Independent(Normal(means, stds[:, None]), 1)
    return MixtureSameFamily(Categorical(weights), blobs).log_prob(x)


def test_time_zero_is_the_data():
    path, t = FlowNoiseScheduler(), torch.tensor([0.0, 0.25, 1])
    close(path.alpha(t), [1, 0.75, 0])
    close(path.sigma(t), [0, 0.25, 1])
    close(path.loss_weight(t[1:]), [16, 1])
    close(path.timesteps(4), [1, 0.75, 0.5, 0.25, 0])
    close(path.timesteps(1), [1, 0])
    assert path.timesteps(2, device="meta", dtype=torch.float64).dtype == torch.float64
    assert path.timesteps(2, device="meta").is_meta and path.sample_time(2, device="meta").is_meta


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16, torch.float64])
def test_training_times_are_uniform_and_their_weights_finite(dtype):
    t = FLOW.sample_time(50_000, dtype=dtype)
    assert t.dtype == (dtype or torch.float32) and FLOW.loss_weight(t).isfinite().all()
    close(t.float().quantile(torch.tensor([0, 0.25, 0.5, 1])), [0, 0.25, 0.5, 1], atol=0.01)


@pytest.mark.parametrize("draw", [0.0, 1 - 2**-24])
def test_the_rarest_training_times_still_have_a_loss(draw, monkeypatch):
    monkeypatch.setattr(torch, "rand", lambda n, **_: torch.full([n], draw))
    assert MSEDSMLoss(still, FLOW, "epsilon")(torch.ones(2, 1)).isfinite()


@pytest.mark.parametrize(
    "call, says",
    [
        (lambda: FLOW.timesteps(0), "at least one step, not 0"),
        (lambda: FLOW.timesteps(4, dtype=torch.long), "not torch.int64"),
        (lambda: FLOW.sample_time(4, dtype=torch.long), "not torch.int64"),
        (lambda: FLOW.sigma(torch.tensor([0.5, -0.1])), "from 0"),
        (lambda: sample(still, FLOW, torch.ones(1, 1), EDMNoiseScheduler().timesteps(3)), "from 0"),
    ],
)
def test_times_off_the_line_are_refused(call, says):
    with pytest.raises(InputError, match=says):
        call()


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_takes_the_straight_path_to_the_data(solver):
    model = exact_model(gaussian(1, 0.5), FLOW, "velocity")
    x = generate(model, FLOW, (4000, 1), 60, SOLVERS[solver], prediction_type="velocity")
    close([x.mean(), x.std()], [1, 0.5], atol=0.05)


@given(st.floats(0.1, 3))
def test_the_flow_floor_is_pi_s_over_two(std):
    close(loss_floor(std), math.pi * std / 2, rtol=1e-7)


def test_lecture_3s_loss_is_the_velocity_error():
    close(MSEDSMLoss(still, FLOW, "velocity")(torch.full((100_000, 1), 2.0)), 1 + 4, rtol=0.02)


def test_the_loss_and_the_bend_by_hand():
    x0, eps, t = torch.tensor([[2.0, 0]]), torch.tensor([[-2.0, 4]]), torch.tensor([0.25])
    close(pair_loss(lambda x, t: x, x0, eps, t), (5**2 + 3**2) / 2)  # x = (1, 1)
    there_and_on = torch.tensor([1.0, 4, 3])[:, None, None].expand(3, 5, 2)
    close(bend(there_and_on), 2 * 4**2)  # velocities 6 and -2, about a chord of 2


def test_the_report_of_the_gaussian(stage):
    report = stage.run("flow_matching", [stage.giving(still)] * 3, "--samples", 2)
    close(report["x = 1, t = 1/2: velocity, x0, eps, score"], [1.2, 0.4, 1.6, -3.2])
    close(report["floor, by integration"], 0.785398)
    close(report["loss of the exact velocity"], 0.785398, atol=0.015)


def test_reflow_trains_on_the_first_models_own_pairs(stage):
    push = torch.tensor([1.0, -0.5])
    curved = stage.oracle(lambda x, t, _: 2 * t * push)  # 50 steps move by -1.02 of it, one by -2
    straight = stage.oracle(lambda x, t, _: (x - TOP) / t)

    def first(trainer, batch_loss):
        zero = stage.oracle(still)
        # The blobs have a mean square of 1.7^2 + 2 * 0.0636, and the noise of 2, in two dimensions.
        close(stage.losses(trainer, batch_loss, zero, 40).mean(), 2.509, rtol=0.04)
        close(zero.all("t").quantile(torch.tensor([0, 0.5, 1])), [0, 0.5, 1], atol=0.02)
        stage.assert_standard(zero.all("x")[zero.all("t") > 0.99])
        return curved

    def second(trainer, batch_loss):
        stage.assert_standard(curved.calls[0].x)
        chord = stage.oracle(lambda x, t, _: 1.02 * push.expand_as(x))
        assert stage.losses(trainer, batch_loss, chord, 3).max() < 1e-9
        assert not torch.equal(chord.calls[0].x, chord.calls[1].x)
        return straight

    report = stage.run("flow_matching", [first, second, stage.giving(still)], "--samples", 2)
    fresh = straight.calls[0].x
    stage.assert_standard(fresh)
    assert not torch.isin(fresh[:, 0], curved.calls[0].x[:, 0]).all()
    close(report["before: bend S"], 1.25 * (1 - 1 / 50**2) / 3, rtol=1e-4)  # the variance of 2 t
    ends = [log_p(fresh - share * push).mean() for share in (1.02, 2)]
    close(report["before: mean log p, 50 steps and 1"], ends, rtol=1e-4)
    close(report["after: bend S"], 0, atol=1e-6)
    close(report["after: mean log p, 50 steps and 1"], [-0.4798] * 2, atol=1e-3)
    close(report["mean log p of real points"], -1.52, atol=0.05)  # minus the entropy


@given(st.floats(0.01, 0.99), st.floats(-3, 3))
def test_a_denoiser_of_edms_path_gives_the_straight_paths_velocity(t, x):
    denoiser = exact_model(gaussian(), EDMNoiseScheduler())
    u = velocity_from(denoiser, torch.tensor([[x]]).double(), torch.tensor([t]).double())
    close(u, (t - (1 - t) / 4) * x / ((1 - t) ** 2 / 4 + t**2), atol=1e-5)  # covariance / variance


def test_the_velocity_at_pure_noise_points_away_from_the_mean():
    denoiser = exact_model(gaussian(1, 0.5), EDMNoiseScheduler())
    close(velocity_from(denoiser, torch.tensor([[3.0]]), torch.ones(1)), 3 - 1, atol=0.01)


@pytest.mark.parametrize("answer, error", [(-0.8, 0.2), (-1.5, 0)])
def test_the_image_loss_is_the_velocitys_error_but_not_past_black(answer, error, monkeypatch):
    monkeypatch.setattr(FlowNoiseScheduler, "sample_time", lambda *_, **__: torch.full([3], 0.25))
    loss = image_flow_loss(lambda x, t, _: 0 * x + answer, -torch.ones(3, 1, 2, 2), None)
    close(loss, math.hypot(error / 0.25, 0.01), rtol=1e-4)


@pytest.mark.parametrize("plain", [False, True])
def test_images_are_trained_as_their_rival_and_sampled_in_their_own_class(plain, stage):
    stage.use_model(plain=plain, batch_size=50)
    flow = stage.oracle(lambda x, sigma, labels: stage.pictures[labels] + 0.2)

    def fit(trainer, batch_loss):
        zero = stage.oracle(still)
        stage.losses(trainer, batch_loss, zero, 20)
        x, sigma, labels = zero.all("x"), zero.all("t"), zero.all("condition")
        assert len(x) == 20 * 50 and trainer.model.settings.plain == plain
        noise = (x - stage.pictures[labels]) / sigma.view(-1, 1, 1, 1)
        stage.assert_standard(noise[labels < 10])
        quartiles = (sigma / (1 + sigma)).quantile(torch.tensor([0.25, 0.5, 0.75]))
        close(quartiles, [0.25, 0.5, 0.75], atol=0.06)
        far = stage.oracle(lambda x, sigma, _: 0 * x + 20)
        loss = stage.losses(trainer, batch_loss, far, 1)
        t = far.all("t") / (1 + far.all("t"))
        close(loss, ((20 / t) ** (2 if plain else 1)).mean(), rtol=0.02)  # the error in u is 20 / t
        return flow

    stage.seed, fits = 7, [stage.giving(still), stage.giving(still), fit]
    report = stage.run("flow_matching", fits, "--samples", 203, "--steps", 33)
    names = ("EDM", "flow", "203 real images")
    close([report[f"distance, {name}"] for name in names], [10, 30, 10], atol=1e-3)
    assert [len(images) for images in stage.scored] == [203] * 3
    assert len(flow.all("t")) == len(stage.model.forward.all("t")) == 10 * 203
    assert [(t.seed, t.steps) for t in stage.trainers] == [(7, 33)] * 3


def test_the_flows_images_are_clipped_to_their_range(stage):
    too_bright = stage.giving(stage.oracle(lambda x, sigma, labels: 0 * x + 3))
    stage.run("flow_matching", [stage.giving(still)] * 2 + [too_bright], "--samples", 2)
    close(stage.sheets["flow"], [1] * 128)


def test_the_image_loss_never_waits_for_its_device():
    model = ImageModel(Settings(size=8, width=8)).to("meta")  # which has no values to read
    x0, labels = torch.zeros(2, 1, 8, 8, device="meta"), torch.zeros(2, device="meta").long()
    assert image_flow_loss(model, x0, labels).is_meta


def test_the_points_network_trains_on_the_device(stage):
    assert stage.device_of_first_loss("flow_matching") == "meta"


def test_trained_reflow_straightens_the_paths(stage):
    fits = [stage.really(500), stage.really(400), stage.giving(still)]
    report = stage.run("flow_matching", fits, "--samples", 2)
    (many, one), (_, one_after) = (
        report[f"{name}: mean log p, 50 steps and 1"] for name in ("before", "after")
    )
    assert report["before: bend S"] > 0.5 and report["after: bend S"] < 0.02
    assert many > -3 and one < -6 and one_after > -3.5  # noise itself has -5.7


def test_a_trained_flow_draws_the_class_asked_for(stage):
    fits = [stage.giving(still), stage.giving(still), stage.really(200)]
    report = stage.run("flow_matching", fits, "--samples", 50)
    assert report["distance, flow"] < 20  # a blank has 35, and another class 43


def test_the_small_demonstrations_by_hand(stage):
    report = stage.run("flow_matching", [stage.giving(still)] * 3, "--samples", 2)
    close(report["x on the line"], [-2, -1, 0, 1, 2])
    close(report["loss for x0 = 0.4, eps = 1.6"], 0)
    close(report["loss for x0 = 1.0, eps = 1.0"], 1.2**2, rtol=1e-5)
    close(report["S: the diagonal, round the corner"], [0, 2])
