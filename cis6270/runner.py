"""What every lecture script shares: its flags, its report and its output folder."""

import argparse
import ctypes
import io
import json
import os
import platform
import random
import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from cis6270.console import (
    InputError,
    OneLineParser,
    command_line,
    escape_unprintable,
    in_kernel,
    plain,
    rank,
    user_path,
)
from cis6270.files import check_writable
from cis6270.outputs import OutputFolder
from cis6270.plots import encode_png
from cis6270.report import Report, print_paragraph, print_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Count(NamedTuple):
    """What --steps or --samples means in one script, with its default and its limits."""

    default: int
    meaning: str
    most: int = 1_000_000
    least: int = 1


def between(least: float, most: float, kind: type = int) -> Callable[[str], Any]:
    """An argparse type for a number in a closed range."""

    def number(text: str) -> Any:
        value = kind(text)
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, not {text}")
        return value

    number.__name__ = "whole number" if kind is int else "number"
    return number


class _LectureParser(OneLineParser):
    meanings: dict[str, str]  # of --steps and --samples

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed = super().parse_args(args, namespace)
        try:
            pick_device(parsed.device)
            check_writable(parsed.out)
        except InputError as error:
            self.error(str(error))
        return parsed


def lecture_parser(name: str, title: str, steps: Count, samples: Count) -> argparse.ArgumentParser:
    """The shared flags, for the script `name`."""
    parser = _LectureParser(prog=name, description=title)
    parser.meanings = {"steps": steps.meaning, "samples": samples.meaning}
    add = parser.add_argument
    for flag, count in (("--steps", steps), ("--samples", samples)):
        text = f"{count.meaning} (default %(default)s, at most {count.most})"
        add(flag, type=between(count.least, count.most), default=count.default, help=text)
    add("--seed", type=between(0, 2**31 - 1), default=0, help="random seed (default %(default)s)")
    add("--device", default="cpu", help="where networks run: cpu (default), cuda, mps or auto")
    add("--out", type=user_path, default=f"outputs/{name}", help="output folder (%(default)s)")
    add("--quiet", action="store_true", help="print the report alone, without progress or remarks")
    return parser


def common_parser(description: str) -> argparse.ArgumentParser:
    """The shared flags for a script of your own, which then calls `set_defaults`."""
    name = "notebook" if in_kernel() else Path(sys.argv[0]).stem
    steps, samples = Count(100, "number of steps"), Count(1024, "number of samples")
    return lecture_parser(name, description, steps, samples)


def set_seed(seed: int) -> None:
    """Seed Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def pick_device(name: str) -> torch.device:
    """The device of that name; `auto` is the accelerator where there is one."""
    if name == "cpu":
        return torch.device("cpu")
    found = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    found = ["cuda"] * bool(found) + found + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    name = found[0] if name == "auto" else name
    if name not in found:
        raise InputError(f"there is no device {name!r} here; choose from auto, {', '.join(found)}")
    if name == "cuda" and "LOCAL_RANK" in os.environ:  # torchrun: one GPU for each process
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    return torch.device(name)


def keep_freed_memory() -> None:
    """Stop glibc returning each freed tensor to the system, only to fault its pages back in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        # Before 2.35 glibc refuses the first, and the second alone would switch off its own tuning.
        if mallopt(mmap_threshold, 2**30):
            mallopt(trim_threshold, 2**30)


def print_report(title: str, report: Mapping[str, Any]) -> None:
    """Print an underlined title over rows of numbers, strings and lists."""
    escape_unprintable()
    print(f"\n{title}\n{'=' * len(title)}")
    print_rows(report, places=None)


def save_run(out: str | Path, config: Mapping[str, Any], report: Mapping[str, Any]) -> Path:
    """Write `out/run.json`, for a script of your own."""
    return _write_record(OutputFolder(Path(out).expanduser()), config=config, report=report)


