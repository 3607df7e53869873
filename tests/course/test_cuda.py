"""What only a CUDA device can show. Without one these are skipped."""

from contextlib import contextmanager

import pytest
import torch
from helpers import ROOT, SCRIPTS, close, run_here
from torch import nn

from cis6270.console import InputError
from cis6270.data import ImageSet, toy_dataset
from cis6270.optimizers import orthogonalise, orthogonalise_each
from cis6270.training import UNREAD, Trainer
from lecture_4.image_diffusion import Settings, load_model, prepare

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPU, STORED = torch.device("cuda"), ROOT / "tests/course/stored"
TINY = "--samples", 4, "--size", 8, "--width", 16, "--precision", "float32"


@pytest.fixture
def exact_convolutions():
    """By default cuDNN rounds to TF32, and may sum in any order."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def image_trainer():
    data = ImageSet(*toy_dataset(100, 12), Settings().classes)
    return prepare(Settings(size=12, width=16), data, GPU, 3, "float32")


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_every_script_runs(script, tmp_path):
    if script.stem == "lightning_training":
        pytest.importorskip("lightning")
    name = f"{script.parent.name}/{script.name}"
    assert run_here(name, tmp_path, "--steps", 20, "--samples", 16, "--device", "cuda")


def test_replayed_steps_are_the_plain_ones(exact_convolutions):
    (replayed, loss), (plain, same_loss) = image_trainer(), image_trainer()
    plain.replay = False
    replayed.fit(loss, 12, quiet=True), plain.fit(same_loss, 12, quiet=True)
    assert replayed._recording[1].graph is not None and len(set(replayed.losses)) == 12
    close(replayed.losses, plain.losses, rtol=1e-3)


def test_a_step_does_not_wait_for_the_device():
    trainer, loss = image_trainer()
    trainer.fit(loss, 5, quiet=True)
    with no_waiting():
        for _ in range(UNREAD - 1):
            trainer.step(loss)
    assert len(trainer.losses) == 4 + UNREAD


@pytest.mark.parametrize("solver", ["ddim", "heun", "2m-sde"])
def test_a_samplers_steps_do_not_wait_for_the_device(solver):
    steps = []

    def watch(step):
        steps.append(step.now)
        torch.cuda.set_sync_debug_mode("error" if step.to.sigma else "default")

    model = load_model(STORED / "image_diffusion_1_labelled.pt", GPU)
    try:
        model.draw([1, 2], solver=solver, guidance=2, watch=watch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(steps) == 10


def test_a_loss_that_draws_on_the_cpu_is_not_frozen_by_a_recording():
    layer = nn.Linear(1, 1).to(GPU)
    trainer = Trainer(layer, seed=0, replay=True)
    trainer.fit(lambda: 0 * layer.weight.sum() + torch.rand(()).item(), 8, quiet=True)
    assert len(set(trainer.losses)) == 8


def test_a_spoilt_model_is_not_saved_and_the_step_is_named():
    layer, saves = nn.Linear(1, 1).to(GPU), []
    factors = iter([1.0, 1.0, torch.nan] + [1.0] * 9)
    with pytest.raises(InputError, match="nan at step 3"):
        Trainer(layer).fit(lambda: layer.weight.sum() * next(factors), 9, True, saves.append)
    assert not saves


def test_padding_does_not_change_muons_directions():
    matrices = [torch.randn(shape) for shape in [(32, 288), (192, 64), (16, 16), (200, 300)]]
    for matrix, found in zip(
        matrices, orthogonalise_each([m.to(GPU) for m in matrices]), strict=True
    ):
        close(found.cpu(), orthogonalise(matrix[None])[0], atol=1e-4)


@pytest.mark.parametrize("first, second", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_model_changes_device_and_its_seeded_samples_stay(first, second, tmp_path):
    script, path = "lecture_4/image_diffusion.py", tmp_path / "model.pt"
    run_here(script, tmp_path, "--steps", 30, *TINY, "--device", first)
    run_here(script, tmp_path, "--steps", 40, *TINY, "--device", second, "--resume", path)
    here, there = (load_model(path, d).draw(range(10), seeds=range(10)) for d in ("cpu", GPU))
    assert len(torch.load(path)["losses"]) == 40 and here.std() > 0.1
    close(there, here, atol=2 / 127.5)  # two grey levels


def test_a_resumed_run_follows_an_unbroken_one(exact_convolutions):
    (whole, loss), (first, first_loss), (second, second_loss) = (image_trainer() for _ in range(3))
    whole.fit(loss, 12, quiet=True), first.fit(first_loss, 6, quiet=True)
    second.resume(first.state_dict(), 12)
    second.fit(second_loss, 12, quiet=True)
    close(second.losses, whole.losses, rtol=1e-3)
