"""Replacement and posterior guidance on every path, and the script's uses of them."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from helpers import ROOT, close, run_here
from hypothesis import given
from hypothesis import strategies as st
from pairings import PATHS, REFUSED, each_pairing

from cis6270 import plots
from cis6270.console import InputError
from cis6270.data import ImageSet
from cis6270.training import Trainer
from lecture_3.dsm_loss import MLP, MSEDSMLoss
from lecture_3.exact_denoiser import five_blobs, log_density
from lecture_3.noise_schedulers import (
    EDMNoiseScheduler,
    VENoiseScheduler,
)
from lecture_3.ode_solvers import dpm_solver_2m_sde
from lecture_3.preconditioning import EDMPreconditioner
from lecture_3.sampling import ddpm, generate, sample
from lecture_4.guidance import classifier_free, classifier_guided
from lecture_5.inverse_problems import (
    IMAGE_METHODS,
    block_average,
    correlated_denoiser,
    gaussian_posterior,
    mixture_posterior,
    posterior_guidance,
    replacement,
)

each_method = pytest.mark.parametrize("method", [replacement, posterior_guidance])
EDM, FIRST = EDMNoiseScheduler(), torch.tensor([1.0, 0])
COVARIANCE = torch.tensor([[1, 0.8], [0.8, 1]], dtype=torch.float64)


def first(x):
    return x * FIRST


def gain(path, t):
    """For the correlated pair: a and sigma [B, 1], and the matrix [B, 2, 2] from x to E[x0 | x]."""
    a, sigma = (curve(t.double())[:, None, None] for curve in (path.alpha, path.sigma))
    matrix = a * COVARIANCE @ (a**2 * COVARIANCE + sigma**2 * torch.eye(2)).inverse()
    return a[:, 0], sigma[:, 0], matrix


def written_as(kind, x0, x, t, path):
    a, sigma, _ = gain(path, t)
    eps = (x - a * x0) / sigma
    if kind == "velocity":
        a_rate, sigma_rate = path.rates(t.double())
        return a_rate[:, None] * x0 + sigma_rate[:, None] * eps
    return {"x0": x0, "epsilon": eps, "score": -eps / sigma, "v": a * eps - sigma * x0}[kind]


def correlated(path, kind="x0"):
    """The exact model of the pair, by matrices. It answers in the precision that it is asked in."""

    def model(x, t, condition=None):
        state = x.double()
        x0 = (gain(path, t)[2] @ state[..., None])[..., 0]
        return written_as(kind, x0, state, t, path).to(x.dtype)

    return model


def drawn(model, path, kind="x0", n=3000, steps=25, **options):
    return generate(model, path, (n, 2), steps, dpm_solver_2m_sde, prediction_type=kind, **options)


@each_pairing
def test_both_wrappers_are_their_formulas_at_every_level(name, kind):
    path, x, y = PATHS[name], torch.randn(5, 2).double(), first(torch.randn(5, 2)).double()
    t = path.timesteps(6)[1:-1]
    a, sigma, jacobian = gain(path, t)
    x0 = (jacobian @ x[..., None])[..., 0]
    variance = sigma**2 * 0.49 / (sigma**2 + a**2 * 0.49)
    moved = x0 + sigma**2 / (a * variance) * jacobian[:, 0] * (y - x0)[:, :1]
    wrappers = {
        replacement(correlated(path, kind), y, first, path, kind): x0,
        posterior_guidance(correlated(path, kind), y, first, path, kind, spread=0.7): moved,
    }
    for wrapper, estimate in wrappers.items():
        wanted = written_as(kind, torch.stack([y[:, 0], estimate[:, 1]], dim=1), x, t, path)
        close(wrapper(x, t), wanted, rtol=1e-4, atol=1e-5)


@each_pairing
def test_guidance_finds_the_gaussian_posterior_and_replacement_does_not(name, kind):
    """Given x_1 = 1, x_2 is N(0.8, 0.36). Guidance is itself an approximation, of about 0.04."""
    path, model = PATHS[name], correlated(PATHS[name], kind)

    def at_one_level(x, t, condition=None):  # the model is linear, so two points tell it
        return x @ model(torch.eye(2), t[:1].expand(2))

    guided, replaced = (
        generate(wrapper, path, (3000, 2), 80, ddpm, prediction_type=kind)
        for method in (posterior_guidance, replacement)
        for wrapper in [method(at_one_level, FIRST, first, path, kind)]
    )
    close(torch.cat([guided[:, 0], replaced[:, 0]]), [1] * 6000, atol=1e-4)
    close([guided[:, 1].mean(), guided[:, 1].var()], [0.8, 0.36], atol=0.07)
    assert 0.3 < replaced[:, 1].mean() < 0.65


@pytest.mark.parametrize(
    "name, kind", [("flow", "velocity"), ("flow", "x0"), ("DDPM cosine", "epsilon")]
)
def test_guidance_works_in_pure_noise(name, kind):
    """There the estimate is the regression of x_2 on x_1, and one step lands on it."""
    path = PATHS[name]
    guided = posterior_guidance(correlated(path, kind), FIRST, first, path, kind)
    close(drawn(guided, path, kind, n=8, steps=1), [1, 0.8] * 8, atol=0.08)


@each_method
@pytest.mark.parametrize("name, kind", REFUSED)
def test_an_impossible_pairing_says_why(name, kind, method):
    wrapper = method(lambda x, t, condition: x, FIRST, first, PATHS[name], kind)
    with pytest.raises(ValueError, match=REFUSED[name, kind]):
        drawn(wrapper, PATHS[name], kind, n=2)


@each_method
def test_a_wrapper_refuses_what_it_was_not_built_for(method):
    wrapper = method(correlated(EDM), FIRST, first, EDM)
    for model in (wrapper, classifier_free(wrapper, 1)):
        with pytest.raises(InputError, match=f"{method.__name__} was built for"):
            drawn(model, VENoiseScheduler(), n=2)
        with pytest.raises(InputError, match="predict x0, not epsilon"):
            drawn(model, EDM, "epsilon", n=2)
    with pytest.raises(InputError, match="EDMPreconditioner"):
        method(EDMPreconditioner(MLP()), FIRST, first, EDM, "epsilon")
    with pytest.raises(ValueError, match="sigma > 0"):
        wrapper(torch.ones(2, 2), torch.tensor([1.0, 0]))


@each_method
@pytest.mark.parametrize(
    "y, project, says",
    [
        (torch.ones(2), first, "is not y"),  # the whole truth
        (FIRST, lambda x: x * FIRST / 2, "is not y"),  # a soft mask
        (torch.tensor([1, math.nan]), first, "NaN"),
        (torch.zeros(3), first, r"y of shape \(3,\)"),
        (FIRST.expand(2, 2), first, r"a batch of \(4, 2\)"),
        (FIRST, lambda x: x[:, :1], "must keep the shape"),
    ],
)
def test_an_observation_that_does_not_fit_is_refused(y, project, says, method):
    with pytest.raises(InputError, match=says):
        drawn(method(correlated(EDM), y, project, EDM), EDM, n=4)


@each_method
@pytest.mark.parametrize("dtype", [torch.int64, torch.float64, torch.float16])
def test_an_observation_may_have_any_type(dtype, method):
    x = drawn(method(correlated(EDM), (3 * FIRST).to(dtype), first, EDM), EDM, n=2, steps=3)
    assert x.dtype == torch.float32 and x[:, 0].tolist() == pytest.approx([3, 3])


@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_rounding_in_an_observation_is_forgiven_at_any_size_but_an_error_is_not(size):
    def along(x):
        return (x @ direction)[:, None] * direction

    direction = torch.tensor([0.28, 0.96])
    x, t, model = torch.zeros(1, 2), torch.ones(1), correlated(EDM)
    for y in (size * direction, (size * direction).bfloat16()):
        close(replacement(model, y, along, EDM)(x, t), size * direction, rtol=0.01)
    close(replacement(model, size * torch.tensor([1, 1e-5]), first, EDM)(x, t)[0, 0], size)
    with pytest.raises(InputError, match="is not y"):
        replacement(model, (size * torch.tensor([0.32, 0.96])).bfloat16(), along, EDM)(x, t)


@pytest.mark.parametrize("spread", [0, -1, math.nan])
def test_the_spread_is_positive(spread):
    with pytest.raises(InputError, match="spread"):
        posterior_guidance(correlated(EDM), FIRST, first, EDM, spread=spread)


@each_method
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_a_model_and_mask_made_in_any_mode_work_in_that_mode(mode, method):
    def result():
        torch.manual_seed(1)
        model, mask = EDMPreconditioner(MLP(width=16)), torch.tensor([True, False])
        wrapper = method(model, torch.tensor([1.0, 0]), lambda x: x * mask, EDM)
        return wrapper(torch.ones(3, 2), torch.ones(3)), drawn(wrapper, EDM, n=3, steps=3)

    usual = result()
    with mode():
        found = result()
    close(torch.cat(found), torch.cat(usual).detach())


@each_method
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name, kind", [("VE", "x0"), ("DDPM linear", "epsilon"), ("flow", "v")])
def test_half_precision_ends_where_single_does(name, kind, dtype, method):
    path, times = PATHS[name], PATHS[name].timesteps(15)
    wrapper = method(correlated(path, kind), FIRST.to(dtype), first, path, kind)
    start = path.init_latents([2], times[:1].expand(16)).to(dtype)
    half, single = (
        sample(wrapper, path, x, times, prediction_type=kind) for x in (start, start.float())
    )
    assert half.dtype == dtype
    close(half.float(), single, atol=40 * torch.finfo(dtype).eps)


@each_method
def test_guidance_and_inpainting_stack_in_either_order(method):
    """Each item has its own mask and observation. The model is linear, so the orders agree."""
    masks = torch.tensor([[1.0, 0], [0, 1], [1, 0]])
    y, condition, exact = masks * torch.randn(3, 2), torch.randn(3, 2), correlated(EDM)

    def model(x, t, condition):  # of the pair, moved to have this mean
        return condition + exact(x - condition, t)

    def inpaint(model):
        return method(model, y, lambda x: x * masks, EDM)

    options = {"n": 3, "steps": 5, "seeds": range(3)}
    wanted = drawn(inpaint(model), EDM, condition=3 * condition, **options)
    for stack in (inpaint(classifier_free(model, 3)), classifier_free(inpaint(model), 3)):
        close(drawn(stack, EDM, condition=condition, **options), wanted, atol=1e-3)
    close(wanted * masks, y, atol=1e-6)


def test_posterior_guidance_sees_through_a_classifier():
    """The classifier's gradient turns independent normals into the correlated pair."""

    def log_ratio(x, t, condition):
        precision = (COVARIANCE.float() + t[0] ** 2 * torch.eye(2)).inverse()
        return ((x**2).sum(dim=1) / (1 + t**2) - (x @ precision * x).sum(dim=1)) / 2

    def independent(x, t, condition=None):
        return x / (1 + t[:, None] ** 2)

    models = classifier_guided(independent, log_ratio, EDM, 1), correlated(EDM)
    x, t = torch.randn(4, 2), torch.full([4], 1.5)
    close(*(posterior_guidance(model, FIRST, first, EDM)(x, t) for model in models), atol=1e-5)


