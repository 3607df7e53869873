"""The image model's Gaussian guess, its loss, and the flags that change how it trains."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, close, record, run_here
from hypothesis import given
from hypothesis import strategies as st
from plain_image_unet import plain_unet

from cis6270.console import InputError
from cis6270.data import ImageSet, save_images, toy_dataset
from lecture_3.dsm_loss import MSEDSMLoss
from lecture_3.sampling import generate
from lecture_4 import image_diffusion as img
from lecture_4.image_diffusion import GaussianDenoiser, ImageModel, Settings, load_model

run = partial(run_here, "lecture_4/image_diffusion.py")
TINY = "--samples", 2, "--size", 8, "--width", 8
CPU = torch.device("cpu")


@given(st.integers(0, 99), st.floats(0.05, 50), st.sampled_from([2, 4, 6]))
def test_the_gaussian_is_the_posterior_mean_of_each_class(seed, sigma, K):
    """The points lie in K of their 6 dimensions, so a basis of K loses nothing."""
    draws = np.random.default_rng(seed)
    span, labels = draws.normal(size=(K, 6)), np.arange(90) % 3
    shapes, centres = draws.normal(size=(3, K, K)), draws.normal(size=(3, K))
    inside = np.einsum("nk,nkj->nj", draws.normal(size=(90, K)), shapes[labels]) + centres[labels]
    points, x = inside @ span + 5, draws.normal(size=(3, 6)) * sigma
    gaussian = GaussianDenoiser(6, classes=2, K=K).double()
    gaussian.fit(torch.tensor(points).view(90, 1, 2, 3), torch.tensor(labels))
    found = gaussian(torch.tensor(x), torch.full([3], sigma).double(), torch.arange(3))
    for label in range(3):
        mean, S = points[labels == label].mean(0), np.cov(points[labels == label].T, bias=True)
        want = mean + S @ np.linalg.solve(S + sigma**2 * np.eye(6), x[label] - mean)
        close(found[label], want, atol=1e-4)


def test_a_class_of_one_image_or_of_none_gives_a_finite_guess():
    gaussian = GaussianDenoiser(4, classes=2)
    gaussian.fit(torch.full([4, 1, 2, 2], 0.5), torch.zeros(4, dtype=torch.long))
    guess = gaussian(torch.randn(2, 1, 2, 2), torch.tensor([0.01, 1]), torch.tensor([0, 1]))
    close(guess, [0.5] * 4 + [0] * 4)


def scrambled_model():
    model = ImageModel(Settings(size=8, width=8)).double()
    images, labels = toy_dataset(220, 8)
    model.gaussian.fit(images.double(), torch.where(torch.arange(220) < 200, labels, 10))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model


def test_the_model_is_the_formula_of_the_notes_and_clips_once_it_is_trained():
    model, sigma = scrambled_model(), torch.tensor([0.2, 3.0]).double()
    x, labels, s = torch.randn(2, 1, 8, 8).double(), torch.tensor([4, 10]), sigma.view(2, 1, 1, 1)
    g, v = model.gaussian(x, sigma, labels), s**2 + 0.16
    inputs = torch.cat([x / v.sqrt(), g], dim=1)
    F = plain_unet(model.model.state_dict(), inputs, sigma.log() / 4, labels)[:, :1]
    want = g + 0.16 / v * (x - g) + 0.4 * s / v.sqrt() * F
    assert want.abs().max() > 1.1
    close(model(x, sigma, labels), want, atol=1e-6)
    close(model.eval()(x, sigma, labels), want.clamp(-1, 1), atol=1e-6)
    close(model(x, sigma)[1], want[1].clamp(-1, 1), atol=1e-6)  # no label means "any"


def test_lecture_3s_loss_and_sampler_take_the_model_and_other_shapes_are_refused():
    model = ImageModel(Settings(size=8, width=8))
    assert MSEDSMLoss(model, img.SCHEDULER)(torch.zeros(2, 1, 8, 8)).requires_grad
    assert generate(model.eval(), img.SCHEDULER, (2, 1, 8, 8), 2).abs().max() <= 1
    with pytest.raises(ValueError, match=r"shape \(1, 8, 8\), not \(1, 4, 16\)"):
        model(torch.zeros(2, 1, 4, 16), torch.ones(2))


@given(st.lists(st.sampled_from([-1, -1, -0.6, 0.1, 0.7, 1]), min_size=1, max_size=8))
def test_the_best_answer_under_the_clipped_error_clips_to_the_mean(pixels):
    answers = torch.linspace(-2, 2, 4001).double()[:, None]
    losses = img.clipped_error(answers, torch.tensor([pixels]).double()).square().mean(dim=1)
    close(answers[losses.argmin()].clamp(-1, 1), np.mean(pixels), atol=1e-3)


def test_a_grey_pixel_answered_past_black_is_still_pulled_back():
    answer = torch.tensor([-1.5, -1.5, 1.5, 1.5], requires_grad=True)
    img.clipped_error(answer, torch.tensor([-1, 0.5, 1, -1])).square().sum().backward()
    close(answer.grad, [0, -4, 0, 5])


def test_the_loss_by_hand_and_that_a_perfect_answer_has_a_gradient_of_zero():
    x0_hat = torch.tensor([[0.3, -0.3], [0.0, 0.0]]).view(2, 1, 1, 2).requires_grad_()
    loss = img.pixel_loss(x0_hat, torch.zeros(2, 1, 1, 2), torch.tensor([4.0, 9.0]))
    close(loss, (np.sqrt(4 * 0.09 + 1e-4) + 0.01) / 2, rtol=1e-5)
    loss.backward()
    close(x0_hat.grad, [0.5, -0.5, 0, 0], atol=1e-3)


def test_on_one_pixel_the_root_prefers_the_median():
    x0, answers = torch.tensor([0, 0, 0.9]).view(3, 1, 1, 1), torch.linspace(-0.5, 1, 151)
    losses = [img.pixel_loss(answer.expand_as(x0), x0, torch.ones(3)) for answer in answers]
    close(answers[torch.stack(losses).argmin()], 0, atol=0.011)


def test_each_image_is_noised_to_the_level_that_the_model_is_told_and_weighed_by_it():
    seen = {}

    def model(x, sigma, labels):
        seen.update(x=x, sigma=sigma, labels=labels)
        return torch.full_like(x, 0.7)

    loss = img.image_loss(model, torch.full([500, 1, 20, 20], 0.5), labels := torch.arange(500))
    sigma = seen["sigma"]
    close((seen["x"] - 0.5).square().mean(dim=(1, 2, 3)).sqrt(), sigma, rtol=0.2)
    close([sigma.log().mean(), sigma.log().std()], [0.2, 1.2], atol=0.2)
    close(loss, (0.04 * (1 / sigma**2 + 1 / 0.64) + 1e-4).sqrt().mean(), rtol=1e-4)
    assert seen["labels"] is labels


def test_flips_mirror_half_of_the_images_left_to_right_and_reach_the_gaussian():
    image = torch.zeros(1, 1, 8, 8)
    image[0, 0, 0, 0] = 1
    data = ImageSet(image, None, ())
    for flips, left in ((False, 1), (True, 0.5)):
        settings = Settings(size=8, width=8, classes=(), flips=flips, batch_size=4000)
        with mock.patch.object(img, "image_loss", lambda model, x0, labels: x0.mean(dim=0)):
            trainer, mean_of_a_batch = img.prepare(settings, data, CPU)
        for mean in (mean_of_a_batch(), trainer.ema.model.gaussian.means[0]):
            close(mean, [left] + [0] * 6 + [1 - left] + [0] * 56, atol=0.04)


def test_the_flags_reach_training_are_kept_on_resuming_and_cannot_be_changed(tmp_path):
    path, flags = tmp_path / "model.pt", ("--batch-size", 5, "--lr", 0.002, "--flips")
    run(tmp_path, "--steps", 2, *TINY, *flags)
    run(tmp_path, "--steps", 3, "--samples", 2, "--resume", path)
    run(tmp_path / "whole", "--steps", 3, *TINY, *flags)
    run(tmp_path / "larger", "--steps", 1, *TINY, *flags[2:])
    saved, whole, larger = (torch.load(tmp_path / f / "model.pt") for f in ("", "whole", "larger"))
    assert saved["losses"].equal(whole["losses"]) and saved["losses"][0] != larger["losses"][0]
    close([group["lr"] for group in saved["optimizer"]["param_groups"]], [0.002 * 4 / 20] * 2)
    config = record(tmp_path)["config"]
    assert (config["batch_size"], config["lr"], config["flips"]) == (5, 0.002, True)
    with pytest.raises(InputError, match="lr is 0.002 there and 0.01 here"):
        run(tmp_path, "--steps", 4, "--lr", 0.01, "--resume", path)
    with pytest.raises(InputError, match="--batch-size would have no effect"):
        run(tmp_path, "--batch-size", 5, "--checkpoint", path)


def test_a_batch_too_large_for_memory_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="--batch-size 60000"):
        run(tmp_path, "--batch-size", 60000)


def test_a_plain_model_is_of_the_kind_that_a_checkpoint_without_the_setting_holds(tmp_path):
    run(tmp_path, "--steps", 1, *TINY, "--plain")
    new = load_model(tmp_path / "model.pt")
    stored = load_model(ROOT / "tests/course/stored/image_diffusion_1.pt")
    assert new.state_dict().keys() == stored.state_dict().keys() and stored.settings.plain
    assert new.scheduler == stored.scheduler != img.SCHEDULER


def test_after_a_few_steps_the_recipe_is_nearer_the_truth_than_the_plain_model(tmp_path):
    save_images(tmp_path / "x.npz", *toy_dataset(500, 12), Settings().classes)
    (clean, labels), errors = toy_dataset(100, 12, seed=7), []
    noisy = clean + torch.randn_like(clean)
    for flags in ([], ["--plain"]):
        run(tmp_path, "--steps", 30, *TINY, "--size", 12, "--data", tmp_path / "x.npz", *flags)
        estimate = load_model(tmp_path / "model.pt")(noisy, torch.ones(100), labels).clamp(-1, 1)
        errors.append((estimate - clean).square().mean())
    assert errors[0] < 0.7 * errors[1]
