"""The bound, parallel decoding, and the grammar."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from helpers import close, python
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lecture_5.helpers.token_figures import unmasking
from lecture_5.masked_diffusion import (
    MASK,
    TABLE,
    TokenModel,
    nested,
    parallel_decode,
    spell,
    string_bounds,
    table_predictor,
)

CLAIM = "share valid, one token at a time"


def is_nested(string):
    for _ in string:
        string = string.replace("()", "").replace("[]", "").replace("{}", "")
    return not string


def exact_predictor():
    """Counts the valid strings that agree with what is visible."""
    strings = torch.tensor([[*map("([{)]}".index, string)] for string in nested(4)])
    table = F.one_hot(strings, 6).flatten(1).float()

    def predictor(tokens):
        visible = F.one_hot(tokens + 1, 7)[..., 1:].flatten(1).float()
        agree = visible @ table.T == visible.sum(dim=1, keepdim=True)
        predictor.masks.append((tokens == -1).sum(dim=1))
        return (agree.float() @ table + 1e-12).log().view(-1, 8, 6)

    predictor.masks = []
    return predictor


def test_the_grammar_has_catalans_count():
    strings = nested(4)
    assert len(set(strings)) == len(strings) == 14 * 3**4 and all(map(is_nested, strings))
    assert set(nested(2)) == set(filter(is_nested, map("".join, product("([{)]}", repeat=4))))
    assert spell(torch.tensor([[0, 1, 4, 2, 5, 3]])) == ["([]{})"]


def test_the_tables_predictor_by_hand():
    chances = table_predictor(torch.tensor([[MASK, 1], [0, MASK], [MASK, MASK]])).exp()
    close(chances[[0, 1, 2], [0, 1, 0]], [0.2, 0.8, 0.8, 0.2, 0.5, 0.5])


def test_the_training_bound_is_unbiased():
    pairs = torch.multinomial(TABLE.flatten(), 200_000, replacement=True)
    bounds = string_bounds(table_predictor, torch.stack([pairs // 2, pairs % 2], 1))
    close(bounds.mean(), 1.19355, rtol=0.015)


def test_a_batch_has_one_time_in_each_equal_stretch():
    """A blind guess between two costs log 2 for each mask, so the bound gives the time away."""
    masks, offsets = [], []

    def blind(noisy):
        masks.append((noisy == MASK).sum(dim=1))
        return torch.zeros(*noisy.shape, 2)

    for _ in range(30):
        bounds = string_bounds(blind, torch.zeros(4, 2000).long())
        t = masks[-1] * math.log(2) / bounds
        close(masks[-1] / 2000, t, atol=0.05)
        offsets.append((1 - t) / 0.99 * 4 - torch.arange(4))
    offsets = torch.stack(offsets)
    assert 0 < offsets.min() < 0.2 and 0.8 < offsets.max() < 1


@given(st.integers(1, 9), st.integers(1, 9))
def test_decoding_reveals_equal_groups_and_never_changes_a_token(length, steps):
    seen = []

    def step_number(tokens):
        seen.append(tokens)
        return F.one_hot(torch.full_like(tokens, len(seen) - 1), steps).log()

    tokens = parallel_decode(step_number, 5, length, steps)
    counts = F.one_hot(tokens, steps).sum(dim=1)  # of the tokens revealed in each step
    assert tokens.shape == (5, length) and counts.max() - counts.min() <= 1
    for step, shown in enumerate(seen):
        assert torch.equal(shown, tokens.where(tokens < step, -1))


def test_each_string_is_revealed_in_its_own_uniform_order():
    def masks_left(tokens):
        return F.one_hot((tokens == MASK).sum(dim=1, keepdim=True).expand(-1, 3), 4).log()

    orders, counts = parallel_decode(masks_left, 6000, 3, 3).unique(dim=0, return_counts=True)
    assert len(orders) == 6 and (counts - 1000).abs().max() < 130


def test_the_network_reads_the_mask_as_a_seventh_symbol_and_never_writes_it():
    class Echo(nn.Module):
        position = torch.zeros(1)

        def forward(self, x, t):
            self.read = x
            return x

    model = TokenModel()
    tokens = torch.tensor([[0, 1, 2, 3, 4, 5, MASK, MASK]])
    assert model(tokens).shape == (1, 8, 6)
    model.transformer = Echo()
    close(model(tokens), torch.eye(8)[:, :6])
    close(model.transformer.read, torch.eye(7)[[0, 1, 2, 3, 4, 5, 6, 6]])


def test_the_exact_predictor_reaches_the_entropy_and_is_always_valid_one_at_a_time(stage):
    exact = exact_predictor()

    def fit(trainer, batch_loss):
        close(stage.losses(trainer, batch_loss, exact_predictor(), 30).mean(), 7.0335, rtol=0.06)
        return exact

    stage.seed = 7
    report = stage.run("masked_diffusion", [fit], "--samples", 500, "--steps", 3001)
    close(report["optimal bound, and entropy"], 1.19355, rtol=1e-5)
    close(report["KL of drawing both at once"], 0.19274, atol=1e-5)
    close([report[f"share that agree, {n} step(s)"] for n in (2, 1)], [0.8, 0.5], atol=0.015)
    bound, entropy = report["bound of the model, and entropy"]
    assert entropy == pytest.approx(7.0335, abs=1e-4) and bound == pytest.approx(7.0335, rel=0.06)
    shares = [report[f"share valid in {n} step(s)"][0] for n in (1, 2, 3, 4, 6, 8)]
    assert shares == sorted(set(shares)) and shares[0] < 0.02 and report[CLAIM] == shares[-1] == 1
    assert all(map(is_nested, report["share valid in 8 step(s)"][1].split()))
    assert [len(masks) for masks in exact.masks[1:]] == [500] * (1 + 2 + 3 + 4 + 6 + 8)
    assert [(t.seed, t.steps) for t in stage.trainers] == [(7, 3001)]


def test_a_model_that_knows_no_grammar_fails_the_run_if_there_are_enough_samples(stage):
    fits = [stage.giving(lambda tokens: torch.zeros(*tokens.shape, 6))]
    report = stage.run("masked_diffusion", fits, "--samples", 499)
    close(report["bound of the model, and entropy"][0], 8 * math.log(6), rtol=0.06)
    with pytest.raises(SystemExit, match=CLAIM):
        stage.run("masked_diffusion", fits, "--samples", 500)


def test_a_trained_model_is_often_valid_one_token_at_a_time(stage):
    report = stage.run("masked_diffusion", [stage.really(120)], "--steps", 120, "--samples", 200)
    assert report[CLAIM] > 0.3 and report["share valid in 1 step(s)"][0] < 0.05  # chance is 0.0007


def test_the_small_demonstrations_by_hand(stage):
    report = stage.run("masked_diffusion", [stage.giving(exact_predictor())], "--samples", 3)
    erased = [report[f"t = {t}"] for t in (0.0, 0.25, 0.5, 0.75, 1.0)]
    assert erased[0] == "the cat sat on the mat" and erased[-1] == "_" * 22
    assert all(map(only_masks_more, erased, erased[1:]))
    close([report[f"bound at t = {t}"] for t in (0.25, 0.5, 1.0)], [8 * math.log(2)] * 3)
    chances = [report[f"p(first is 0, 1) if the second is {x}"] for x in (0, 1, "masked")]
    close(chances, [0.8, 0.2, 0.2, 0.8, 0.5, 0.5])
    assert report["valid strings, and all strings"] == [14 * 3**4, 6**8]
    assert report["it reads"] == "([]{}_[]"
    close(sum(report["its chances for ( [ { ) ] }"]), 1)

    film = [report[f"three strings after step {step}"] for step in range(1, 9)]
    assert [frame.count("_") for frame in film] == [21, 18, 15, 12, 9, 6, 3, 0]
    assert all(map(only_masks_more, film[1:], film))
    assert film[-1] == report["share valid in 8 step(s)"][1]


def test_the_picture_follows_a_valid_string_and_a_broken_one_and_marks_what_is_new():
    slow, fast = [["(_", "_)"], ["(]", "()"]], [["[]", "[)"]]
    left, right = unmasking(slow, fast, {"()", "[]"}).axes
    for ax, cells, new in ((left, "???)()", ")("), (right, "??[)", "[)")):
        assert "".join(text.get_text() for text in ax.texts) == cells
        assert "".join(t.get_text() for t in ax.texts if t.get_fontweight() == "bold") == new
    assert left.get_title().endswith(": valid") and right.get_title().endswith(": not valid")
    assert unmasking(slow, fast, set()).axes[0].get_title().endswith(": not valid")


def only_masks_more(cleaner, noisier):
    return all(after in (before, "_") for before, after in zip(cleaner, noisier, strict=True))


def test_borrowing_the_transformer_loads_neither_storms_nor_fid_nor_the_image_model():
    code = "import sys, lecture_5.masked_diffusion; print(*sys.modules)"
    ours = [name for name in python("-c", code).stdout.split() if name.startswith("lecture_")]
    assert "lecture_5.latent_diffusion" in ours
    unwanted = "storm", "fid", "features", "image_diffusion", "image_runs"
    assert not [name for name in ours if any(word in name for word in unwanted)]


def test_a_training_step_stays_on_the_device_so_that_it_can_be_replayed(stage):
    before = []
    stage.patch.setattr("cis6270.runner.pick_device", lambda name: torch.device("meta"))

    def stop(trainer, batch_loss):
        before.append(torch.get_rng_state())
        raise SystemExit(batch_loss().device.type)

    with pytest.raises(SystemExit, match="meta"):
        stage.run("masked_diffusion", [stop])
    assert torch.equal(before[0], torch.get_rng_state())  # nothing was drawn on the CPU
