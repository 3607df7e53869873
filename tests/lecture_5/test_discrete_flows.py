"""Chains, samplers' laws and guidance, by enumeration.

The six-digit values are from the course's planning notes, which found them by two routes.
"""

import math

import pytest
import torch
from helpers import close, make_run
from hypothesis import given
from hypothesis import strategies as st

from lecture_5 import discrete_flows as flows
from lecture_5.helpers.sequences import Sequences, all_strings, law_of

NOISES = ["masked", "uniform"]


def test_the_chain_and_its_bound():
    noised = flows.pair_at(math.log(2))
    close(noised[1] / noised[0], 17 / 23)
    close(flows.score_entropy_bound(), 1.19355, atol=5e-6)
    close(flows.score_entropy_bound(torch.ones_like), math.log(4), atol=5e-6)


@given(st.integers(2, 6), st.integers(0, 999))
def test_the_reverse_chain_undoes_the_change_of_the_law(N, seed):
    torch.manual_seed(seed)
    jumps, p = torch.rand(N, N).double(), torch.randn(N).double().softmax(0)
    rates = jumps - jumps.sum(dim=1).diag()
    close(p @ flows.reverse_rates(rates, p), -p @ rates)


@pytest.mark.parametrize(
    "noise, eta, chances",
    [
        ("masked", 0, [0.275, 0.21875]),
        ("uniform", 0, [0.297678, 0.222812]),
        ("masked", 0.1, [0.276429, 0.225598]),
    ],
)
def test_parallel_steps(noise, eta, chances):
    close([flows.bits_differ(noise, steps, eta) for steps in (4, 16)], chances, atol=1e-6)


def test_guidance_against_the_tilt():
    close([flows.tilted_bits(s)[-1] for s in (1, 2, 3)], [0.685318, 0.823932, 0.896087], atol=1e-6)
    close(
        [flows.all_ones_by_guidance(s) for s in (1, 2, 3)],
        [0.685318, 0.873336, 0.941052],
        atol=1e-6,
    )


@pytest.mark.parametrize("noise", NOISES)
def test_the_pushed_law_is_the_sampled_one_and_tends_to_the_datas(noise):
    law, pi = (1.5 * torch.randn(27)).double().softmax(0), flows.noises(3)[noise]
    denoise = flows.perfect_denoiser(law, 3, 3)
    sampled = law_of(flows.sample_strings(denoise, 20_000, 3, pi, 3, steps=3), 3)
    assert flows.total_variation(sampled, flows.sampler_law(denoise, 3, pi, 3, 3)) < 0.025
    coarse, fine = (
        flows.total_variation(flows.sampler_law(denoise, 3, pi, 3, n), law) for n in (20, 40)
    )
    close(coarse / fine, 2, rtol=0.1)


def test_training_evidence_is_calibrated():
    """For uniform strings, the evidence is the posterior: what it says at 80% is 80% right."""
    x0 = torch.randint(3, (20_000, 2))
    for half, clean in zip(
        flows.corrupt_both_ways(x0, 3).softmax(2).chunk(2), x0.chunk(2), strict=True
    ):
        close(half.gather(2, clean[..., None]).mean(), half.square().sum(dim=2).mean(), atol=0.01)


def test_a_trained_model_draws_the_class_asked_for(tmp_path):
    labels = torch.arange(200) % 2
    tokens = all_strings(2, 2)[torch.tensor([1, 2])[labels]]
    data = Sequences("xy", ("first", "second"), tokens, labels, tokens)
    model = flows.SequenceModel("xy", 2, data.classes)
    model = flows.train_on_strings(
        make_run(tmp_path, "--steps 60"), model, data, flows.corrupt_both_ways
    )
    drawn = model.draw([0] * 50 + [1] * 50 + [2] * 100)
    assert drawn[:50].count("xy") > 45 and drawn[50:100].count("yx") > 45
    assert 30 < drawn[100:].count("xy") < 70 and model.draw([]) == []
    assert model.draw([0] * 50, guidance=-2).count("yx") > 45
    ours, blind = flows.held_out_losses(model, data, flows.corrupt_both_ways)
    assert ours < 0.8 * blind