def _write_record(out: OutputFolder, **parts: Mapping[str, Any]) -> Path:
    """A run's last act. The JSON is strict: NaN and infinity become null."""
    loose = json.dumps(plain({"format": 1, **parts}), default=str)
    strict = json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2)
    with out.writing("run.json") as file:
        file.write(f"{strict}\n".encode())
    out.release()
    return out.path / "run.json"


class Run(Report):
    """One run of a lecture: it prints numbers as they come, shows figures and keeps the report.

    `flags` go before the command line's, and stand in for it in a notebook:  `flags="--steps 20"`.
    """

    def __init__(self, parser: argparse.ArgumentParser, flags: str = "") -> None:
        words = shlex.split(flags.replace("\\", "\\\\"))  # a backslash is a Windows path's own
        words += command_line()  # of a flag that is in both, the later wins
        self.args = parser.parse_args(words)
        # The names of the flags that were typed, as `args` spells them.
        self.given = {w[2:].partition("=")[0].replace("-", "_") for w in words if w[:2] == "--"}
        self.device = pick_device(self.args.device)
        self.out = OutputFolder(self.args.out)
        self.default_steps: int = parser.get_default("steps")
        super().__init__(full_length=self.args.steps >= self.default_steps)
        self.trial: bool = self.args.steps <= 50  # a quick look: side experiments shrink too
        self._title, self._meanings = parser.description, getattr(parser, "meanings", {})
        self.set_rank(rank())
        keep_freed_memory()

    def set_rank(self, number: int) -> None:
        """Of several processes that share a run, only number 0 prints and writes."""
        self.leads = number == 0
        if not self.leads:
            sys.stdout = io.StringIO()

    def will_train(self) -> None:
        """Take the output folder for this run alone, and keep what earlier runs left in it."""
        if self.leads:
            self.out.own()

    def refuse(self, *flags: str, because: str) -> None:
        """Stop if one of these flags, which this run could not obey, was typed."""
        if typed := [f"--{flag.replace('_', '-')}" for flag in flags if flag in self.given]:
            raise InputError(f"{' and '.join(typed)} would have no effect: {because}")

    def section(self, heading: str) -> None:
        """Start a cell's output, and reseed, so that running the cell again repeats its numbers."""
        if self._title:
            print_report(self._title, {})
            self._title = None
        print(f"\n{heading}")
        set_seed(self.args.seed)

    def introduce(self) -> None:
        """The first cell's output: the title, and what --steps and --samples are in this run."""
        self.section("Settings")
        for name, meaning in self._meanings.items():
            print_rows({f"--{name} {vars(self.args)[name]}": meaning})

    def remark(self, notice: str, then_try: str) -> None:
        """End a cell's output with what to notice in it, and what to try next."""
        if not self.args.quiet:
            print_paragraph("Notice:", notice)
            print_paragraph("Try:", then_try)

    def show(self, name: str, figure: "Figure | bytes") -> None:
        """Show a figure (or a GIF's bytes) in a kernel; from a shell, save it under --out."""
        if not self.leads:
            return
        suffix, data = ("gif", figure) if isinstance(figure, bytes) else ("png", encode_png(figure))
        if in_kernel():
            from IPython.display import Image, display

            display(Image(data=data, format=suffix, metadata={"alt": name}))
            return
        with self.out.writing(f"{name}.{suffix}") as file:
            file.write(data)
        if not self.args.quiet:
            print_rows({"figure": self.out.path / f"{name}.{suffix}"})

    def finish(self) -> None:
        """Write run.json, and end with an error if any check missed."""
        if not self.leads:
            return
        checks = self.verdicts()
        path = _write_record(self.out, config=vars(self.args), report=self.rows, checks=checks)
        if missed := [name for name, passed in self.passed.items() if not passed]:
            raise SystemExit(f"error: these checks missed: {'; '.join(missed)}")
        counts = {"passed": len(self.passed), "skipped": len(self.skipped)}
        summary = "".join(f"Checks {word}: {n}. " for word, n in counts.items() if n)
        print(f"\n{summary}The report is in {path}")
