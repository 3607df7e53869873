"""Lecture 5's checkpoints: what they hold, what they spare, and life without the training data."""

import importlib
from dataclasses import asdict

import numpy as np
import pytest
import torch
from helpers import make_run, record, run_here
from torch import nn

from cis6270.checkpoints import save_checkpoint
from cis6270.console import InputError
from lecture_4.helpers.image_settings import Settings
from lecture_4.helpers.saved_models import rebuild_model, save_model
from lecture_4.image_diffusion import ImageModel
from lecture_5 import flow_matching, masked_diffusion
from lecture_5.helpers import generators

SKIPPED = "comparison with real images"


@pytest.fixture
def teacher(tmp_path, monkeypatch):
    """A colour model of two classes, whose images have moved from old.npz to new.npz."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cis6270.runner.Run.show", lambda *_: None)
    pixels = np.random.RandomState(0).randint(256, size=(12, 10, 10, 3), dtype="u1")
    np.savez("new.npz", images=pixels, labels=["cat", "dog"] * 6)
    settings = Settings(str(tmp_path / "old.npz"), 10, 3, ("cat", "dog"), 8)
    state = {"weights": ImageModel(settings).state_dict()}
    save_checkpoint(tmp_path / "teacher.pt", "image_diffusion", asdict(settings), state)
    return tmp_path / "teacher.pt"


def script(name, out, flags):
    return run_here(f"lecture_5/{name}.py", out, "--samples", 4, *flags.split())


def seeded(model, labels):
    torch.manual_seed(1)
    return model.draw(labels)


@pytest.mark.parametrize("kind", generators.KINDS)
def test_a_generator_draws_as_it_did_with_neither_teacher_nor_data(kind, teacher, monkeypatch):
    home, trained, save = teacher.parent, [], generators.ImageGenerator.save
    monkeypatch.setattr(
        generators.ImageGenerator, "save", lambda m, run: trained.append(m) or save(m, run)
    )
    script(kind, home / "a", "--steps 2 --checkpoint teacher.pt --data new.npz")
    teacher.unlink()
    (home / "new.npz").rename("newer.npz")

    model = importlib.import_module(f"lecture_5.{kind}").load_model("a/model.pt")
    images = seeded(model, [0, 1, 2])
    assert images.shape == (3, 3, 10, 10) and torch.equal(images, seeded(trained[0], [0, 1, 2]))
    assert model.settings.data == str(home / "new.npz") and len(model.draw([])) == 0
    with pytest.raises(InputError, match="from 0 to 2"):
        model.draw([3])

    report = script(kind, home / "b", "--steps 2 --model a/model.pt")
    assert "new.npz does not exist" in report[SKIPPED] and len(trained) == 1
    assert np.load("b/samples.npz")["labels"].tolist() == [0, 1, 0, 1]
    assert not (home / "b/model.pt").exists()
    run = make_run(home / "c", "--checkpoint a/model.pt")
    assert torch.equal(seeded(generators.any_generator(run, None), [0, 1, 2]), images)


@pytest.fixture
def flow(teacher):
    settings = Settings(str(teacher.parent / "old.npz"), 10, 3, ("cat", "dog"), 8)
    model = flow_matching.ImageFlow(settings, ImageModel(settings))
    model.save(make_run(teacher.parent / "flow"))
    return teacher.parent


def test_scores_ask_for_the_datas_new_place(flow):
    with pytest.raises(InputError, match="old.npz does not exist.* --data"):
        script("fid", flow / "a", "--steps 1 --checkpoint flow/model.pt")
    report = script("fid", flow / "a", "--steps 1 --checkpoint flow/model.pt --data new.npz")
    assert report["counts: generated, real"] == [4, 12]
    report = script("flow_matching", flow / "a", "--steps 1 --model flow/model.pt --data new.npz")
    assert report["distance, saved model"] > 0 and SKIPPED not in report


@pytest.mark.parametrize(
    "name, flags, says",
    [
        ("latent_diffusion", "--checkpoint teacher.pt", "old.npz does not exist.* --data"),
        ("latent_diffusion", "--checkpoint teacher.pt --data typo", "^typo does not exist$"),
        ("flow_matching", "--checkpoint flow/model.pt", "give it as --model"),
        ("flow_matching", "--model flow/model.pt --checkpoint teacher.pt", "no effect"),
        ("flow_matching", "--data new.npz", "give --checkpoint"),
        ("distillation", "--model flow/model.pt", "of flow_matching, not of distillation"),
        ("masked_diffusion", "--model new.npz", "not a readable checkpoint"),
    ],
)
def test_what_cannot_be_done_gets_a_line(name, flags, says, flow):
    with pytest.raises(InputError, match=says):
        script(name, flow / "a", flags)


def test_inverse_problems_draws_its_own_examples_if_the_data_are_gone(teacher):
    flags = "--steps 2 --checkpoint teacher.pt"
    assert "old.npz does not exist" in script("inverse_problems", teacher.parent, flags)[SKIPPED]
    assert SKIPPED not in script("inverse_problems", teacher.parent, f"{flags} --data new.npz")


def test_the_trained_model_of_strings_is_the_one_that_is_loaded(teacher, monkeypatch):
    out, trained = teacher.parent / "a", masked_diffusion.TokenModel().requires_grad_(False)
    trained.transformer.write.bias[1] = 100  # it always writes [
    fits = [trained]
    monkeypatch.setattr("cis6270.training.Trainer.fit", lambda *_: fits.pop())
    script("masked_diffusion", out, "--steps 2")
    before = (out / "model.pt").read_bytes()
    again = script("masked_diffusion", out, "--model a/model.pt")
    assert again["share valid in 8 step(s)"][1].split() == ["[" * 8] * 3
    assert record(out)["config"]["steps"] == 2 and (out / "model.pt").read_bytes() == before
    with pytest.raises(InputError, match="--model does not train"):
        script("masked_diffusion", out, "--model a/model.pt --steps 9")
    strings = masked_diffusion.spell(masked_diffusion.load_model("a/model.pt").draw([0] * 3))
    assert strings == ["[" * 8] * 3


def test_no_model_is_overwritten_or_moved_from_under_its_flag(tmp_path):
    def width(name):
        return rebuild_model(tmp_path / name, "mine", build, "cpu").in_features

    def build(saved):
        return nn.Linear(saved.config["n"], 1)

    first, source = make_run(tmp_path), f"--checkpoint {tmp_path / 'model.pt'}"
    runs = first, first, make_run(tmp_path), make_run(tmp_path, source)
    for n, run in enumerate(runs, start=1):  # the second is a notebook's cell, run again
        save_model(run, "mine", nn.Linear(n, 1), {"n": n})
    assert [width(f"{name}.pt") for name in ("model-1", "model-2", "model", "mine")] == [1, 2, 3, 4]