def test_posterior_guidance_needs_a_gradient_and_gives_none():
    inner = posterior_guidance(correlated(EDM), FIRST, first, EDM)
    for model, says in ((inner, "outermost"), (torch.no_grad()(correlated(EDM)), "no gradient")):
        with pytest.raises(InputError, match=says):
            drawn(posterior_guidance(model, FIRST, first, EDM), EDM, n=2)


@each_method
def test_the_condition_and_further_arguments_reach_the_model(method):
    def model(x, t, condition, *, offset):
        return 0 * x + condition[:, None] + offset

    wrapper = method(model, FIRST, first, EDM)
    close(wrapper(torch.ones(2, 2), torch.ones(2), torch.arange(2), offset=5), [1, 5, 1, 6])
    wrapper = method(partial(model, condition=torch.arange(2), offset=5), FIRST, first, EDM)
    close(wrapper(torch.ones(2, 2), torch.ones(2)), [1, 5, 1, 6])


def test_the_scripts_denoiser_is_that_of_the_correlated_pair():
    x, t = torch.randn(4, 2).double(), torch.tensor([0.1, 0.7, 3, 20]).double()
    close(correlated_denoiser(x, t), correlated(EDM)(x, t))
    close(gaussian_posterior(0.6, -2), [-1.2, 0.64])


