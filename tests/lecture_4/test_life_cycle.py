"""No work is lost: who owns a folder, what is kept, signals, and what a resume must match."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from filelock import FileLock
from helpers import ROOT, free_port, python, record, run_here
from hypothesis import given
from hypothesis import strategies as st

from cis6270 import files, training
from cis6270.console import InputError
from cis6270.optimizers import Muon
from cis6270.outputs import OutputFolder
from cis6270.plots import SIGNATURE
from lecture_4.helpers.life_cycle import same_data, sketch

FIELDS = "--dim", 4, "--batch-size", 2, "--sampling-steps", 2, "--validate-every", 3
FIELDS += "--ensemble-size", 2, "--plateau-patience", 0
posix = pytest.mark.skipif(os.name == "nt", reason="untested on Windows")


class Script:
    """One of the three training scripts, at a tiny size, on data that it can write."""

    def __init__(self, name):
        self.name, self.file = name, f"lecture_4/{name}.py"
        self.model = "model.ckpt" if name == "lightning_training" else "model.pt"
        self.network = ("--size", 8, "--width", 8) if name == "image_diffusion" else FIELDS

    def write_data(self, path, seed=0):
        """Three samples. The first two hold the extremes, and the seed changes only the third."""
        values = np.random.default_rng(seed).integers(1, 255, (3, 8, 8)).astype("u1")
        values[:2] = np.array([0, 255])[:, None, None]
        path.mkdir(exist_ok=True)
        if self.name == "image_diffusion":
            np.savez(path / "x.npz", images=values[:, None], labels=[0, 1, 1])
            return path / "x.npz"
        for split in ("train", "val"):
            (path / split).mkdir(exist_ok=True)
            for i, field in enumerate(values):
                np.savez(path / split / f"{i}.npz", condition=field, target=field.T)
        return path

    def flags(self, out, steps):
        self.data = self.write_data(out.with_name("data"))
        return "--steps", steps, "--samples", 2, "--data", self.data, *self.network

    def train(self, out, steps, *flags):
        return run_here(self.file, out, *self.flags(out, steps), *flags)

    def resume(self, out, steps, *flags):
        return run_here(self.file, out, "--steps", steps, "--resume", out / self.model, *flags)

    def use(self, out, *flags):
        return run_here(self.file, out, "--checkpoint", out / self.model, "--samples", 3, *flags)

    def stored(self, path):
        """A checkpoint's steps, and its weights with their average and the optimiser's state."""
        saved = torch.load(path / self.model if path.is_dir() else path)
        if "losses" in saved:
            steps, parts = len(saved["losses"]), [saved["weights"], saved["ema"]["weights"]]
            parts += saved["optimizer"]["state"].values()
        else:
            steps, parts = saved["global_step"], [saved["state_dict"]]
            parts += saved["optimizer_states"][0]["state"].values()
        tensors = [v.flatten() for part in parts for v in part.values() if torch.is_tensor(v)]
        return steps, torch.cat(tensors).tolist()


@pytest.fixture(params=["image_diffusion", "conditional_diffusion", "lightning_training"])
def script(request, monkeypatch):
    if request.param == "lightning_training":
        pytest.importorskip("lightning")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda fig, file, **_: file.write(b"?"))
    return Script(request.param)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def during_update(number, action, monkeypatch):
    updates, step = count(1), Muon.step

    def step_then_act(self, closure=None):
        loss = step(self, closure)
        if next(updates) == number:
            action()
        return loss

    monkeypatch.setattr(Muon, "step", step_then_act)


def contents(folder):
    return [path.read_bytes() for path in folder.rglob("*") if path.is_file()]


def test_a_folder_in_use_is_refused_before_any_training(script, out, monkeypatch):
    script.train(out, 1)
    before = sorted(contents(out))
    during_update(1, partial(pytest.fail, "it trained"), monkeypatch)
    with FileLock(out / ".cis6270.lock"):
        attempts = [partial(script.train, out, 2), partial(script.resume, out, 2)]
        attempts += [partial(script.use, out), partial(run_here, "lecture_3/sampling.py", out)]
        for attempt in attempts:
            with pytest.raises(InputError, match="out is in use by another run"):
                attempt()
        assert sorted(contents(out)) == before


@posix
def test_two_terminals_then_a_clusters_sigterm(script, out):
    """With real processes: the second is refused, and the first saves, says so and fails."""
    command = [sys.executable, ROOT / script.file, *script.flags(out, 10**6), "--out", out]
    started = "import cis6270.training as t, runpy, sys; t.SAVE_SECONDS = 0.2; del sys.argv[0]; "
    started += "runpy.run_path(sys.argv[0], run_name='__main__')"
    first = subprocess.Popen(
        [*map(str, [command[0], "-c", started, *command[1:], "--quiet"])],
        stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True,
    )  # fmt: skip
    try:
        while first.poll() is None and not (out / script.model).exists():
            time.sleep(0.05)
        with pytest.raises(InputError, match="in use"):
            script.train(out, 1)
        first.terminate()
        said = first.communicate(timeout=60)[1]
    finally:
        first.kill()
    steps, _ = script.stored(out)
    assert first.returncode == 1
    assert said.splitlines()[-1] == f"interrupted by SIGTERM: step {steps} is saved; see --resume"
    script.resume(out, steps + 1)  # the folder is free again


@posix
@pytest.mark.parametrize("name, at", [("SIGINT", 2), ("SIGTERM", 3), ("SIGHUP", 4), ("SIGUSR1", 5)])
def test_a_request_to_stop_saves_and_resumes_exactly(
    script, name, at, out, monkeypatch, default_signals
):
    script.train(out, 5)
    whole = script.stored(out)
    during_update(at, partial(signal.raise_signal, signal.Signals[name]), monkeypatch)
    with pytest.raises((KeyboardInterrupt, SystemExit), match=f"step {at} is saved"):
        script.train(out, 5)
    assert script.stored(out)[0] == at
    assert script.stored(out / script.model.replace(".", "-1.")) == whole
    assert not (out / "run.json").exists()  # it went with the earlier model
    if at < 5:
        script.resume(out, 5)
    assert script.stored(out) == whole


@posix
def test_under_nohup_a_hangup_is_ignored(out, monkeypatch, default_signals):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    during_update(1, partial(signal.raise_signal, signal.SIGHUP), monkeypatch)
    (script := Script("image_diffusion")).train(out, 2)
    assert script.stored(out)[0] == 2


def test_a_crash_keeps_the_last_timed_save_which_resumes_exactly(script, out, monkeypatch):
    script.train(whole := out.with_name("whole"), 7)
    monkeypatch.setattr(training, "SAVE_SECONDS", 0)
    during_update(5, lambda: 1 / 0, monkeypatch)
    with pytest.raises(ZeroDivisionError):
        script.train(out, 7)
    assert script.stored(out)[0] == 4
    script.resume(out, 7)
    assert script.stored(out) == script.stored(whole)


def test_a_run_that_fails_before_its_first_save_moves_nothing(script, out, monkeypatch):
    script.train(out, 1)
    before = script.stored(out), record(out)
    during_update(1, lambda: 1 / 0, monkeypatch)
    with pytest.raises(ZeroDivisionError):
        script.train(out, 2)
    assert (script.stored(out), record(out)) == before


def test_nothing_that_training_made_is_replaced(script, out):
    script.train(out, 2)
    first, made = record(out), contents(out)
    script.use(out)
    assert json.loads((out / "earlier/1/run.json").read_bytes()) == first
    assert record(out)["config"]["checkpoint"] and record(out)["config"]["steps"] == 2
    run_here("lecture_3/preconditioning.py", out, "--steps", 2)
    script.train(out, 1, "--seed", 1)
    now = contents(out)
    assert all(now.count(data) >= made.count(data) for data in made)


def test_scores_that_took_training_are_kept(out):
    for steps in (2, 1):
        run_here("lecture_5/masked_diffusion.py", out, "--steps", steps, "--samples", 2)
    assert record(out / "earlier/1")["config"]["steps"] == 2


def test_a_folder_without_a_model_is_simply_replaced(out):
    for _ in range(2):
        with OutputFolder(out).writing("a.png") as file:
            file.write(SIGNATURE.encode())
    assert [path.name for path in out.iterdir()] == ["a.png"]
    (out / "a.png").write_bytes(b"the user's own")
    OutputFolder(out).path_for("a.png")
    assert (out / "earlier/1/a.png").read_bytes() == b"the user's own"


@pytest.mark.parametrize("classes", [(), ("0.0", "1.0")], ids=["labels dropped", "floats"])
def test_a_checkpoint_resumes_with_its_classes_as_version_0_2_read_them(classes, out):
    (script := Script("image_diffusion")).train(out, 1)
    saved = torch.load(out / "model.pt")
    if not classes:
        np.savez(script.data, images=np.load(script.data)["images"])
        run_here(script.file, out, "--steps", 1, "--data", script.data, *script.network)
        saved = torch.load(out / "model.pt")
        script.write_data(out.with_name("data"))
    del saved["data_sketch"]
    torch.save({**saved, "config": {**saved["config"], "classes": classes}}, out / "model.pt")
    script.resume(out, 2, "--samples", 2)
    assert torch.load(out / "model.pt")["config"]["classes"] == list(classes)


def test_each_new_model_keeps_the_one_before(out):
    for run in b"012":
        folder = OutputFolder(out)
        for _ in range(2):
            with folder.writing("model.pt") as file:
                file.write(bytes([run]))
    kept = {path.name: path.read_bytes() for path in out.glob("*.pt")}
    assert kept == {"model-1.pt": b"0", "model-2.pt": b"1", "model.pt": b"2"}


def test_a_resume_takes_moved_data_and_refuses_other_data(script, out):
    script.train(whole := out.with_name("whole"), 2)
    script.train(out, 1)
    other = script.write_data(out.with_name("other"), seed=1)
    with pytest.raises(InputError, match="cannot resume on .*other.*: the data were .*data"):
        script.resume(out, 2, "--data", other)
    shutil.move(out.with_name("data"), moved := out.with_name("moved"))
    script.write_data(out.with_name("data"), seed=1)
    with pytest.raises(InputError, match="the data have changed"):
        script.resume(out, 2)
    script.resume(out, 2, "--data", moved / script.data.relative_to(out.with_name("data")))
    assert script.stored(out) == script.stored(whole)


def test_a_model_of_synthetic_data_does_not_resume_on_files(script, out):
    size = ("--size", 16) if "--size" not in script.network else ()
    run_here(script.file, out, "--steps", 1, "--samples", 2, *script.network, *size)
    with pytest.raises(InputError, match="synthetic|channels"):
        script.resume(out, 2, "--data", script.write_data(out.with_name("data")))


def test_a_flag_is_obeyed_or_refused(script, out):
    script.train(out, 2, "--seed", 3)
    images = script.name == "image_diffusion"
    refused = {
        partial(script.resume, out, 3, "--seed", 7): "--seed is 3 there and 7 here",
        partial(script.resume, out, 2): "has made 2 steps",
        partial(script.use, out, "--steps", 9): "--steps would have no effect",
        partial(script.use, out, "--precision", "float32"): "--precision would have no effect",
        partial(script.use, out, "--data", script.data, "--size", 64): "size",
        partial(script.use, out, "--size", 64): "size",
    }
    if not images:
        refused[partial(script.use, out, "--seed", 7)] = "--validation-seed"
        refused[partial(script.resume, out, 3, "--plateau-patience", 9)] = "0 there and 9 here"
        refused[partial(script.resume, out, 3, "--monitor", "psnr")] = "loss there and psnr here"
    if script.name == "lightning_training":
        refused[partial(script.use, out, "--devices", 2)] = "--devices would have no effect"
    for attempt, says in refused.items():
        with pytest.raises(InputError, match=says):
            attempt()
    script.resume(out, 3)
    assert record(out)["config"]["seed"] == 3
    script.resume(out, 4, "--seed", 3)


@pytest.mark.parametrize("name", ["image_diffusion", "conditional_diffusion"])
def test_a_file_with_no_sketch_still_refuses_data_that_it_can_tell_apart(name, out):
    (script := Script(name)).train(out, 1)
    saved = torch.load(out / "model.pt")
    del saved["data_sketch"]
    torch.save(saved, out / "model.pt")
    other = script.write_data(out.with_name("other"), seed=1)
    if name != "image_diffusion":  # their scales give fields away
        np.savez(other / "train/0.npz", condition=np.full((8, 8), -5), target=np.zeros((8, 8)))
    with pytest.raises(InputError, match="cannot resume"):
        script.resume(out, 2, "--data", other)


@given(st.integers(0, 99), st.sampled_from([2, 50, 20_000]))
def test_a_sketch_sees_one_changed_item_but_neither_order_nor_rounding(seed, n):
    torch.manual_seed(seed)
    x, labels, order = torch.rand(n, 1, 4, 4), torch.arange(n) % 10, torch.randperm(n)
    same = partial(same_data, sketch([x, labels]))
    assert same(sketch([x[order] + 1e-7 * torch.randn_like(x), labels[order]]))
    assert not same(sketch([torch.cat([x[:-1], torch.rand(1, 1, 4, 4)]), labels]))
    assert not same(sketch([x, labels.roll(1)])) and not same(sketch([x[1:], labels[1:]]))


def refuse_renames(times, monkeypatch):
    """As Windows does while a scanner holds the old checkpoint."""
    tries, replace = count(1), os.replace

    def held(old, new):
        if "model.pt" in (os.path.basename(old), os.path.basename(new)) and next(tries) <= times:
            raise PermissionError(13, "Access is denied")
        replace(old, new)

    monkeypatch.setattr(os, "replace", held)
    monkeypatch.setattr(files, "PAUSES", [0] * 3)


@pytest.mark.parametrize("how", ["resume", "train"])
def test_a_refused_rename_loses_nothing(how, out, monkeypatch):
    (script := Script("image_diffusion")).train(out, 1)
    with monkeypatch.context() as patch:
        refuse_renames(1, patch)
        getattr(script, how)(out, 2)
    assert script.stored(out)[0] == 2
    refuse_renames(99, monkeypatch)
    with pytest.raises(OSError, match="cannot replace .*model.pt .*the new file is") as refusal:
        getattr(script, how)(out, 3)
    new = out / str(refusal.value).split()[-1]
    assert (script.stored(out)[0], script.stored(new)[0]) == (2, 3)


SRUN = """
import runpy, sys, torch
from lecture_4.helpers.experiments import Experiment
draw = Experiment.draw_batch
def noted(*args):
    print("first draw", torch.initial_seed(), file=sys.stderr)
    return draw(*args)
Experiment.draw_batch = noted
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@posix
def test_lightnings_ranks_differ_under_srun_and_only_the_first_writes(out):
    """Two processes with the variables that srun sets, which do not include RANK."""
    pytest.importorskip("lightning")
    script = Script("lightning_training")
    flags = *script.flags(out, 1), "--samples", 3, "--devices", 2, "--out", out, "--quiet"
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "train"}
    job |= {"SLURM_JOB_ID": "1", "SLURM_NODEID": "0", "GLOO_SOCKET_IFNAME": "lo"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def task(rank):
        return python(
            "-c", SRUN, ROOT / script.file, *flags, **job, SLURM_PROCID=rank, SLURM_LOCALID=rank
        )

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(task, "01")
    seeds = [done.stderr.split("first draw")[1].split()[0] for done in (first, second)]
    assert seeds[0] != seeds[1] and "loss" in first.stdout and "loss" not in second.stdout
    assert [path.name for path in out.glob("*.ckpt")] == ["model.ckpt"]
