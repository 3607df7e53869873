"""The conditional process, and the script that trains it, validates it and predicts with it."""

import math
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from field_spies import as_dictionary, through_the_door
from helpers import ROOT, close, double, identical, python, record, reference, run_here

from cis6270.checkpoints import save_checkpoint
from cis6270.console import InputError
from cis6270.field_settings import PRESETS
from cis6270.optimizers import autocast
from cis6270.training import EMA, Trainer
from lecture_4.conditional_diffusion import Process, evaluate, loss_at, sample_seed
from lecture_4.conditional_unet import UnetConvNextBlock
from lecture_4.helpers.batches import as_batch, fit_scales, model_channels
from lecture_4.helpers.dictionaries import from_unit
from lecture_4.helpers.field_figures import panel_figures, worth_drawing
from lecture_4.helpers.field_files import read_fields
from lecture_4.helpers.fields import Scale, to_unit
from lecture_4.helpers.storms import synthetic_storms
from lecture_4.masked_loss import fill_from_era5, masked_mse
from lecture_4.storm_metrics import batch_scores

STORMS = synthetic_storms(5, 16)
BATCH = as_batch(STORMS, fit_scales(STORMS))
SMALL = {"dim": 4, "dim_mults": (1, 2), "sampling_steps": 3, "ensemble_size": 2}
OWN = "--samples", 4, "--dim", 4, "--batch-size", 2, "--sampling-steps", 2, "--validate-every", 2
TINY = *OWN, "--size", 16
PLAIN = "--preset", "plain"
run = partial(run_here, "lecture_4/conditional_diffusion.py")


@reference("latent_seeds")
def test_reference_seeds(case):
    assert (
        sample_seed(case.validation_seed, case.sample_id, case.ensemble_index) == case.want["seed"]
    )


@reference("masked_loss")
def test_reference_masked_loss(case):
    names = {"target": case.target, "target_mask": case.target_mask, "era5_wind_speed": case.era5}
    batch = {
        k: double(v).view(2, 1, 1, 3)
        for k, v in {**names, "era5_wind_speed_mask": case.era5_mask}.items()
    }
    filled, weight = fill_from_era5(through_the_door(batch), case.unobserved_loss_weight)
    filled, weight = to_unit(filled).view(2, 3), weight.view(2, 3)
    close(filled, case.want["filled_target"], case)
    close(weight, case.want["pixel_weight"], case)
    factor = double(case.want["min_snr_weight"])[:, None]
    loss = masked_mse(double(case.squared_error).view(2, 3).sqrt(), 0 * filled, weight, factor)
    close(loss * weight.sum() / (factor * weight).sum(), case.want["loss"], case)  # its denominator


def test_an_empty_or_broadcast_mask():
    x = torch.ones(1, 3, 2, 2, requires_grad=True)
    assert masked_mse(x, torch.zeros(1, 3, 2, 2), torch.ones(1, 1, 2, 2)) == 1
    masked_mse(x, torch.zeros(1, 3, 2, 2), torch.zeros(1, 1, 2, 2)).backward()
    assert (x.grad == 0).all()


@pytest.mark.parametrize("fill", ["model", "era5", "middle"])
def test_what_is_unobserved_has_no_effect(fill):
    process = Process(**SMALL, fill=fill, min_snr_gamma=5.0, condition_dropout=0.2)
    whole = as_dictionary(BATCH)
    holes = {**whole, "target": whole["target"].where(whole["target_mask"], math.nan)}
    holes["condition"] = whole["condition"].clone()
    holes["condition"][:, :4] = whole["condition"][:, :4].where(whole["condition_mask"], math.nan)
    losses = []
    for batch in (whole, holes):
        torch.manual_seed(0)
        with autocast(torch.device("cpu"), "bfloat16"):
            losses.append(process(batch))
    losses[1].backward()
    assert losses[0] == losses[1] and all(p.grad.isfinite().all() for p in process.parameters())
    for mask in ("target_mask", "condition_mask"):
        with pytest.raises(ValueError, match="NaN"):
            process({**holes, mask: torch.ones_like(whole[mask])})