def test_the_mixture_posterior_is_a_slice_of_the_density():
    grid = torch.linspace(-4, 4, 801)
    joint = log_density(five_blobs(), torch.stack([torch.full_like(grid, 1.25), grid], 1)).exp()
    found = log_density(mixture_posterior(five_blobs(), 1.25), grid[:, None]).exp()
    close(found, joint / joint.sum() / 0.01, atol=1e-4)


@given(st.integers(4, 13))
def test_block_average_is_a_projection(size):
    project, (x, y) = block_average, torch.randn(2, 1, 1, size, size)
    close(project(project(x)), project(x), atol=1e-6)
    close((project(x) * y).sum(), (x * project(y)).sum(), atol=1e-4)


def test_block_average_by_hand():
    ramp = torch.arange(6.0).expand(1, 1, 6, 6)
    close(block_average(ramp), [1.5, 1.5, 1.5, 1.5, 4.5, 4.5] * 6)


def gaussian_classes(stage):
    """The exact model of classes N(picture, I / 4)."""

    def answer(x, t, labels):
        mean = stage.pictures[10 if labels is None else labels]
        return mean + (x - mean) / (1 + 4 * t**2)

    stage.model.forward = stage.oracle(answer)
    return stage.model.forward


def test_the_report_of_the_posteriors(stage):
    gaussian_classes(stage)
    report = stage.run("inverse_problems", [], "--steps", 30, "--samples", 3600)
    close(report["correlated, y = 1: mean, variance"], [0.8, 0.36])
    grid = torch.linspace(-4, 4, 801)
    law = log_density(five_blobs(), torch.stack([0 * grid + 1.25, grid], 1)).softmax(dim=0)
    moments = [law @ grid, law @ (grid - law @ grid) ** 2]
    close(report["five blobs, y = 1.25: mean, variance"], moments, atol=1e-4)
    close(report["  guidance, correlated"], [0.8, 0.36], atol=0.09)
    close(report["  replacement, correlated"], [0.51, 0.54], atol=0.09)  # as the notes say
    for name in ("replacement", "guidance"):
        assert 0 < report[f"  {name}, five blobs"][0] < 0.6  # where the exact mean is -0.2
    drawn_first = plots.curves.call_args_list[0].args[1]
    for name, gap in (("exact", 1e-4), ("guidance", 0.2)):
        x, density = drawn_first[name]
        close(density, torch.distributions.Normal(0.8, 0.6).log_prob(x).exp(), atol=gap)
        close(torch.trapezoid(density, x), 1, atol=0.01)
    claim = stage.claims["its bias in the mean"]
    close(
        [claim.value, claim.most], [abs(report["  guidance, correlated"][0] - 0.8), 0.15], atol=1e-6
    )


