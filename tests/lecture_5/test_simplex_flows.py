"""The Dirichlet flow and the sphere.

The six-digit values are from the course's planning notes, which found them by two routes.
"""

import pytest
import torch
import torch.nn.functional as F
from helpers import close, double
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta

from lecture_5 import simplex_flows as flows
from lecture_5.discrete_flows import perfect_denoiser, total_variation
from lecture_5.helpers.dirichlet import dirichlet_speed
from lecture_5.helpers.sequences import law_of


def test_the_quoted_values():
    x = double([0.2, 0.3, 0.5])
    posterior = flows.denoise_letter(2 * x.log()).softmax(0)
    close(posterior, [0.206186, 0.278351, 0.515464], atol=1e-6)
    for speed in (flows.triangle_speed, dirichlet_speed):
        close(
            flows.simplex_velocity(x, posterior, speed(x, 2.0)),
            [-0.009727, -0.009156, 0.018883],
            atol=1e-6,
        )
    close(flows.chance_of_largest(8), 0.996145, atol=1e-6)


@pytest.mark.parametrize("V", [2, 4, 20, 200])
def test_a_known_letters_coordinate_keeps_its_quantile(V):
    quantiles = [0.02, 0.5, 0.97]
    first = double(beta.ppf(quantiles, 1, V - 1))[:, None]
    x = torch.cat([first, ((1 - first) / (V - 1)).expand(-1, V - 1)], dim=1)
    sure = 1e3 * F.one_hot(torch.tensor(0), V).double().expand_as(x)
    end = flows.follow_simplex(
        lambda _: sure, x, flows.concentration(torch.linspace(0, 1, 41)).tolist()
    )[-1]
    close(end[:, 0], beta.ppf(quantiles, 17, V - 1), rtol=0.005)
    close(end.sum(dim=1), [1] * 3)


def test_the_steps_are_of_second_order():
    x = flows.uniform_points(20, 3).double()
    ends = [
        flows.follow_simplex(
            flows.denoise_letter, x, torch.linspace(0, 2, n + 1).tolist(), flows.triangle_speed
        )[-1]
        for n in (8, 16, 32)
    ]
    close((ends[0] - ends[1]).norm() / (ends[1] - ends[2]).norm(), 4, rtol=0.15)


def test_a_perfect_denoiser_gives_the_law_of_whole_strings():
    law = (1.5 * torch.randn(9)).double().softmax(0)
    drawn = flows.SimplexModel("abc", 2, ()).draw_part(perfect_denoiser(law, 3, 2), 20_000)
    assert total_variation(law_of(drawn, 3), law) < 0.02


def test_training_evidence_is_calibrated():
    x0 = torch.randint(4, (20_000, 2))
    beliefs = flows.corrupt_by_blending(x0, 4).softmax(dim=2)
    close(beliefs.gather(2, x0[..., None]).mean(), beliefs.square().sum(dim=2).mean(), atol=0.01)


@given(st.floats(0.01, 0.99), st.integers(2, 6), st.integers(0, 999))
def test_a_great_circle_stays_on_the_sphere_and_shares_out_the_angle(t, V, seed):
    torch.manual_seed(seed)
    y0, y1 = F.normalize(torch.randn(2, V).double(), dim=1)
    y = flows.great_circle(y0, y1, t)
    close(
        [y.norm(), (y @ y0).acos(), (y @ y1).acos()],
        [1, t * (y0 @ y1).acos(), (1 - t) * (y0 @ y1).acos()],
        atol=1e-6,
    )


def test_the_spheres_flow_has_the_law_of_its_arcs():
    starts = F.normalize(torch.randn(8000, 3).double().abs(), dim=1)
    corners = F.one_hot(torch.multinomial(flows.LETTERS, 8000, True)).double()
    flowed, by_arcs = flows.follow_sphere(starts, 90)[30], flows.great_circle(corners, starts, 0.7)
    close(flowed.mean(dim=0), by_arcs.mean(dim=0), atol=0.015)
    close(flowed.T.cov(), by_arcs.T.cov(), atol=0.006)
