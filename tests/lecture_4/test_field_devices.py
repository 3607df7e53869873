"""The field model away from the CPU. The meta device stands in: it has no values to wait for."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cis6270.field_settings import PRESETS
from lecture_4 import conditional_diffusion as cd
from lecture_4.conditional_unet import UnetConvNextBlock
from lecture_4.helpers import experiments, limits
from lecture_4.helpers.batches import storm_batch
from lecture_4.helpers.storms import synthetic_storms

TINY = {"dim": 4, "dim_mults": (1, 2), "batch_size": 3, "sampling_steps": 3}


class NothingFromTheHost(TorchDispatchMode):
    """Fails where an operation is given a tensor of the CPU's, other than a single number."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves([args, kwargs]) if isinstance(x, torch.Tensor)]
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta:
            assert not any(x.is_cpu and x.ndim for x in tensors), f"{operation} copies"
        return result


@pytest.fixture
def roomy(monkeypatch):
    monkeypatch.setattr(experiments, "has_room", lambda device, samples: True)


def experiment(preset="small", **changes):
    settings, storms = PRESETS[preset].changed(**TINY, **changes), synthetic_storms(6, 16)
    return experiments.experiment_from(settings, storms, storms.first(1))


def test_the_unet_neither_waits_nor_copies():
    with torch.device("meta"):
        net = UnetConvNextBlock(4, 1, (1, 32), 3)
        x, k = torch.empty(2, 3, 9, 8), torch.ones(2, dtype=torch.long)
    with NothingFromTheHost():
        net(x[:, :1], k, x[:, 1:]).sum().backward()
    assert all(weight.grad.is_meta for weight in net.parameters())


@pytest.mark.parametrize(
    "preset, changes",
    [("small", {}), ("plain", {"condition_dropout": 0.1}), ("plain", {"fill": "era5"})],
)
def test_a_training_step_neither_waits_nor_copies(preset, changes, roomy, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    given = experiment(preset, **changes)
    process = cd.Process(given.settings).to("meta")
    process(given.draw_batch("meta"))  # the first step may move what it needs
    before = torch.get_rng_state()
    with NothingFromTheHost():
        process(given.draw_batch("meta")).backward()
    assert torch.equal(before, torch.get_rng_state())  # or a recorded step would repeat its draws


def test_the_training_set_moves_once_and_only_the_steps_see_it(roomy):
    given = experiment()
    given.draw_batch("meta")
    with NothingFromTheHost():
        batch = given.draw_batch("meta")
    assert len(batch) == len(batch.sample_id) == 3 and given.training.condition.is_cpu
    assert all(values.is_meta for values in batch.tensors().values())


def test_another_training_set_is_drawn_from():
    given = experiment()
    given.draw_batch()
    one = given.training.first(1)
    assert replace(given, training=one).draw_batch().sample_id == 3 * one.sample_id


@pytest.mark.parametrize("times, fits", [(3, False), (5, True)])
def test_the_training_set_may_take_a_quarter_of_the_free_memory(times, fits, monkeypatch):
    storms = storm_batch(2, 16)
    size = sum(x.numel() * x.element_size() for x in storms.tensors().values())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (times * size, 100 * size))
    assert limits.has_room(torch.device("cuda"), storms) == fits
    assert not limits.has_room(torch.device("cpu"), storms)


@pytest.mark.parametrize(
    "device, count, side, groups",
    [
        ("cpu", 1, 8, [[0], [1], [2]]),
        ("meta", 16, 32, [[0, 1, 2]]),
        ("meta", 2, 256, [[0, 1], [2]]),
        ("meta", 4, 512, [[0], [1], [2]]),
    ],
)
def test_an_accelerator_draws_members_together(device, count, side, groups):
    condition = torch.empty(count, 1, side, side, device=device)
    assert [list(group) for group in limits.member_groups(3, condition)] == groups


@pytest.mark.parametrize("solver", ["ddim", "ddpm"])
def test_members_drawn_together_are_those_drawn_alone(solver, monkeypatch):
    process, storms = cd.Process(preset="plain", solver=solver, **TINY), storm_batch(3, 16)
    alone = process.sample(storms, 3)
    monkeypatch.setattr(cd, "member_groups", lambda *_: [range(2), range(2, 3)])
    torch.testing.assert_close(process.sample(storms, 3), alone, rtol=0, atol=1e-4)