def test_the_worked_state_by_hand(stage):
    """At sigma = 1, J keeps 9/14 along the diagonal and 1/6 across it, and rho^2 is 1/2."""
    gaussian_classes(stage)
    report = stage.run("inverse_problems", [], "--steps", 2, "--samples", 2)
    assert report["P x"] == report["P P x"] == [0.5, 0.5, 2.5, 2.5]
    share = 0.1 * math.exp(-0.5) / math.sqrt(2 * math.pi)
    close(report["pairs kept, of 100,000"], 100_000 * share, rtol=0.1)
    assert (report["the model's estimate"], report["the corrected model's"]) == ([0, 0], [1, 1])
    assert report["the estimate, replaced"] == [1, 0]
    close([*report["J, first row"], *report["J, second row"]], [17 / 42, 5 / 21, 5 / 21, 17 / 42])
    close(report["the estimate, guided"], [1, 10 / 21])
    close(report["the best estimate of x_2"], 0.8 / 1.36)
    close(report["its weight after"], mixture_posterior(five_blobs(), 1.25).weights)


@pytest.mark.parametrize(
    "right, wrong, check",
    [
        ("1 - correlation**2", "1 - correlation", "their mean and variance"),
        ("return -gradient", "return gradient", "the pull"),
    ],
)
def test_a_planted_fault_misses_its_check(right, wrong, check, stage, tmp_path):
    gaussian_classes(stage)
    source = (ROOT / "lecture_5/inverse_problems.py").read_text(encoding="utf-8")
    (tmp_path / "copy.py").write_text(source.replace(right, wrong), encoding="utf-8")
    with pytest.raises(SystemExit, match=check):
        run_here(tmp_path / "copy.py", tmp_path, "--steps", 2, "--samples", 2)


