"""The image model that Lecture 5 shares is cached under a key of the code that made it."""

import ast
import re
import runpy

import pytest
import torch
from helpers import ROOT, make_run, run_here

from cis6270 import optimizers
from cis6270.files import cache_folder
from lecture_3 import dsm_loss
from lecture_4 import image_diffusion
from lecture_4.helpers.recipes import recipe_key

SOURCE = (ROOT / "lecture_4/image_diffusion.py").read_text(encoding="utf-8")


def edited(folder, *edits):
    """A student's copy of the script, whose default run is two steps."""
    text, found = re.subn(r"^STEPS = \d+", "STEPS = 2", SOURCE, flags=re.MULTILINE)
    assert found == 1
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (folder / "copy.py").write_text(text, encoding="utf-8")
    return folder / "copy.py"


def key():
    return recipe_key(image_diffusion.prepare, image_diffusion.STEPS)


def cached():
    return sorted(cache_folder().iterdir())


def test_a_default_run_gives_later_scripts_its_model_and_an_edited_one_does_not(tmp_path):
    run_here(copy := edited(tmp_path), tmp_path, "--samples", 2)
    (file,) = cached()
    shared_model, run = runpy.run_path(str(copy))["shared_model"], make_run(tmp_path)
    stored = torch.load(tmp_path / "model.pt")["ema"]["weights"]
    torch.testing.assert_close(shared_model(run).state_dict(), stored, rtol=0, atol=0)
    assert run.rows["image model"] == str(file) and run.full_length

    image_diffusion.shared_model(run := make_run(tmp_path, "--steps 1"))  # the course's own
    assert run.rows["image model"] == "trained now, for 1 steps" and cached() == [file]

    other = runpy.run_path(str(edited(tmp_path, ("F.silu", "F.relu"))))["shared_model"]
    other(run := make_run(tmp_path))
    assert run.rows["image model"] == "trained now, for 2 steps" and len(cached()) == 2


@pytest.mark.parametrize(
    "flags", ["--seed 1", "--steps 1", "--width 8", "--precision float32", "--flips", "--lr 0.1"]
)
def test_any_other_run_stays_out_of_the_cache(flags, tmp_path):
    run_here(edited(tmp_path), tmp_path, "--samples", 2, *flags.split())
    assert cached() == []


def test_a_cached_model_and_a_new_one_leave_the_same_draws(tmp_path):
    shared_model, found = runpy.run_path(str(edited(tmp_path)))["shared_model"], []
    for _ in range(2):
        torch.manual_seed(5)
        found.append(shared_model(make_run(tmp_path)).draw([0], steps=1))
    assert torch.equal(*found) and len(cached()) == 1


def test_an_unwritable_cache_costs_the_run_nothing(tmp_path, monkeypatch, capsys):
    (tmp_path / "a_file").touch()
    monkeypatch.setenv("CIS6270_CACHE", str(tmp_path / "a_file/cache"))
    report = run_here(edited(tmp_path), tmp_path, "--samples", 2)
    assert (tmp_path / "samples.npz").exists() and "class_accuracy" in report
    assert "the model is not cached" in capsys.readouterr().err


@pytest.mark.parametrize(
    "owner, name, value",
    [
        (image_diffusion, "STEPS", 10),
        (image_diffusion.GaussianDenoiser, "fit", lambda self, images, labels: None),
        (image_diffusion, "clipped_error", torch.sub),
        (image_diffusion.SCHEDULER, "P_mean", -1.0),
        (image_diffusion.Block, "forward", lambda self, x, embedding: x),
        (dsm_loss.MSEDSMLoss, "__call__", lambda self, x0, condition=None: x0.sum()),
        (optimizers, "orthogonalise", lambda matrices: matrices),
    ],
)
def test_any_ingredient_changes_the_key(owner, name, value, monkeypatch):
    before = key()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        assert key() != before
    assert key() == before


def test_the_key_is_the_same_cell_by_cell_and_with_other_comments():
    names = {"__name__": "a_notebook"}
    for statement in ast.parse(SOURCE).body:  # a kernel compiles each apart from the imports
        exec(ast.unparse(statement), names)
    assert recipe_key(names["prepare"], names["STEPS"]) == key()


def test_the_key_sees_what_is_easily_missed():
    bodies = "x[1:]", "x[2:]", "x + 1", "x - 1", "x + 1.0", "x.sin()", "x.cos()", "[i for i in x]"
    bodies += "[-i for i in x]", "g(x, a=1)", "g(x, b=1)", "x if x else 0", "0 if x else x"
    assert len({recipe_key(eval(f"lambda x: {body}")) for body in bodies}) == len(bodies)
