"""Consistency distillation: what the student is asked, and how it is then judged."""

import math
from unittest import mock

import pytest
import torch
from helpers import close
from hypothesis import given
from hypothesis import strategies as st

from cis6270.data import TOY_CLASSES, ImageSet
from lecture_4.image_diffusion import GaussianDenoiser
from lecture_5.distillation import (
    Student,
    consistency_loss,
    distil,
    gaussian_flow_map,
    head_start,
    load_model,
    solve_flow,
)

NEXT_LEVEL = {80: 5, 5: 2, 2: 0.85, 0.85: 0.25, 0.25: 0}
CLAIM = "student / teacher at 1, above the floor"


def flow_map(x, t, condition=None):
    """Of N(0, 1/4)."""
    return x / (1 + 4 * t.view(-1, 1) ** 2).sqrt()


def level(call):
    assert (call.t == call.t[0]).all() and call.t.shape == (len(call.x),)
    return round(call.t[0].item(), 4)


def one_batch(stage, trainer, batch_loss, answer):
    """A batch's loss, the student's call that is trained, and its other calls."""
    student = stage.oracle(answer)
    (loss,) = stage.losses(trainer, batch_loss, student, 1)
    (trained,) = [call for call in student.calls if call.tracked]
    return loss, trained, [call for call in student.calls if not call.tracked]


def off_by(stage, gaps):
    """A model whose images miss their class's picture by a gap that tells the level."""

    def answer(x, t, labels):
        return stage.pictures[labels] + gaps.get(round(t.max().item(), 4), 0.01)

    return stage.oracle(answer)


def untouched(stage):
    """A fit of the image student that leaves it as it is, beside a teacher that is not perfect."""

    def fit(trainer, batch_loss):
        stage.model.forward = off_by(stage, {})
        return trainer.model

    return fit


def judged(stage, gap_at_one, *flags):
    """The report, with distances of 50 and 30 for the teacher and 15 for two of the student."""
    student = off_by(stage, {5: gap_at_one, 0.85: 0.05})

    def fit(trainer, batch_loss):
        stage.model.forward, trainer.model.forward = off_by(stage, {5: 0.4, 0.85: 0.2}), student
        return trainer.model

    return stage.run("distillation", [stage.giving(flow_map), fit], *flags), student


@pytest.mark.parametrize("x, sigma, end", [(1, 2, 0.242536), (-2.6, 1.2, -1)])
def test_the_flow_ends_where_the_map_says(x, sigma, end):
    close([solve_flow(x, sigma), gaussian_flow_map(x, sigma, 0.5)], [end, end], atol=1e-4)


@given(st.floats(0, 10))
def test_the_loss_is_pseudo_huber(gap):
    target = torch.randn(3, 2, 2).double()
    close(consistency_loss(target + gap, target), math.hypot(gap, 0.01) - 0.01)


def test_the_target_is_one_heun_step_down_the_grid(stage):
    def slope(sigma):  # dx / dsigma, over x
        return sigma / (0.25 + sigma**2)

    def fit(trainer, batch_loss):
        seen = {}
        for _ in range(60):
            loss, trained, others = one_batch(stage, trainer, batch_loss, lambda x, t, _: x)
            now = level(trained)
            to, step = NEXT_LEVEL[now], NEXT_LEVEL[now] - now
            seen.setdefault(now, []).append(trained.x / math.hypot(0.5, now))
            euler = 1 + step * slope(now)
            ratio = 1 + step * (slope(now) + slope(to) * euler) / 2 if to else euler
            assert [level(call) for call in others] == ([to] if to else [])
            gaps = (1 - ratio) * trained.x
            close(loss, ((gaps**2 + 1e-4).sqrt() - 0.01).mean(), rtol=1e-4)
        assert seen.keys() == NEXT_LEVEL.keys()
        for states in seen.values():
            stage.assert_standard(torch.cat(states))
        return flow_map

    stage.run("distillation", [fit, untouched(stage)], "--steps", 9, "--samples", 2)


