"""Prompts: the two floors, the judge, and what reaches the network."""

import math

import pytest
import torch
from helpers import close, double, make_run, run_here
from hypothesis import given
from hypothesis import strategies as st

from cis6270.console import InputError
from lecture_3.exact_denoiser import Mixture, posterior_mean
from lecture_4 import text_conditioning as text
from lecture_4.conditional_unet import CrossAttention
from lecture_4.helpers import scenes

SCRIPT = "lecture_4/text_conditioning.py"


def test_the_floors_and_the_information():
    """Values of the course's planning notes, found there by two routes."""
    one = double([1.0])
    close(text.floor_with_order(one), 0.4)
    close(text.floor_with_order(one) + text.excess_without_order(one), 0.783031, atol=1e-6)
    close([text.information_by_denoising(), text.information_by_bayes()], [0.686536] * 2, atol=1e-6)


@pytest.mark.parametrize("sigma", [0.5, 2.0])
def test_the_blind_floor_is_the_mixtures_own_error(sigma):
    data = Mixture(double([0.5, 0.5]), double([[1, -1], [-1, 1]]), double([0.5, 0.5]))
    x0, level = data.sample(200_000), double([sigma])
    error = posterior_mean(data, x0 + sigma * torch.randn_like(x0), 1.0, sigma) - x0
    floor = text.floor_with_order(level) + text.excess_without_order(level)
    close(error.square().sum(dim=1).mean(), floor, rtol=0.015)


def test_a_prompt_as_it_is_typed():
    assert torch.equal(
        text.tokenise(["  Small RING,\tabove large cross. "]),
        text.tokenise(["small ring above large cross"]),
    )
    assert text.tokenise(["small ring", ""]).tolist() == [[2, 4, 0, 0, 0], [0] * 5]


@pytest.mark.parametrize("prompt, says", [("a ring", "no word 'a'"), ("ring " * 6, "not 6")])
def test_a_bad_prompt_is_refused_before_training(prompt, says, tmp_path):
    with pytest.raises(InputError, match=says):
        run_here(SCRIPT, tmp_path, "--prompt", prompt)
    assert not (tmp_path / "model.pt").exists()


def test_the_words_mean_what_they_say():
    ink = scenes.draw(["large ring above small ring", "large ring beside small ring"])[:, 0] + 1
    close(
        (ink[0, :16].sum() / ink[0, 16:].sum(), ink[1, :, :16].sum() / ink[1, :, 16:].sum()),
        [1.5] * 2,
        rtol=0.1,
    )


@given(st.sampled_from(scenes.PROMPTS), st.integers(0, 1000))
def test_the_judge_reads_a_slightly_noisy_drawing(prompt, seed):
    torch.manual_seed(seed)
    assert scenes.read(scenes.draw([prompt]) + 0.1 * torch.randn(1, 1, 32, 32)) == [prompt]


def test_the_judge_is_not_fooled():
    assert scenes.read(torch.stack([torch.randn(1, 32, 32), -torch.ones(1, 32, 32)])) == ["", ""]

    def exchanged(prompts):
        return scenes.draw([" ".join(w[3:] + w[2:3] + w[:2]) for w in map(str.split, prompts)])

    same_twice = [p for p in text.UNSEEN if p.split()[:2] == p.split()[3:]]
    share = text.share_right(exchanged, text.UNSEEN, len(text.UNSEEN))
    assert share == len(same_twice) / len(text.UNSEEN) < 0.2


def test_training_never_meets_a_held_out_prompt_and_keeps_pairs_together(tmp_path, monkeypatch):
    shown = []

    def loss(model, drawings, tokens):
        shown.extend(zip(scenes.read(drawings), tokens, strict=True))
        return sum(weight.sum() for weight in model.parameters()) * 0

    monkeypatch.setattr(text, "image_loss", loss)
    text.train_on_prompts(make_run(tmp_path, "--steps 20"))
    kept = [(prompt, tokens) for prompt, tokens in shown if tokens.any()]
    assert {prompt for prompt, _ in shown} == set(text.SEEN) and 0.86 < len(kept) / 960 < 0.94
    assert all(torch.equal(text.tokenise([prompt])[0], tokens) for prompt, tokens in kept)
    assert {word for p in text.SEEN for word in p.split()} == set(scenes.WORDS)


def test_order_reaches_the_output_only_through_the_positions():
    model = text.PromptModel().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.05 * torch.randn_like(weight)
    tokens = text.tokenise(["small ring above large cross", "large cross above small ring"])
    x, sigma = torch.randn(1, 1, 32, 32).expand(2, -1, -1, -1), torch.ones(2)
    assert model(x, sigma, tokens).diff(dim=0).abs().max() > 0.01
    next(m for m in model.modules() if isinstance(m, text.PromptEncoder)).position.zero_()
    assert model(x, sigma, tokens).diff(dim=0).abs().max() < 1e-4


def test_guidance_pushes_away_from_the_empty_prompt(monkeypatch):
    def answer(self, x, t, condition):
        return torch.where(condition.any(dim=1), 0.3, 0.1).view(-1, 1, 1, 1).expand_as(x)

    monkeypatch.setattr(text.PromptModel, "forward", answer)
    close(
        text.PromptModel().draw(["small ring", ""], guidance=3)[:, 0, 0, 0], [0.7, 0.1], rtol=1e-5
    )


def test_the_maps_are_the_weights_that_the_layer_uses():
    layer = CrossAttention(3, 3, heads=1, head_size=3).requires_grad_(False)
    (
        layer.value.weight.copy_(torch.eye(3)),
        layer.out.weight.copy_(torch.eye(3)),
        layer.out.bias.zero_(),
    )
    rows, words, present = (
        torch.randn(1, 8, 3),
        torch.eye(3)[None],
        torch.tensor([[True, False, True]]),
    )
    maps = text.attention_maps(layer.query(rows), layer.key(words), present, heads=1, H=2)
    close(maps.flatten(2).mT, layer(rows, words, present), atol=1e-6)
    assert math.isclose(maps.sum(), 8, rel_tol=1e-5)


def test_a_saved_model_is_the_one_that_draws(tmp_path, monkeypatch):
    monkeypatch.setattr("cis6270.runner.Run.show", lambda *_: None)
    name = 'weight of "ring": upper half, lower'
    trained = run_here(SCRIPT, tmp_path, "--steps", 3, "--samples", 2)
    loaded = run_here(SCRIPT, tmp_path / "b", "--model", tmp_path / "model.pt", "--samples", 2)
    close(loaded[name], trained[name])
