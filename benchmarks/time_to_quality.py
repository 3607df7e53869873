"""Training time to equal quality, against diffusers.

    python benchmarks/time_to_quality.py FOLDER                  # three seeds, 14 minutes
    python benchmarks/time_to_quality.py FOLDER --tune           # diffusers' settings, one by one
    python benchmarks/time_to_quality.py FOLDER --device cuda --seconds 20

Both sides use float32, class labels, averaged weights and ten evaluations. Each side's time
starts before its model is made, so ours includes fitting the Gaussian and recording a CUDA graph.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from diffusers_peer import SAMPLERS, Peer, draw_peer
from image_judges import DATA, Judge, labels_for, make_judge, settings_for, split
from timing import finish, row, start
from torch import Tensor

from cis6270 import plots
from cis6270.data import ImageSet
from cis6270.runner import pick_device
from lecture_4.image_diffusion import prepare

# A GPU's step takes no longer with a far larger batch, so there both sides use one.
START = {"cpu": Peer(), "cuda": Peer((32, 64, 64), 256)}  # from which --tune changes one thing
BEST = {  # what the searches found, short of borrowing our own recipe
    "cpu": Peer((16, 32, 32), modulation="scale_shift", middle_times=True),
    "cuda": Peer((32, 64, 64), 256, 3e-3, modulation="scale_shift", middle_times=True),
}
OUR_BATCH = {"cpu": {}, "cuda": {"batch_size": 256}}
SHARES = 1 / 20, 1 / 10, 1 / 5  # of diffusers' time, at which ours is judged
CHANGES = [
    {},
    {"widths": (16, 32, 32)},
    {"batch": 16},
    {"lr": 4e-3},
    {"groups": 1},
    {"modulation": "scale_shift"},
    {"middle_times": True},
    {"decay": 0.9},
    {"borrows": True, "lr": 8e-3},
]


def tune(data: ImageSet, judge: Judge, device: torch.device, seconds: float) -> None:
    start("change to diffusers' settings", "classifier", "edges")
    for change in CHANGES:
        model = START[device.type]._replace(**change).train(data.kept_on(device), seconds, seed=0)
        row(change, *judge(draw_peer(model, "2M-SDE", labels_for(data))))


def compare(data: ImageSet, judge: Judge, device: torch.device, seconds: float, out: Path) -> None:
    start("seed", "model", "training s", "steps", "sampler", "sampling s", "classifier", "edges")
    labels, peer = labels_for(data), BEST[device.type]
    row("", "real images", "", "", "", "", *judge(data.images[: len(labels)]))
    settings = settings_for(data, **OUR_BATCH[device.type])
    # Libraries load on their first use, which neither side is charged for.
    peer.train(data.kept_on(device), 2, seed=0)
    trainer, loss = prepare(settings, data, device, precision="float32")
    trainer.step(loss)

    def measure(*name: object, draw: Callable[[], Tensor]) -> tuple[float, Tensor]:
        began, images = time.perf_counter(), draw()
        row(*name, time.perf_counter() - began, *(distances := judge(images)))
        return distances[0] * distances[1], images

    def save_sheet(name: str, images: Tensor) -> None:
        sheet = images[:60].unflatten(0, (6, 10))
        plots.image_sheet(name, sheet).savefig(out / f"{name}.png")

    for seed in (2, 3, 4):
        model = peer.train(data.kept_on(device), seconds, seed)
        found = [
            measure(seed, "diffusers", seconds, "", s, draw=partial(draw_peer, model, s, labels))
            for s in SAMPLERS
        ]
        save_sheet(f"diffusers, {seconds:g} s, seed {seed}", min(found, key=lambda f: f[0])[1])
        began = time.perf_counter()
        trainer, loss = prepare(settings, data, device, seed, "float32")
        for share in SHARES:
            while time.perf_counter() - began < share * seconds:
                trainer.step(loss)
            finish(device)
            spent, draw = time.perf_counter() - began, partial(trainer.ema.model.draw, labels)
            _, images = measure(seed, "ours", spent, len(trainer.losses), "2M-SDE", draw=draw)
            save_sheet(f"ours, {share * seconds:g} s, seed {seed}", images)
            began = time.perf_counter() - spent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help=DATA)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--device", type=pick_device, default="cpu")
    parser.add_argument("--seconds", type=float, default=180, help="diffusers' training time")
    args = parser.parse_args()
    out = Path("outputs/time_to_quality") / Path(args.data).stem
    out.mkdir(parents=True, exist_ok=True)
    data, test = split(args.data)
    given = data, make_judge(data, test), args.device, args.seconds
    tune(*given) if args.tune else compare(*given, out)