def test_a_completion_keeps_what_was_observed_and_takes_the_rest_from_the_model(stage):
    stage.model.forward = model = stage.oracle(lambda x, t, labels: 0 * x + 0.25)
    report = stage.run("inverse_problems", [], "--steps", 3, "--samples", 2)
    truth = stage.sheets["truth"]
    top, hidden = truth[:, :, :4], truth[:, :, 4:]
    blocks = truth.view(10, 2, 4, 2, 4).mean(dim=(2, 4), keepdim=True).expand(10, 2, 4, 2, 4)
    close(stage.sheets["inpainting\nobserved"], torch.cat([top, 0 * hidden], dim=2))
    close(stage.sheets["4 x enlarging\nobserved"], blocks, atol=1e-6)
    for name in ("replacement", "guidance", "guidance, no label"):
        wanted = torch.cat([top, 0 * hidden + 0.25], dim=2)
        close(stage.sheets[f"inpainting\n{name}"], wanted, atol=1e-6)
        error = ((hidden - 0.25).square().sum() / 640).sqrt()
        close(report[f"RMS error, inpainting by {name}"], error, rtol=1e-5)
        close(stage.sheets[f"4 x enlarging\n{name}"], blocks, atol=1e-6)
    told = [call.condition.tolist() for call in model.calls[:18]]  # 6 rows of 3 steps
    assert told == ([list(range(10))] * 6 + [[10] * 10] * 3) * 2


def test_guidance_of_images_takes_a_pixels_deviation_to_be_four_tenths():
    """The model's two pixels are both x_1 + x_2. At sigma = 2, sigma^2 / rho^2 = 1 + 4 / 0.16."""

    def model(x, t, condition=None):
        return x.sum(dim=1, keepdim=True).expand(-1, 2)

    guided = IMAGE_METHODS["guidance"](model, FIRST, first, EDM)
    close(guided(torch.zeros(1, 2), torch.full([1], 2.0)), [1, 26], rtol=1e-5)


