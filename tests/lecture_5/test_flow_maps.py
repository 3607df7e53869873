"""The exact two-time map, MeanFlow's loss and sampler, and distribution matching.

The six-digit values are from the course's planning notes, which found them by two routes.
"""

import pytest
import torch
from helpers import close, double, make_run
from hypothesis import given
from hypothesis import strategies as st
from problem_answers.tools import follow

from cis6270.tensors import per_item
from lecture_3.exact_denoiser import exact_model, gaussian
from lecture_5 import flow_maps as maps
from lecture_5.flow_matching import FLOW, pair_loss, trace

HUMPS, HALF = maps.two_humps(), double([[0.5]])
VELOCITY = exact_model(HUMPS, FLOW, "velocity")
times = st.floats(0, 1)


def test_the_quoted_values():
    close(maps.exact_map(HUMPS, HALF, 1, 0), 1.07451, atol=1e-5)
    close(trace(VELOCITY, HALF, 1)[-1], 0.1)
    close(
        torch.cat(maps.terms_of_identity(HUMPS, HALF, 0.8, 0.2)),
        [-0.666649, 0.075882, 1.23755],
        atol=5e-6,
    )
    source = maps.exact_map(HUMPS, -HALF, 0, 1)
    close([source.item(), maps.slope_of_map(HUMPS, source).item()], [-0.522848, 39.2585], rtol=2e-6)


@pytest.mark.parametrize("x, t, r", [(-1.2, 0.9, 0.1), (0.3, 0.2, 0.7)])
def test_the_map_is_where_an_ode_solver_goes(x, t, r):
    end = follow(lambda s, y: VELOCITY(double([y[0]])[None], double([s]))[0].numpy(), t, r, [x])
    close(maps.exact_map(HUMPS, double([[x]]), t, r), end)


@given(st.floats(-2, 2), times, times, times)
def test_two_jumps_are_one(x, t, s, r):
    x = double([[x]])
    close(
        maps.exact_map(HUMPS, maps.exact_map(HUMPS, x, t, s), s, r),
        maps.exact_map(HUMPS, x, t, r),
        atol=1e-7,
    )


def gaussian_u(x, t, r, error=0.0):
    """For data N(0, 1/4) the flow scales x with the deviation."""
    at_t, at_r = ((((1 - s) / 2) ** 2 + s**2).sqrt() for s in (t, r))
    return (per_item((1 - at_r / at_t) / (t - r), x) + error) * x


def test_training_rests_at_the_exact_mean_velocity_and_only_there():
    x0 = gaussian().sample(200_000)
    t, r = torch.full([len(x0)], 0.7).double(), torch.full([len(x0)], 0.1).double()
    for size, pushed in [(0.0, False), (0.2, True)]:
        error = double(size).requires_grad_()
        model = lambda *inputs: gaussian_u(*inputs, error)  # noqa: B023, E731
        maps.meanflow_loss(model, x0, torch.randn_like(x0), t, r).backward()
        assert error.grad > 0.1 if pushed else error.grad.abs() < 0.02


def test_without_a_jump_it_is_flow_matching():
    network, (x0, eps), t = maps.MeanNetwork(), torch.randn(2, 9, 1), torch.rand(9)
    close(
        maps.meanflow_loss(network, x0, eps, t, t),
        pair_loss(lambda x, t: network(x, t, t), x0, eps, t).item(),
    )


@pytest.mark.parametrize("jumps", [1, 3])
def test_any_number_of_exact_jumps_lands_on_the_map(jumps):
    close(maps.jump_to_data(gaussian_u, torch.tensor([[2.0], [-1.0]]), jumps), [1, -0.5], rtol=1e-5)


def test_training_meets_the_longest_jump_and_none_at_all():
    t, r = maps.draw_jumps(20_000)
    assert (r <= t).all() and r.min() == 0 and t.max() == 1
    close([(r == t).float().mean(), (t - r == 1).float().mean()], [0.507, 0.007], rtol=0.3)


def test_a_short_training_learns_a_gaussians_map(tmp_path):
    """Short jumps are learned first. Four exact Euler steps would miss by 0.13."""
    model = maps.train_meanflow(make_run(tmp_path, "--steps 100"), gaussian(1.0, 0.5))
    close(maps.jump_to_data(model, torch.tensor([[-1.0], [1.0]]), 4), [0.5, 1.5], atol=0.09)


def test_sds_collapses_and_dmd_does_not():
    sds, dmd = maps.descend(False), maps.descend(True)
    close([sds[1], dmd[1]], [1 - 0.2 / 1.25, 1 - 0.2 * (1 / 1.25 - 1 / 2)], atol=0.03)
    assert abs(sds[-1]) < 0.04 and abs(dmd[-1] - 0.5) < 1e-3