def test_an_exact_image_student_has_no_loss(stage):
    """Each class is one picture, so (x - picture) / sigma is constant along a path."""

    def constant_on_paths(x, t, labels):
        return stage.pictures[labels] + 0.05 * (x - stage.pictures[labels]) / t

    def fit(trainer, batch_loss):
        assert trainer.model is not stage.model
        for ours, theirs in zip(trainer.model.parameters(), stage.model.parameters(), strict=True):
            assert torch.equal(ours, theirs) and ours.requires_grad and not theirs.requires_grad
        seen = set()
        for _ in range(40):
            stage.model.forward.calls.clear()
            loss, trained, others = one_batch(stage, trainer, batch_loss, constant_on_paths)
            for call in others + stage.model.forward.calls:
                assert torch.equal(call.condition, trained.condition)
            noise = (trained.x - stage.pictures[trained.condition]) / level(trained)
            stage.assert_standard(noise[trained.condition < 10])
            assert loss < 1e-5 if others else 0.03 < loss < 0.06  # the last target is the picture
            seen.add(level(trained))
        assert seen == {5, 2, 0.85, 0.25}
        return untouched(stage)(trainer, batch_loss)

    stage.run("distillation", [stage.giving(flow_map), fit], "--steps", 9, "--samples", 2)


@pytest.mark.parametrize("sign", [1, -1])
def test_student_and_teacher_are_clipped_to_the_images_range(sign, stage):
    def fit(trainer, batch_loss):
        stage.model.forward = stage.oracle(lambda x, t, _: 0 * x - 3 * sign)
        student = stage.oracle(lambda x, t, _: 0 * x + 5 * sign)
        losses = stage.losses(trainer, batch_loss, student, 25)
        close(losses.unique(), [0, 1.99], atol=1e-3)  # against itself, or the teacher's image
        return trainer.model

    stage.run("distillation", [stage.giving(flow_map), fit], "--steps", 9, "--samples", 2)
    assert {x.unique().item() for x in stage.scored[:-1]} == {-1, 1}


def test_the_gaussian_student_is_held_to_the_exact_map(stage):
    def run(error):
        student = stage.giving(lambda x, t: flow_map(x, t) + error * (x - 0.5))
        return stage.run("distillation", [student, untouched(stage)], "--samples", 2)

    report = run(0.02)
    close(report["f(1, 2): learned, exact"], [0.252536, 0.242536], rtol=1e-5)
    close(report["largest error for |x| < 2"], 0.05, rtol=1e-4)  # at x = -2
    with pytest.raises(SystemExit, match="largest error"):
        run(0.05)


def test_each_distance_is_of_its_own_images(stage):
    stage.seed = 7
    report, student = judged(stage, 0.08, "--samples", 203, "--steps", 1201)
    close(report["distance, teacher at 1, 2, 7"], [50, 30, 11], rtol=1e-4)
    close(report["distance, student at 1, 2"], [18, 15], rtol=1e-4)
    close(report["distance, real images"], 10)
    close(report[CLAIM], 0.2, rtol=1e-4)
    assert {len(images) for images in stage.scored} == {203}
    assert [len(model.all("t")) for model in (student, stage.model.forward)] == [3 * 203, 10 * 203]
    assert [(t.seed, t.steps) for t in stage.trainers] == [(7, 1201)] * 2


def test_the_students_second_step_has_fresh_noise_and_the_teachers_keeps_its_own(stage):
    _, student = judged(stage, 0.08, "--samples", 50)
    pictures = stage.pictures[torch.arange(50) % 10]
    for model, gap, correlation in ((student, 0.08, 0), (stage.model.forward, 0.4, 1)):
        assert [level(call) for call in model.calls[:3]] == [5, 5, 0.85]
        first = (model.calls[1].x - pictures) / 5
        second = (model.calls[2].x - pictures - gap) / 0.85
        stage.assert_standard(first)
        stage.assert_standard(second + correlation * gap / 5)  # kept noise bears the model's gap
        close((first * second).mean(), correlation, atol=0.1)


@pytest.mark.parametrize("plain", [False, True])
def test_every_row_of_the_sheet_has_one_head_start(plain, stage):
    stage.use_model(plain=plain)
    _, student = judged(stage, 0.08, "--samples", 50)
    calls = stage.model.forward.calls + student.calls
    assert [level(call) for call in calls[3:10]] == [5, 2, 2, 0.85, 0.85, 0.25, 0.25]
    starts = [call.x for call in calls if level(call) == 5]
    assert len(starts) == 5 and all(torch.equal(x, starts[0]) for x in starts)
    gaps = {"teacher, 1": 0.4, "teacher, 2": 0.2, "teacher, 7": 0.01}
    for row, gap in (gaps | {"student, 1": 0.08, "student, 2": 0.05}).items():
        close(stage.sheets[row], stage.pictures[:10] + gap, atol=1e-4)
    saved = load_model(stage.out / "model.pt").gaussian
    close(saved.means[:10], stage.pictures[:10].flatten(1), atol=1e-5)