def test_the_network_is_trained_on_the_closed_form_noise():
    process, k = (
        Process(**SMALL, prediction_type="epsilon", schedule="linear"),
        torch.full([5], 207),
    )
    process.model.forward = lambda x, k, condition: (x - 0.800101 * BATCH.target) / 0.599865
    assert loss_at(process, BATCH, k, torch.randn(5, 1, 16, 16)) < 1e-10
    assert BATCH.condition_and_mask()[:, -1].unique().tolist() == [0, 1]


@pytest.mark.parametrize("solver", ["ddpm", "ddim"])
def test_validation_ignores_run_batch_size_and_order(solver):
    process = Process(**SMALL, solver=solver, batch_size=5, condition_dropout=0.1, guidance=2.0)
    members, order = process.reconstruct(BATCH), torch.tensor([3, 0])
    close(process.reconstruct(BATCH.take(order)), members[:, order], atol=1e-4)
    assert members.min() >= 0 and members.max() <= 1 and not torch.equal(members[0], members[1])
    other = Process(process.settings, batch_size=2)
    other.load_state_dict(process.state_dict())
    reverse = BATCH.take(torch.arange(5).flip(0))
    assert evaluate(other, reverse, 9) == pytest.approx(
        evaluate(process, BATCH, 9), rel=1e-3, nan_ok=True
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_casting_the_model_leaves_the_schedule_alone(dtype):
    sigma = Process(**SMALL, schedule="linear").to(dtype).scheduler.sigma(torch.tensor(1))
    assert sigma.dtype == torch.float32
    close(sigma, 0.01, rtol=1e-5)


def test_nothing_that_moves_to_a_device_is_float64():
    process = Process(**SMALL)
    moved = [
        *BATCH.tensors().values(),
        *process.parameters(),
        *process.buffers(),
        BATCH.condition_and_mask(),
    ]
    assert torch.float64 not in {getattr(value, "dtype", None) for value in moved}


def test_another_schedule_is_refused():
    saved = Process(**SMALL, schedule="linear").state_dict()
    for changes, says in (
        ({"schedule": "cosine"}, "linear there and cosine here"),
        ({"num_timesteps": 500}, "1000 there and 500 here"),
        ({"prediction_type": "epsilon"}, "v there and epsilon here"),
        ({"condition_channels": 9}, "18 there and 9 here"),
    ):
        with pytest.raises(InputError, match=says):
            Process(**SMALL, **{"schedule": "linear", **changes}).load_state_dict(saved)
    del saved["_extra_state"]
    with pytest.raises(InputError, match="no schedule coefficients"):
        Process(**SMALL, schedule="linear").load_state_dict(saved)


def test_channels_are_derived_in_one_place():
    process = Process(**SMALL, condition_channels=24, generated_channels=1, model_channels=25)
    assert (process.model.channels, process.model_out_dim) == (25, 1)
    with pytest.raises(InputError, match="26.*24.*1.*25"):
        Process(**SMALL, condition_channels=24, model_channels=26)
    with pytest.raises(InputError, match="17.*24"):
        process(BATCH)
    assert all(
        s.condition_channels + 1 == model_channels(s.bands, s.era5) for s in PRESETS.values()
    )


def test_robust_scale_is_four_standard_deviations():
    scale = Scale.fit(3 + 2 * torch.randn(400, 1, 20, 20), "x", robust=True)
    close([scale.offset, scale.scale], [-5, 16], atol=0.2)


@pytest.mark.parametrize("flags", [PLAIN, (), ("--no-ema", "--monitor", "crps_ms")])
def test_resuming_is_exact(flags, tmp_path):
    flags = *TINY, *flags, "--plateau-patience", 0, "--ensemble-size", 2
    run(tmp_path / "whole", "--steps", 6, *flags)
    run(tmp_path, "--steps", 3, *flags)
    run(tmp_path, "--steps", 6, "--samples", 4, "--resume", tmp_path / "model.pt")
    first, second = (torch.load(folder / "model.pt") for folder in (tmp_path, tmp_path / "whole"))
    assert first["schedule"] == second["schedule"] and torch.equal(
        first["losses"], second["losses"]
    )
    assert first["validations"] == second["validations"]
    assert [row["step"] for row in first["validations"]] == [2, 4, 6]
    identical(
        *([s["weights"], s["ema"]["weights"], s["optimizer"]["state"]] for s in (first, second))
    )
    with pytest.raises(InputError, match="cosine there and linear here"):
        run(tmp_path, "--checkpoint", tmp_path / "model.pt", "--schedule", "linear")


def test_own_fields_are_trained_on_and_predicted_in_their_units(tmp_path):
    draws = np.random.default_rng(0)
    for split, top in (("train", 110), ("val", 900)):
        (tmp_path / split).mkdir()
        for name in "abc":
            target = np.linspace(100, top, 90).reshape(9, 10)
            target[4] = np.nan
            np.savez(
                tmp_path / split / name, condition=draws.normal(size=(2, 9, 10)), target=target
            )
    report = run(tmp_path / "out", "--steps", 2, "--data", tmp_path, *OWN, *PLAIN)
    assert "eye_mae_ms" not in report and report["reconstruction_mae_ms"] > 100
    np.savez(tmp_path / "new.npz", condition=draws.normal(size=(2, 7, 7)))
    run(
        tmp_path / "out",
        "--checkpoint",
        tmp_path / "out/model.pt",
        "--predict",
        tmp_path / "new.npz",
    )
    members = np.load(tmp_path / "out/predictions/new.npz")["members"]
    assert (
        members.shape == (4, 1, 7, 7) and 100 <= members.min() < members.max() <= 110
    )  # train's range
    with pytest.raises(InputError, match="eye_mae_ms is undefined"):
        run(tmp_path / "out", "--data", tmp_path, "--monitor", "eye_mae_ms", *OWN)
    for arrays in (
        {"condition": [[1]]},
        {"condition": [[1]], "target": [[-1e34]]},
        {"condition": [[1]], "target": [[1]]},
    ):
        np.savez(tmp_path / "val/d.npz", **arrays)
        with pytest.raises(InputError, match="d.npz"):
            read_fields(tmp_path / "val")


def write_fields(folder, values):
    """Fields whose target, in its own units, is 10 + 20 x their condition, which is uniform."""
    folder.mkdir(parents=True)
    for index, value in enumerate(values):
        condition = np.full((8, 8), value, "f4")
        np.savez(folder / f"{index}.npz", condition=condition, target=10 + 20 * condition)
    return folder


@pytest.fixture
def trained(tmp_path):
    """The flags of a model whose scales take conditions 0 to 1, and targets 10 to 30."""
    write_fields(tmp_path / "data/train", [0, 1])
    write_fields(tmp_path / "data/val", [0.25] * 4 + [0.75])
    flags = "--data", tmp_path / "data", "--prediction-type", "x0", "--condition-dropout", 0.1
    run(tmp_path / "model", "--steps", 1, *OWN, *PLAIN, *flags)
    return "--checkpoint", tmp_path / "model/model.pt"


@pytest.fixture
def copying(trained, monkeypatch):
    """From here on the network's estimate is its condition, which is the right answer."""
    forward = UnetConvNextBlock.forward

    def copy(net, x, k, condition):  # the cells before training have a wider network
        return condition[:, :1] if net.dim == 4 else forward(net, x, k, condition)

    monkeypatch.setattr(UnetConvNextBlock, "forward", copy)
    return trained


@pytest.mark.parametrize("scale, want", [(1, [15, 22]), (2, [10, 24]), (0, [20, 20])])
def test_predictions_are_guided_and_in_the_targets_units(scale, want, copying, tmp_path):
    new = write_fields(tmp_path / "new", [0.25, 0.6])
    report = run(tmp_path, *copying, "--predict", new, "--guidance", scale, "--ensemble-size", 3)
    saved = [np.load(tmp_path / f"predictions/{index}.npz") for index in range(2)]
    close([file["mean"].mean() for file in saved], want, rtol=1e-5)
    assert saved[1]["members"].shape == (3, 1, 8, 8) and report["files"] == 2


def test_a_checkpoint_is_scored_on_other_data_with_its_own_scales(copying, tmp_path):
    for split in ("train", "val"):
        write_fields(tmp_path / "other" / split, [0.5, 0.6])
    report = run(tmp_path, *copying, "--data", tmp_path / "other", "--guidance", 0)
    close([report["reconstruction_mae_ms"], report["l1"]], [1, 1 / 20], rtol=1e-5)


def test_only_training_has_to_fit_a_backward_pass(copying, tmp_path, monkeypatch):
    monkeypatch.setattr("lecture_4.helpers.limits.step_bytes", lambda *_: 2**40)
    run(tmp_path, *copying)
    run(tmp_path, *copying, "--predict", tmp_path / "data/val")
    with pytest.raises(InputError, match="the limit is"):
        run(tmp_path, "--resume", copying[1], "--steps", 2)


def test_earlier_predictions_are_kept(copying, tmp_path):
    for value in (0, 1):
        run(tmp_path, *copying, "--predict", write_fields(tmp_path / f"new{value}", [value]))
    files = [tmp_path / folder / "predictions/0.npz" for folder in ("earlier/1", "")]
    close([np.load(file)["mean"].mean() for file in files], [10, 30])


@pytest.mark.parametrize(
    "flags, error",
    [
        ((), 0),
        (("--guidance", 0), 5),
        (("--guidance", 0, "--samples", 2), 5),
        (("--guidance", 0.5), 2.5),
    ],
)
def test_the_report_scores_the_held_out_fields(flags, error, copying, tmp_path):
    report = run(tmp_path, *copying, *flags)
    close([report["reconstruction_mae_ms"], report["l1"]], [error, error / 20], atol=1e-5)
    assert report["loss"] < 1e-10 and report["condition channels, with the mask"] == 2
    assert report["data"] == str(tmp_path / "data")


@pytest.mark.parametrize(
    "flags, highest",
    [((), 0.5), (("--samples", 4), -0.5), (("--batch-size", 1), 0.5)],
)
def test_the_flags_say_how_many_fields_are_sampled(flags, highest, copying, tmp_path):
    close(run(tmp_path, *copying, *flags)["raw_sample_max"], highest, atol=1e-5)  # the fifth's


@pytest.mark.parametrize("flags", [(), ("--reconstruction-batches", 1)])
def test_even_a_trial_samples_every_file(flags, copying, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda trainer, _: trainer.losses.append(0.0))
    flags = "--resume", copying[1], "--steps", 2, "--samples", 5, *flags
    close(run(tmp_path, *flags)["raw_sample_max"], 0.5, atol=1e-5)


@pytest.mark.parametrize("flags", [("--data", "."), ("--samples", 3), ("--seed", 1)])
def test_flags_that_prediction_cannot_obey_are_refused(flags, tmp_path):
    with pytest.raises(InputError, match=f"{flags[0]} would have no effect"):
        run(tmp_path, "--checkpoint", "m.pt", "--predict", tmp_path, *flags)
    with pytest.raises(InputError, match="give --checkpoint too"):
        run(tmp_path, "--predict", tmp_path)


@pytest.mark.parametrize("monitor, sampled", [("loss", 2), ("l1", 10)])
def test_the_rate_falls_when_the_monitored_score_stalls(monitor, sampled, tmp_path):
    """An average that never moves: validations at steps 2, 4 and 6, of which two bring no gain."""
    flags = *PLAIN, "--ema-decay", 1, "--plateau-patience", 0, "--lr", 0.04, "--monitor", monitor
    with (
        mock.patch.object(EMA, "update", autospec=True) as update,
        mock.patch("lecture_4.storm_metrics.batch_scores", wraps=batch_scores) as scored,
    ):
        run(tmp_path, "--steps", 7, *TINY, *flags)
    saved = torch.load(tmp_path / "model.pt")
    assert saved["optimizer"]["param_groups"][0]["lr"] == 0.01 and update.call_args[0][0].decay == 1
    assert scored.call_count == sampled  # two batches at the end; for l1, on four more occasions


def test_the_seed_changes_the_model_and_a_checkpoint_repeats_its_report(tmp_path):
    reports = [run(tmp_path / str(seed), "--steps", 1, *TINY, "--seed", seed) for seed in (0, 1)]
    again = run(tmp_path, "--checkpoint", tmp_path / "1/model.pt", "--samples", 4)
    assert reports[0]["loss"] != reports[1]["loss"] == again["loss"]


@pytest.mark.parametrize(
    "preset, steps, flags, scores, verdicts",
    [
        ("small", 9000, (), (0.84, 0.81, 0.31), ["ok", "ok", "ok"]),
        ("small", 9000, (), (0.86, 1.21, 0.29), ["MISS", "MISS", "MISS"]),
        ("small", 9000, (), (0.5, 0.79, 0.5), ["ok", "MISS", "ok"]),
        ("small", 20, (), (0.9, 0.5, 0), ["skipped"] * 3),
        ("small", 9000, ("--solver", "ddpm"), (0.9, 0.5, 0), ["skipped"] * 3),
        ("small", 9000, ("--samples", 2), (0.9, 0.5, 0), ["skipped"] * 3),
        ("plain", 9000, (), (0.9, 0.5, 0), ["skipped", "skipped", "MISS"]),
    ],
)
def test_the_claims_are_judged_by_the_checkpoints_steps(
    preset, steps, flags, scores, verdicts, tmp_path, monkeypatch
):
    """An untrained model of the default size, in a file that says it has made so many steps."""
    config = {"settings": asdict(PRESETS[preset]), "scales": fit_scales(STORMS), "data": None}
    state = {"weights": Process(preset=preset).state_dict(), "losses": torch.ones(steps)}
    save_checkpoint(tmp_path / "m.pt", "conditional_diffusion", config, state)
    names = "crps_over_regression", "spread_over_ideal", "mae_skill_vs_era5"
    summary = {"crps_ms": 2 * scores[0], "regression_mae_ms": 2.0, "loss": 1.0}
    summary |= dict(zip(names[1:], scores[1:], strict=True))
    monkeypatch.setattr("lecture_4.storm_metrics.summarise", lambda _: summary)
    monkeypatch.setattr("lecture_4.helpers.field_results.panel_figures", lambda *_: ())
    monkeypatch.setattr("cis6270.console.progress", lambda items, *_: items[:0])
    with pytest.raises(SystemExit) if "MISS" in verdicts else nullcontext():
        run(tmp_path, "--checkpoint", tmp_path / "m.pt", *flags)
    assert [record(tmp_path)["checks"][name] for name in names] == verdicts


def test_the_panels_show_each_field_in_its_own_units(monkeypatch):
    process, physical = Process(**SMALL, residual=True), BATCH.target_physical[:4, 0]
    (offset,), (scale,) = BATCH.scale
    process.sample = lambda b: from_unit(torch.stack([0 * b.target, 0 * b.target + 0.5]))
    process.regress = lambda b: (0 * b.target + 1, None)
    monkeypatch.setattr("lecture_4.helpers.field_figures.field_panels", lambda _, *drawn: drawn)
    maps, unit = dict(panel_figures(process, BATCH))["panels"]
    close(maps["one sample"].unique(), offset)
    close(maps["another"].unique(), offset + scale / 2)
    close(maps["ensemble mean"].unique(), offset + scale / 4)
    close(maps["regression"].unique(), offset + scale)
    close(maps["error"], offset + scale / 4 - physical, atol=1e-4)
    close(maps["ERA5"], STORMS.era5_wind_speed[:4])
    assert unit == "m/s"


def test_the_panels_pass_over_patches_that_are_mostly_gaps():
    seen = torch.ones_like(BATCH.target_mask)
    seen[1, :, 2:] = False
    patches = replace(BATCH, truth=None, target_mask=seen)
    assert [name[-1] for name in worth_drawing(patches).sample_id] == ["0", "2", "3", "4"]


def test_a_batch_and_its_dictionary_give_the_same_loss_and_samples():
    process, results = Process(**SMALL, fill="era5"), []
    for batch in (BATCH, as_dictionary(BATCH)):
        torch.manual_seed(0)
        results.append([process(batch), process.reconstruct(batch)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_cells_before_training_show_what_they_say(tmp_path):
    report = run(tmp_path, "--steps", 1, *TINY)
    gaps = synthetic_storms(4, 16).target.isnan().float().mean()
    assert report["channels into the regression"] == 17 + 1
    assert report["channels into the denoiser"] == 1 + 17 + 1 + 2
    close(report["share of pixels in a gap"], gaps)
    close(report["share of pixels that the guess changed"], gaps)
    assert len(set(report["with fresh noise"])) == 3
    assert len(set(report["with each storm's own noise"])) == 1
    assert report["mean gap, among four against alone"] < 1e-5
    assert report["mean gap between its two members"] > 1e-2


def test_without_lightning_the_script_says_how_to_install_it(tmp_path):
    (tmp_path / "lightning.py").write_text("raise ModuleNotFoundError(name='lightning')")
    done = python(
        ROOT / "lecture_4/lightning_training.py", cwd=tmp_path, ok=False, PYTHONPATH=str(tmp_path)
    )
    assert len(done.stderr.splitlines()) == 1 and 'pip install -e ".[lightning]"' in done.stderr
