"""The ConvNeXt UNet against the same network written layer by layer in plain float32.

With no flag, on the CPU, at several widths. With --device, a training step on large maps there.
"""

import argparse
import copy
import resource
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from timing import finish, race, row, start
from torch import Tensor, nn

from cis6270.field_settings import PRESETS, Settings
from cis6270.optimizers import autocast, is_mixed
from cis6270.replay import REHEARSALS, Replay
from cis6270.runner import between, pick_device
from cis6270.training import Trainer
from lecture_4.conditional_diffusion import Process
from lecture_4.conditional_unet import UnetConvNextBlock
from lecture_4.helpers.batches import as_batch, fit_scales
from lecture_4.helpers.field_training import optimizers
from lecture_4.helpers.storms import synthetic_storms

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from plain_unet import PlainUnet  # noqa: E402


def dense_convolutions(network: nn.Module, x: Tensor, t: Tensor) -> Callable[[], None]:
    """The network's dense convolutions and nothing else: work that no rearranging removes."""
    calls = []
    dense = [m for m in network.modules() if type(m) in (nn.Conv2d, nn.ConvTranspose2d)]
    hooks = [m.register_forward_pre_hook(lambda m, x: calls.append((m, x[0]))) for m in dense]
    with torch.no_grad():
        network(x, t)
    for hook in hooks:
        hook.remove()

    def run() -> None:
        for layer, given in calls:
            output = layer(given.requires_grad_())
            if torch.is_grad_enabled():
                torch.autograd.grad(output, [given, layer.weight], output.detach())

    return run


def case(s: Settings, device: torch.device) -> tuple[str, UnetConvNextBlock, Tensor, Tensor]:
    """A name for these settings, their denoiser, and a batch of maps and steps for it."""
    channels = s.model_channels + (2 if s.residual else 0)  # the regression's two hints
    network = UnetConvNextBlock(s.dim, 1, s.dim_mults, channels).to(device)
    x = torch.randn(s.batch_size, channels, s.size, s.size, device=device)
    name = f"dim {s.dim}, {len(s.dim_mults)} levels, {s.size} x {s.size}, batch {s.batch_size}"
    return name, network, x, torch.randint(1000, (s.batch_size,), device=device)


def compare(settings: Settings, rounds: int) -> None:
    label, ours, x, t = case(settings, torch.device("cpu"))
    plain = PlainUnet(ours)
    optimizers = {
        plain: torch.optim.AdamW(plain.weights.values(), 1e-5),
        ours: torch.optim.AdamW(ours.parameters(), 1e-5, fused=True),
    }

    def forward(network: object, precision: str) -> Tensor:
        with autocast(x.device, precision):
            return network(x, t)

    def step(network: object, precision: str) -> None:
        optimizers[network].zero_grad()
        forward(network, precision).float().square().mean().backward()
        optimizers[network].step()

    sides = [(plain, "float32"), (ours, "float32")]
    if is_mixed(x.device, "auto"):  # without hardware for it, bfloat16 would take minutes
        sides.append((ours, "bfloat16"))
    unavoidable = dense_convolutions(ours, x, t)
    for name, work in {"training step": step, "forward": forward}.items():
        with torch.set_grad_enabled(work is step):
            slow, *others = race(*(partial(work, *s) for s in sides), unavoidable, rounds=rounds)
        single, *half, ceiling = (slow / s for s in others)
        row(label, name, slow, single, *(half or [""]), ceiling)


def full_preset_step() -> None:
    settings, storms = PRESETS["geo10-era5"], synthetic_storms(4, 192, bands=10)
    process, batch = Process(settings), as_batch(storms, fit_scales(storms))
    trainer = Trainer(process, optimizer=optimizers(process, settings)[0])
    (took,) = race(lambda: trainer.step(lambda: process(batch)), rounds=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"\ngeo10-era5, 192 x 192, batch 4, float32: {took:.1f} s a step, peak {peak:.1f} GiB")


def on_the_cpu() -> None:
    start(
        "network", "work", "plain, s", "speed-up, float32", "speed-up, bfloat16", "float32 ceiling"
    )
    compare(PRESETS["small"], rounds=21)  # the default
    compare(PRESETS["plain"], rounds=21)
    compare(PRESETS["plain"].changed(dim=24, size=48), rounds=9)
    compare(PRESETS["geo10-era5"].changed(size=64, batch_size=8), rounds=5)
    full_preset_step()


def training_step(
    network: UnetConvNextBlock, x: Tensor, t: Tensor, kind: str, precision: str
) -> Callable[[], None]:
    """A step of AdamW on a copy of the network: "plain", "ours", "graph" or "compiled"."""
    if kind == "plain":
        model = PlainUnet(network)
        optimizer = torch.optim.AdamW(model.weights.values(), 1e-5)
    else:
        model = copy.deepcopy(network)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    forward = torch.compile(model, dynamic=False) if kind == "compiled" else model

    def backward() -> Tensor:
        with autocast(x.device, precision):
            loss = forward(x, t).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        return loss.detach()

    gradients = Replay(backward, model) if kind == "graph" else backward

    def step() -> None:
        gradients()
        optimizer.step()

    return step


def seconds(work: Callable[[], object], device: torch.device, times: int = 1) -> float:
    """For so many calls in all, until the device has finished them."""
    finish(device)
    began = time.perf_counter()
    for _ in range(times):
        work()
    finish(device)
    return time.perf_counter() - began


def on_a_device(device: torch.device, size: int, steps: int, compiled: str | None) -> None:
    """Start-up is the first step; for a CUDA graph, the steps up to and with its recording."""
    sides = [("plain", "float32"), ("ours", "float32"), ("ours", "bfloat16")]
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        print(f"\n{torch.cuda.get_device_name()}; as by default, float32 convolutions may use TF32")
        sides += [("graph", "float32"), ("graph", "bfloat16")]
    if compiled:
        sides.append(("compiled", compiled))

    _, *tiny = case(Settings(dim=4, dim_mults=(1, 2), size=16, batch_size=1), device)
    loading = seconds(lambda: training_step(*tiny, "plain", "float32")(), device)
    print(f"\nLoading the libraries took {loading:.2f} s, which no row below includes.")
    start("network", "side", "precision", "start-up, s", "step, ms", "speed-up")
    for preset in ("small", "geo10-era5"):
        label, *inputs = case(PRESETS[preset].changed(size=size), device)
        for kind, precision in sides:
            step = training_step(*inputs, kind, precision)
            first = seconds(step, device, REHEARSALS + 1 if kind == "graph" else 1)
            step()  # the allocator settles
            steady = statistics.median(seconds(step, device, steps) for _ in range(3)) / steps
            if kind == "plain":
                slow = steady
            row(label, kind, precision, first, f"{1000 * steady:.1f}", slow / steady)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cuda or cpu")
    parser.add_argument("--size", type=between(8, 512, int), help="side of the maps (192)")
    parser.add_argument("--steps", type=between(1, 1000, int), help="in each of 3 timings (5)")
    text = "add torch.compile, in this precision (bfloat16)"
    precisions = "float32", "bfloat16"
    parser.add_argument("--compile", nargs="?", const="bfloat16", choices=precisions, help=text)
    args = parser.parse_args()
    if args.device:
        on_a_device(pick_device(args.device), args.size or 192, args.steps or 5, args.compile)
    elif args.size or args.steps or args.compile:
        parser.error("--size, --steps and --compile need --device")
    else:
        on_the_cpu()