def test_completions_and_edits_are_clipped_to_the_images_range(stage):
    stage.model.forward = stage.oracle(lambda x, t, labels: 0 * x + 3)
    stage.run("inverse_problems", [], "--steps", 2, "--samples", 2)
    close(stage.sheets["inpainting\nguidance"][:, :, 4:], [1] * 10 * 32)
    for name in ("inverted, same label", "inverted, new label", "noised, new label"):
        close(stage.sheets[name], [1] * 10 * 64)


def test_editing_goes_up_with_the_old_label_and_down_with_the_new(stage):
    stage.use_model(data="mine")
    labels = torch.tensor([9, 2, 4])[torch.arange(10) % 3]  # three images are repeated to ten
    stage.pictures /= 5  # so that no guided estimate is clipped
    stage.data = ImageSet(torch.rand(3, 1, 8, 8) / 2, labels[:3], stage.model.settings.classes)
    model, images = gaussian_classes(stage), stage.data.images[torch.arange(10) % 3]
    report = stage.run("inverse_problems", [], "--steps", 40, "--samples", 2)
    calls, new = model.calls[6 * 40 :], (labels + 1) % 10
    up, back, guided = calls[:39], calls[39:79], calls[79:]
    levels = [call.t[0] for call in back]
    close([levels[0], levels[-1]], [3, 0.06])
    close([call.t[0] for call in up], levels[:0:-1])
    assert all(torch.equal(call.condition, labels) for call in up + back)
    noised = guided[len(guided) // 2].x[:10]
    stage.assert_standard((noised - images) / 3)
    # The flow keeps (x - picture) / sqrt(1/4 + sigma^2), to within DDIM's error. Guidance at the
    # scale 3 moves the picture three times as far from that of "any".
    kept, old = 0.5 / math.hypot(0.5, 3), stage.pictures[labels]
    picture = 3 * stage.pictures[new] - 2 * stage.pictures[10]
    exact = {
        "inverted, same label": images,
        "inverted, new label": images + (1 - kept) * (picture - old),
        "noised, new label": picture + kept * (noised - picture),
    }
    close(stage.sheets["image"], images)
    for name, wanted in exact.items():
        close(stage.sheets[name], wanted.clamp(-1, 1), atol=0.1)
        change = (stage.sheets[name] - images).square().mean().sqrt()
        close(report[f"RMS change, {name}"], change, rtol=1e-5)


def test_a_colour_model_without_classes_is_edited_under_its_one_label(stage):
    stage.use_model(data="mine", classes=(), channels=3)
    stage.data = ImageSet(torch.rand(12, 3, 8, 8), None, ())
    model = gaussian_classes(stage)
    stage.run("inverse_problems", [], "--steps", 2, "--samples", 2)
    close(stage.sheets["image"], stage.data.images[:10])
    assert not torch.cat([c.condition for c in model.calls if c.condition is not None]).any()


def test_the_seed_decides_the_samples(stage):
    gaussian_classes(stage)
    reports = []
    for stage.seed in (1, 1, 2):
        reports.append(stage.run("inverse_problems", [], "--steps", 2, "--samples", 5))
    for name in ("  guidance, correlated", "RMS change, noised, new label"):
        assert reports[0][name] == reports[1][name] != reports[2][name]


def test_guidance_finds_the_posterior_of_a_trained_prior():
    path = EDMNoiseScheduler(sigma_min=0.02, sigma_max=10, sigma_data=1, P_mean=0)
    trainer = Trainer(EDMPreconditioner(MLP(width=32), 1), 5e-3, torch.initial_seed())
    loss, root = MSEDSMLoss(trainer.network, path), torch.linalg.cholesky(COVARIANCE.float())
    model = trainer.fit(lambda: loss(torch.randn(512, 2) @ root.T), 300, quiet=True)
    guided, replaced = (
        drawn(method(model, FIRST, first, path), path)[:, 1]
        for method in (posterior_guidance, replacement)
    )
    close([guided.mean(), guided.var()], [0.8, 0.36], atol=0.12)  # untrained, the mean is 0
    assert replaced.mean() < 0.65