def test_the_head_start_has_the_mean_and_covariance_of_its_class_with_noise():
    mixing, labels = torch.tensor([[6.0, 3, 0], [0, 4, -5], [0, 0, 2]]), torch.arange(40_000) % 2
    points = torch.where(labels[:, None] == 1, torch.randn(40_000, 3) @ mixing + 7, 0)
    fitted = GaussianDenoiser(D=3, classes=2)
    fitted.fit(points, labels)
    x = head_start(fitted, labels, (3,))
    for label, mean, covariance in ((0, 0, 0), (1, 7, mixing.T @ mixing)):
        close(x[labels == label].mean(dim=0), [mean] * 3, atol=0.3)
        close(x[labels == label].T.cov(), covariance + 25 * torch.eye(3), atol=3)


def test_no_step_is_replayed_since_its_level_changes():
    trainer = mock.Mock(replay=True)
    distil(mock.Mock(), None, trainer, None)
    assert trainer.replay is False


def test_a_student_that_gains_too_little_fails_the_run(stage):
    with pytest.raises(SystemExit, match=CLAIM):
        judged(stage, 0.11, "--samples", 200)


@pytest.mark.parametrize("why", ["few samples", "other data"])
def test_the_claim_is_made_only_of_the_toy_images_and_enough_samples(why, stage):
    stage.use_model(data="mine" if why == "other data" else None)
    report, _ = judged(stage, 0.11, "--samples", 199 if why == "few samples" else 200)
    close(report[CLAIM], 0.275, rtol=1e-4)


def test_there_are_no_levels_for_a_third_evaluation(stage):
    with pytest.raises(ValueError, match="not for 3"):
        Student(stage.model.settings, stage.model).draw([0, 1], steps=3)


def test_the_gaussian_student_trains_on_the_device(stage):
    assert stage.device_of_first_loss("distillation") == "meta"


def test_a_trained_student_learns_the_gaussians_map(stage):
    fits = [stage.really(400), untouched(stage)]
    report = stage.run("distillation", fits, "--steps", 400, "--samples", 2)
    assert report["largest error for |x| < 2"] < 0.1  # the teacher's own jump errs by 0.37


def test_a_trained_student_draws_in_one_step_what_its_teacher_averages(stage):
    """Every image is a flat 0.3 or a flat -0.3. The teacher's one step falls far short of both."""
    signs = torch.tensor([0.3, -0.3]).repeat(300).view(-1, 1, 1, 1)
    stage.data = ImageSet(signs.expand(-1, 1, 8, 8), torch.arange(600) // 60, TOY_CLASSES)

    def teacher(x, t, labels):
        return 0.3 * (0.3 * x.sum(dim=(2, 3), keepdim=True) / t**2).tanh().expand_as(x)

    def fit(trainer, batch_loss):
        del trainer.model.forward, trainer.ema.model.forward  # so that its own network answers
        trainer.schedule.base_lrs = [1e-2] * len(trainer.schedule.base_lrs)  # it is untrained
        return stage.really(300)(trainer, batch_loss)

    stage.model.forward = stage.oracle(teacher)
    stage.run("distillation", [stage.giving(flow_map), fit], "--steps", 200, "--samples", 100)
    teachers, students = stage.scored[0], stage.scored[3]
    gaps = [(x.abs() - 0.3).abs().mean() for x in (teachers, students)]
    assert gaps[0] > 0.15 and gaps[1] < 0.1 and 0.2 < (students > 0).float().mean() < 0.8


def test_the_small_demonstrations_by_hand(stage):
    report = stage.run("distillation", [stage.giving(flow_map), untouched(stage)], "--samples", 2)
    close(report["the denoiser's guess"], 1 / 17)
    # Heun's step from 2 to 0.85 has the slopes 0.470588 and 0.401028, and ends at 0.498821.
    target = 0.498821 * 0.5 / math.hypot(0.5, 0.85)
    close(report["the target, and the true end"], [target, 17**-0.5], rtol=1e-5)
    assert report["loss of the denoiser"][-1] < 1e-6 < min(report["loss of the true map"])
    close(report["loss"], [5e-7, 4.9876e-5, 0.090499, 0.99005], rtol=1e-4)
    close(report["spread: flow map, denoiser"], [0.5, 0.85 * 0.25 / 0.9725], rtol=0.035)
