"""Couplings against closed forms, an exact matcher and a simulation.

The six-digit values are from the course's planning notes, which found them by two routes.
"""

import math

import pytest
import torch
from helpers import close, double, run_here
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from lecture_3.exact_denoiser import five_blobs, shares
from lecture_5 import couplings, flow_matching


@pytest.mark.parametrize(
    "temperature, c, variance", [(1, 0.207107, 0.666053), (0.1, 0.452494, 0.563747)]
)
def test_the_entropic_coupling_and_its_bridge(temperature, c, variance):
    on_grid = couplings.covariance_of(couplings.plan_on_grid(temperature))
    close([couplings.entropic_covariance(temperature), on_grid], [c, c], atol=1e-6)
    close(couplings.bridge_variance(c, double(0.5), temperature), variance, atol=1e-6)


def test_minibatch_costs():
    costs = [couplings.minibatch_cost(n) for n in (1, 2, 8, 64)]
    close(costs, [1.25, 0.931690, 0.500063, 0.291229], atol=1e-6)


def test_markovian_fitting():
    c, found = 0.0, []
    for _ in range(3):
        found.append(c := couplings.refit(c, 1.0))
    close(found, [0.183940, 0.204719, 0.206863], atol=1e-6)


def test_one_round_of_fitting_is_what_a_regressed_drift_does():
    x0, x1 = couplings.gaussian_pairs(-0.2, 40_000)
    x, steps = x0.clone(), 100
    for step in range(steps):
        t = torch.full_like(x0, (step + 0.5) / steps)
        seen = couplings.brownian_bridge(x0, x1, t, 0.5, torch.randn_like(x0))
        slope = ((x1 - seen) / (1 - t) * seen).sum() / (seen * seen).sum()
        x += slope * x / steps + math.sqrt(0.5 / steps) * torch.randn_like(x)
    close([(x * x0).mean(), x.var()], [couplings.refit(-0.2, 0.5), 1], rtol=0.04)


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 999))
def test_a_plan_has_its_marginals_and_the_form_of_the_optimum(N, M, seed):
    torch.manual_seed(seed)
    cost, p, q = torch.rand(N, M).double(), *(torch.randn(n).double().softmax(0) for n in (N, M))
    plan = couplings.sinkhorn(cost, p, q, 0.5, 60)
    close(plan.sum(dim=1), p), close(plan.sum(dim=0), q)
    close((plan.log() + cost / 0.5).diff(dim=0).diff(dim=1).abs().sum(), 0)  # f_i + g_j


def test_a_cold_plan_is_the_best_matching():
    cost, equal = torch.cdist(*torch.randn(2, 6, 2).double()) ** 2, double([1 / 6] * 6)
    plan = couplings.sinkhorn(cost, equal, equal, 0.01, 2000)
    assert plan.argmax(dim=1).tolist() == linear_sum_assignment(cost.numpy())[1].tolist()


def test_stored_pairs_keep_both_laws_and_cost_less():
    x0, x1 = couplings.from_store(*couplings.coupled_pairs(0.1, batches=120, n=32))(20_000)
    close(shares(five_blobs(), x0), five_blobs().weights, atol=0.035)
    close(x1.T.cov(), torch.eye(2), atol=0.08)
    assert (x0 - x1).square().sum(dim=1).mean() < 1.6  # independent pairs cost 5


def test_each_flow_is_trained_on_the_pairs_that_name_it(tmp_path, monkeypatch):
    def bends_by_its_pairs_cost(run, draw_pairs):
        x0, x1 = draw_pairs(4000)
        cost = (x0 - x1).square().sum(dim=1).mean()
        return lambda x, t, **_: cost * (2 * t[:, None] - 1).expand_as(x)  # whose S is 2 cost^2 / 3

    monkeypatch.setattr(flow_matching, "train_flow", bends_by_its_pairs_cost)
    monkeypatch.setattr("cis6270.runner.Run.show", lambda *_: None)
    report = run_here("lecture_5/couplings.py", tmp_path, "--steps", 1, "--samples", 4)
    names = "independent", "warm Sinkhorn", "cold Sinkhorn"
    independent, warm, cold = (report[f"{name}: bend S"] for name in names)
    close(independent, 2 * 4.96**2 / 3, rtol=0.1)
    assert independent > 2 * warm > 4 * cold
    close(report["bend: cold Sinkhorn over independent"], cold / independent, rtol=1e-5)
