import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, close, make_run, python, record, run_here
from PIL import Image
from plain_image_unet import plain_unet

from cis6270.checkpoints import load_checkpoint, save_checkpoint
from cis6270.console import InputError
from cis6270.data import ImageSet, load_images, save_images, toy_dataset
from cis6270.training import Trainer
from lecture_4 import image_diffusion as img
from lecture_4.helpers.image_drawing import draw_and_save
from lecture_4.helpers.image_search import search_in_parts
from lecture_4.image_diffusion import ImageModel, Settings, UNet, load_model

run = partial(run_here, "lecture_4/image_diffusion.py")
TINY = "--samples", 4, "--size", 8, "--width", 8
KILLED_IN_SAVE = """
import os, runpy, sys, cis6270.training
cis6270.training.SAVE_SECONDS, saves = 0, []
def die_on_the_fourth(descriptor):
    saves.append(descriptor)
    if len(saves) == 4:
        os.ftruncate(descriptor, 999)
        os._exit(9)
os.fsync, sys.argv = die_on_the_fourth, sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_killed_in_a_save_it_resumes_bit_for_bit(tmp_path):
    script, cut = ROOT / "lecture_4/image_diffusion.py", tmp_path / "cut"
    python("-c", KILLED_IN_SAVE, script, "--steps", 6, *TINY, "--out", cut, ok=False)
    assert len(load_checkpoint(cut / "model.pt", "image_diffusion")["losses"]) == 3
    run(cut, "--steps", 6, "--samples", 4, "--resume", cut / "model.pt")
    run(tmp_path, "--steps", 6, *TINY)
    resumed, whole = (torch.load(folder / "model.pt") for folder in (cut, tmp_path))
    for key in ("weights", "ema", "optimizer", "losses"):
        torch.testing.assert_close(resumed[key], whole[key], rtol=0, atol=0)
    with pytest.raises(InputError, match="channels is 1 there and 3 here"):
        run(cut, "--steps", 9, "--channels", 3, "--resume", cut / "model.pt")


def test_own_colour_images_then_sampling_and_scoring_later(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for i in range(5):
        Image.fromarray(np.full((20, 30, 3), (50 * i, 9, 9), "u1")).save(photos / f"{i}.png")
    run(tmp_path, "--steps", 2, "--samples", 4, "--size", 9, "--width", 8, "--data", photos)
    run(tmp_path / "later", "--samples", 3, "--checkpoint", tmp_path / "model.pt")
    assert load_images(tmp_path / "later/samples.npz", 9)[0].shape == (3, 3, 9, 9)
    report = run_here(
        "lecture_5/fid.py",
        tmp_path,
        "--steps",
        1,
        "--samples",
        4,
        "--checkpoint",
        tmp_path / "model.pt",
    )
    assert report["counts: generated, real"] == [4, 5]
    saved = torch.load(tmp_path / "model.pt")
    saved["config"]["prediction_type"] = "v"
    torch.save(saved, tmp_path / "model.pt")
    with pytest.raises(InputError, match="prediction_type is v there and x0 here"):
        load_model(tmp_path / "model.pt")


def test_later_scripts_take_a_model_of_labelled_colour_images(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (9, 10, 10, 3))
    np.savez(tmp_path / "x.npz", images=images, labels=np.repeat(["cat", "$dog$", "eel"], 3))
    run(
        tmp_path,
        "--steps",
        2,
        "--samples",
        4,
        "--size",
        10,
        "--width",
        8,
        "--data",
        tmp_path / "x.npz",
    )
    for script in ("flow_matching", "distillation", "inverse_problems", "latent_diffusion"):
        flags = "--steps", 2, "--samples", 4, "--checkpoint", tmp_path / "model.pt"
        assert None not in run_here(f"lecture_5/{script}.py", tmp_path / script, *flags).values()


@pytest.mark.parametrize("size", [8, 13, 28, 70])
def test_any_size_and_seeded_samples(size):
    model = ImageModel(Settings(size=size, width=8))
    for weight in model.parameters():  # some layers start at zero, and would hide the others
        torch.nn.init.normal_(weight, std=0.1)
    images = model.draw(model.labels(3), steps=2, seeds=[1, 2, 3])
    assert images.shape == (3, 1, size, size) and images.abs().max() <= 1
    close(model.draw(model.labels(3)[2:], steps=2, seeds=[3]), images[2], atol=1e-4)
    assert all(value.dtype != torch.float64 for value in model.state_dict().values())


@pytest.mark.parametrize("height, width", [(8, 8), (13, 10), (10, 35)])
def test_the_network_against_a_plain_one(height, width):
    net = UNet(3, 4, 40, 8).double()
    x, t = torch.randn(2, 3, height, width).double(), torch.tensor([-0.4, 0.7]).double()
    assert net(x, t).abs().max() < 0.2  # its last layer starts at zero, but for the bias
    for weight in net.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    for given, meant in (([0, 3], [0, 3]), (None, [4, 4])):  # no label means "any", which is 4
        want = plain_unet(net.state_dict(), x, t, meant)
        close(net(x, t, given and torch.tensor(given)), want.detach(), atol=1e-5)


@pytest.mark.parametrize("size, halvings", [(8, 2), (32, 2), (33, 3), (64, 3), (128, 4)])
def test_the_network_goes_down_to_four_pixels(size, halvings):
    widths = [down.out_channels for down in UNet(1, 0, size, 8).down]
    assert widths == [12] + [16] * (halvings - 1)


def oracle(answers, size=8, **settings):
    """A model whose estimate for label i is always the grey `answers[i]`. The last is for "any"."""
    model = ImageModel(Settings(size=size, width=8, classes=tuple("abc"), **settings))
    model.calls = []

    def forward(x, t, condition=None):
        model.calls.append((t[0].item(), len(x)))
        return torch.tensor(answers)[condition].view(-1, 1, 1, 1).expand_as(x)

    model.forward = forward
    return model


def test_guidance_starts_from_any_class_and_samples_are_clipped():
    model = oracle([0.5, 0.2, -0.4, 0.1])
    for scale, want in {0: [0.1] * 3, 1: [0.5, 0.2, -0.4], 3: [1, 0.4, -1]}.items():
        close(model.draw([0, 1, 2], guidance=scale)[:, 0, 0, 0], want, atol=1e-6)
    close(model.draw([0], guidance=3, clip=None).mean(), 1.3)


@pytest.mark.parametrize("options, evaluations", [({}, 10), ({"steps": 3, "solver": "heun"}, 5)])
def test_the_grid_and_the_solver_are_those_asked_for(options, evaluations):
    (model := oracle([0.0] * 4)).draw([0], **options)
    assert len(model.calls) == evaluations
    close([model.calls[0][0], model.calls[-1][0]], [30, 0.06], rtol=1e-5)


def test_many_images_are_drawn_in_batches_and_keep_their_labels_and_seeds():
    model, starts = oracle([0.5, 0.2, -0.4, 0.1], size=256), []
    labels, seeds = model.labels(5), torch.tensor([9, 8, 7, 6, 9])
    images = model.draw(labels, 1, seeds=seeds, watch=lambda step: starts.append(step.x))
    close(images[:, 0, 0, 0], [0.5, 0.2, -0.4, 0.5, 0.2])
    assert [size for _, size in model.calls] == [2, 2, 1]
    assert torch.equal(starts[0][0], starts[2][0]) and not torch.equal(starts[0], starts[1])


@pytest.mark.parametrize("labels", [[0, 1], (0, 1), range(2), np.array([0, 1], "u1"), [0.0, 1.0]])
def test_a_path_may_be_a_string_and_labels_a_list(labels):
    model = load_model(str(ROOT / "tests/course/stored/image_diffusion_1.pt"))
    with torch.inference_mode():
        images = model.draw(labels, seeds=[3, 4])
    assert torch.equal(images, model.draw(torch.tensor([0, 1]), seeds=[3, 4]))
    assert model.draw([]).shape == (0, 1, 8, 8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_model_in_another_precision_draws_the_same_images(dtype):
    model = load_model(ROOT / "tests/course/stored/image_diffusion_1_labelled.pt")
    want = model.draw([1, 2], seeds=[3, 4])
    close(model.to(dtype).draw([1, 2], seeds=[3, 4]), want, atol=0.1)


@pytest.mark.parametrize(
    "labels, options, says",
    [
        ([4], {}, "from 0 to 3"), ([-1], {}, "from 0 to 3"), ([0.5], {}, "whole numbers"),
        ([[0]], {}, "whole numbers"), ([True], {}, "whole numbers"),
        ([0], {"seeds": [1, 2]}, "2 seeds for 1"), ([0], {"solver": "euler"}, "one of ddpm"),
    ],
)  # fmt: skip
def test_draw_refuses(labels, options, says):
    with pytest.raises(InputError, match=says):
        oracle([0.0] * 4).draw(labels, **options)


def test_a_model_without_classes_cannot_be_guided(tmp_path):
    model = ImageModel(Settings(size=8, width=8, classes=()))
    assert model.labels(3).tolist() == [0, 0, 0]
    with pytest.raises(InputError, match="no classes"):
        model.draw([0], guidance=2)
    np.save(tmp_path / "x.npy", np.arange(128, dtype="u1").reshape(2, 8, 8))
    with pytest.raises(InputError, match="--guidance would have no effect"):
        run(tmp_path, *TINY, "--data", tmp_path / "x.npy", "--guidance", 2)


def test_a_batch_keeps_images_with_their_labels_and_drops_one_label_in_ten():
    data = ImageSet(torch.arange(3.0).view(3, 1, 1, 1), torch.arange(3), tuple("abc"))
    images, labels = img.draw_batch(data, torch.device("cpu"), 20_000)
    close(labels.bincount() / 20_000, [0.3, 0.3, 0.3, 0.1], atol=0.012)
    assert ((images.flatten() == labels) | (labels == 3)).all()
    _, labels = img.draw_batch(data._replace(labels=None, classes=()), torch.device("cpu"))
    assert labels.tolist() == [0] * 64  # with no classes, 0 is "any"


def test_a_tiny_model_learns_which_picture_each_label_means(tmp_path):
    """The claim of class accuracy, small. Labels 100 and 200 are a dark and a light picture."""
    noise = torch.rand(64, 8, 8).mul(20).byte()
    bright = torch.arange(64) % 2
    np.savez(
        tmp_path / "x.npz",
        images=(noise + 40 + 150 * bright[:, None, None]).byte(),
        labels=100 + 100 * bright,
    )
    report = run(tmp_path, *TINY, "--steps", 60, "--samples", 20, "--data", tmp_path / "x.npz")
    images, labels = load_images(tmp_path / "samples.npz", 8)
    assert report["class_accuracy"] == 1 and labels.tolist() == [0, 1] * 10
    close([images[::2].mean(), images[1::2].mean()], [50 / 127.5 - 1, 200 / 127.5 - 1], atol=0.2)
    model, saved = load_model(tmp_path / "model.pt"), torch.load(tmp_path / "model.pt")
    assert model.settings.classes == ("100", "200") and not model.training
    torch.testing.assert_close(model.state_dict(), saved["ema"]["weights"], rtol=0, atol=0)
    learned = [weight for name, weight in saved["weights"].items() if "gaussian" not in name]
    assert report["parameters"] == sum(weight.numel() for weight in learned)


def test_the_seed_sets_the_weights_and_the_batches():
    data = ImageSet(*toy_dataset(10, 8), Settings().classes)
    trainers = [
        img.prepare(Settings(size=8, width=8), data, torch.device("cpu"), s)[0] for s in (1, 1, 2)
    ]
    stems = [trainer.model.model.stem.weight for trainer in trainers]
    assert [t.seed for t in trainers] == [1, 1, 2]
    assert torch.equal(stems[0], stems[1]) and not torch.equal(stems[0], stems[2])


def test_the_nearest_image_is_found_in_any_part_of_a_large_set():
    images = torch.arange(5.0).view(5, 1).expand(5, 2**23)  # two to a part
    search = mock.Mock(wraps=img.nearest_neighbours)
    distances, rows = search_in_parts(search, images[[4, 0, 3]] + 0.25, images)
    assert [len(call.args[1]) for call in search.call_args_list] == [2, 2, 1]
    assert rows.tolist() == [4, 0, 3]
    close(distances, [0.25 * math.sqrt(2**23)] * 3, rtol=1e-2)


def with_toys_as_samples(tmp_path, steps, *flags, wrong=0):
    """The script's record, when the sampler returns unseen toys of the class `label + wrong`."""
    toys, asked = toy_dataset(400, seed=9)[0].unflatten(0, (40, 10)), []

    def generate(model, scheduler, shape, *_, condition, watch=None, **options):
        asked.append((model, condition))
        if watch:
            return real_generate(model, scheduler, shape, *_, condition=condition, watch=watch)
        return toys[torch.arange(shape[0]) // 10, (condition + wrong) % 10]

    def fit(trainer, batch_loss, steps, quiet, save=None, after_step=None):
        if not save:  # the classifier
            return real_fit(trainer, batch_loss, steps, quiet)
        trainer.losses = [1.0] * steps
        return trainer.ema.model

    real_generate, real_fit = img.generate, Trainer.fit
    with (
        mock.patch("lecture_3.sampling.generate", generate),
        mock.patch.object(Trainer, "fit", fit),
    ):
        run(tmp_path, "--steps", steps, *flags)
    return record(tmp_path)


def test_true_samples_pass_the_claim_and_lie_as_far_from_the_data_as_real_images(tmp_path):
    saved = with_toys_as_samples(tmp_path, 1400, "--samples", 100)
    samples, real = (
        saved["report"][f"distance to training set: {k}"] for k in ("samples", "real images")
    )
    assert (
        saved["report"]["data"] == "synthetic drawings" and saved["report"]["class_accuracy"] <= 1
    )
    assert saved["checks"] == {"class_accuracy": "ok"} and 0.85 < samples / real < 1.15


def test_samples_of_the_wrong_class_miss_the_claim(tmp_path):
    with pytest.raises(SystemExit, match="class_accuracy"):
        with_toys_as_samples(tmp_path, 1400, "--samples", 100, wrong=1)
    assert record(tmp_path)["report"]["class_accuracy"] < 0.1


@pytest.mark.parametrize("flags", ["--samples 99", "--samples 100 --guidance 0.5", "--width 8"])
def test_the_claim_is_made_for_enough_guided_samples_only(flags, tmp_path):
    saved = with_toys_as_samples(tmp_path, 1400, *flags.split(), wrong=1)
    assert saved["checks"] == {"class_accuracy": "skipped"}


def test_the_guidance_flag_reaches_the_saved_samples_and_the_sheets(tmp_path):
    run_, sheets = make_run(tmp_path, "--samples 3 --seed 2"), {}
    run_.args.guidance, model = 2.0, oracle([0.5, 0.2, -0.4, 0.1])
    draw_and_save(run_, model)
    close(load_images(tmp_path / "samples.npz", 8)[0][:, 0, 0, 0], [0.9, 0.3, -0.9], atol=0.005)
    stored = ROOT / "tests/course/stored/image_diffusion_1.pt"
    without_data = run(tmp_path / "later", "--samples", 3, "--checkpoint", stored)
    assert "skipped" in without_data["comparison with real images"]
    run_.show = sheets.__setitem__
    with mock.patch("cis6270.plots.image_sheet", lambda title, images, *_, **__: images):
        img.show_samples(run_, model)
        img.show_guidance(run_, model)
    close(sheets["samples"][..., 0, 0, 0], [0.9, 0.3, -0.9] * 5, atol=1e-6)
    close(sheets["guidance"][:, 0, 0, 0, 0], [0.1, 0.5, 0.9, 1], atol=1e-6)
    close(sheets["denoising"][0, 0].std(), 1, atol=0.3)  # the first state, scaled to unit size


def test_the_guidance_sheet_has_several_samples_of_a_class_under_its_name(tmp_path):
    run_, model = make_run(tmp_path), img.ImageModel(Settings(size=8, width=8))
    run_.show = lambda name, figure: None
    with mock.patch("cis6270.plots.image_sheet") as sheet:
        img.show_guidance(run_, model)
    _, images, _, columns = sheet.call_args.args
    assert columns == ["ring"] * 4 + ["heart"] * 4 + ["face"] * 4
    assert images.shape[:2] == (4, 12) and not images[1, 0].equal(images[1, 1])


@pytest.mark.parametrize(
    "labels, want", [([2, 0, 0], [0.2, -1, 0.1, -1]), (None, [0.1, 0.2, 0.3, -1])]
)
def test_the_real_row_stands_over_its_own_classes_and_is_black_where_it_has_none(labels, want):
    real = torch.tensor([0.1, 0.2, 0.3]).reshape(3, 1, 1, 1)
    data = ImageSet(real, labels and torch.tensor(labels), tuple("abcd") if labels else ())
    with mock.patch("cis6270.plots.image_sheet") as sheet:
        img.figures.samples(torch.zeros(8, 1, 1, 1), 2, data.classes, data)
    _, images, rows, _ = sheet.call_args.args
    close(images[0].flatten(), want)
    assert rows == ["real", "sample", "sample"] and not images[1:].any()


@pytest.mark.parametrize("n, want", [(10, 1), (30, 2), (2000, 50)])
def test_a_tenth_of_the_real_images_up_to_100_are_held_against_the_rest(n, want, tmp_path):
    """Images on a line, one apart: the first few lie 1, 2, 3, ... from the others."""
    line = torch.zeros(n, 1, 8, 8)
    line[:, 0, 0, 0] = torch.arange(n)
    img.look_for_copies(run_ := make_run(tmp_path), torch.zeros(1, 1, 8, 8), line)
    close(run_.rows["distance to training set: real images"], want)


def test_a_checkpoint_is_judged_against_the_data_that_is_named(tmp_path):
    run(tmp_path, "--steps", 1, *TINY)
    save_images(
        tmp_path / "same.npz",
        load_images(tmp_path / "samples.npz", 8)[0],
        torch.arange(4),
        Settings().classes,
    )
    flags = "--checkpoint", tmp_path / "model.pt", "--samples", 4, "--data", tmp_path / "same.npz"
    report = run(tmp_path / "again", *flags, "--size", 8)
    assert report["distance to training set: samples"] < 0.05  # the same seed; 8 bits to a pixel
    assert record(tmp_path / "again")["config"]["width"] == 8


def test_what_the_cells_show_of_the_parts_by_hand(tmp_path):
    report = run(tmp_path, "--steps", 1, *TINY)
    t = np.log(report["sigma"]) / 4
    close(report["slowest sine"], np.sin(t), atol=1e-6)
    close(report["fastest sine"], np.sin(26.8435456 * t), atol=1e-4)
    assert report["into the block"] == report["out of the block"] == [2, 32, 14, 14]
    # The change is the last bias alone, which is uniform within 1 / sqrt(32 * 9) of 0.
    close(report["typical input, typical change"], [1, (3 * 288) ** -0.5], atol=0.03)
    assert (report["top row"], report["bottom row"]) == ([1, 2], [3, 4])
    passed = {name[6:]: shape for name, shape in report.items() if name.startswith("after ")}
    assert [(name, *shape[1:3]) for name, shape in passed.items()] == [
        ("stem", 24, 14), ("down[0]", 36, 7), ("encode[0]", 36, 7), ("down[1]", 48, 4),
        ("encode[1]", 48, 4), ("middle", 48, 4), ("up[1]", 144, 4), ("decode[1]", 36, 7),
        ("up[0]", 96, 7), ("decode[0]", 24, 14), ("head", 4, 14),
    ]  # fmt: skip
    assert report["input"] == report["output"] == [10, 1, 28, 28]
    guess, blend = (
        {sigma: report[f"{whose} error in a pixel, at sigma = {sigma}"] for sigma in (0.1, 1, 10)}
        for whose in ("the Gaussian's", "typical")
    )
    drawings, labels = toy_dataset(2000, seed=1)
    averages = torch.stack([drawings[labels == label].mean(dim=0) for label in range(10)])
    of_the_average = (averages - toy_dataset(10)[0]).square().mean().sqrt()
    assert 0.1 < guess[0.1] < guess[1] < guess[10]  # the remark: at first it is worse than x
    close([guess[10], blend[10]], [of_the_average] * 2, rtol=0.08)
    close(blend[0.1], 0.1 * 0.16 / 0.17, rtol=0.05)  # c_skip sigma
    assert report["error"] == [0, 0.25, -2, 0.25]
    close(report['share with the label 10, "any"'], 0.1, atol=0.04)
    assert (report["size, channels, width"], report["classes"]) == ([8, 1, 8], 10)


def test_a_short_checkpoint_waives_the_claims_of_later_scripts(tmp_path):
    model = ImageModel(settings := Settings(size=8, width=8))
    for steps, judged in ((1199, False), (1200, True)):
        state = {"weights": model.state_dict(), "losses": torch.ones(steps)}
        save_checkpoint(tmp_path / "m.pt", "image_diffusion", vars(settings), state)
        img.shared_model(later := make_run(tmp_path, f"--checkpoint {tmp_path / 'm.pt'}"))
        assert later.full_length == judged
