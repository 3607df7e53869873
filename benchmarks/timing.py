"""What the benchmarks share: one allocator for both sides, interleaved timing, Markdown rows."""

import random
import statistics
import time
from collections.abc import Callable

import torch

from cis6270.runner import keep_freed_memory


def start(*columns: str) -> None:
    keep_freed_memory()
    cpu = torch.cpu.get_capabilities()["cpu_name"]
    print(f"\n{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def finish(device: torch.device) -> None:
    """Wait for the work that the device has been given."""
    torch.get_device_module(device).synchronize()


def race(*contenders: Callable[[], object], rounds: int = 5) -> list[float]:
    """Median seconds of each after a warm-up. Turns are shuffled, so caches favour no one."""
    times: list[list[float]] = [[] for _ in contenders]
    turns, draws = list(zip(times, contenders, strict=True)), random.Random(0)
    for _ in range(rounds + 1):
        for seconds, contender in draws.sample(turns, len(turns)):
            began = time.perf_counter()
            contender()
            seconds.append(time.perf_counter() - began)
    return [statistics.median(seconds[1:]) for seconds in times]
