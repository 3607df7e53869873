"""Time every part: `python benchmarks/speed.py [library] [grader] [scripts]`, by default all.

Each measurement has a process of its own, so that its peak memory is its own.
The variable ONLY picks the scripts or the library's rows whose names hold it. `image_diffusion`
is always timed, since Lecture 5's scripts need its model.
"""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from timing import race, row, start

from cis6270.runner import keep_freed_memory

ROOT = Path(__file__).parents[1].resolve()
AVX2 = {  # imitates a CPU without AVX-512 or bf16
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
NOTEBOOK = """import sys, jupytext, nbclient
nbclient.execute(jupytext.read(sys.argv[1]), kernel_name="python3", timeout=None)"""


def measure(*args: object, cwd: Path = ROOT, **environment: str) -> tuple[float, int]:
    """Seconds, and the peak in MB of the memory of the command and its children together."""
    began, peak = time.perf_counter(), 0
    command, env = [sys.executable, *map(str, args)], os.environ | environment
    process = psutil.Popen(command, cwd=cwd, env=env, stdout=subprocess.DEVNULL)
    family, looked = [process], 0.0
    while process.poll() is None:
        with suppress(psutil.Error):
            if time.perf_counter() > looked + 0.3:
                family, looked = [process, *process.children(recursive=True)], time.perf_counter()
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.03)
    if process.returncode:
        print(f"failed: {args}", file=sys.stderr)
        return float("nan"), 0
    return time.perf_counter() - began, peak // 2**20


def one_case(name: str, scale: int) -> None:
    from library_cases import CASES

    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        ours, *peer = CASES[name](scale, Path(folder))
        ours()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        try:
            theirs = [make() for make in peer[1:]]
        except ModuleNotFoundError as error:
            peer, theirs = [f"needs {error.name}"], []
        seconds = race(ours, *theirs, rounds=2 if "FID" in name else 15)
    print(json.dumps([peer[:1], seconds, peak]))


def library() -> None:
    from library_cases import CASES

    ratio = "times the peer's speed (ceiling)"
    start("work", "peer", "ms", ratio, "MB", "at 10x: ms", "times", "MB")
    for name in (name for name in CASES if os.environ.get("ONLY", "") in name):
        cells = []
        for scale in (1,) if "FID" in name else (1, 10):
            output = subprocess.check_output([sys.executable, __file__, "--case", name, str(scale)])
            peer, (ours, *theirs), peak = json.loads(output)
            ratio = f"{theirs[0] / ours:.1f}" if theirs else ""
            ceiling = f" ({theirs[0] / theirs[1]:.1f})" if theirs[1:] else ""
            cells += [round(1000 * ours, 1), ratio + ceiling, peak]
        row(name, "".join(peer), *map(str, cells), *[""] * (6 - len(cells)))


def grader() -> None:
    from cis6270.grading.catalogue import exercises

    start("grading", "seconds", "MB")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for student in range(20):  # each makes a known mistake in one exercise of three
            versions = [
                [e.code()] * 2 + [e.planted()[student % 2][0]] for e in exercises().values()
            ]
            code = "\n".join(v[(student + i) % 3] for i, v in enumerate(versions))
            (folder / f"class/student{student}").mkdir(parents=True)
            (folder / f"class/student{student}/answers.py").write_text(code, encoding="utf-8")
        row("one submission", *measure("-m", "cis6270", "grade", "class/student0", cwd=folder))
        row("a class of 20", *measure("-m", "cis6270", "grade", "class", cwd=folder))


def time_script(script: Path, folder: Path) -> list[object]:
    run = partial(measure, script, "--quiet", "--out", folder / script.stem)
    default = run()
    samples = json.loads((folder / script.stem / "run.json").read_bytes())["config"]["samples"]
    capped, _ = run(**AVX2)
    notebook, _ = measure("-c", NOTEBOOK, script, cwd=folder)
    short, _ = run("--steps", 20)
    return [*default, capped, notebook, short, *run("--steps", 20, "--samples", 10 * samples)]


def scripts() -> None:
    columns = "at AVX2, s", "notebook, s", "--steps 20, s", "the same with 10x samples, s"
    start("script", "defaults, s", "MB", *columns, "MB")
    with tempfile.TemporaryDirectory() as name:
        os.environ["CIS6270_CACHE"] = (
            f"{name}/cache"  # `image_diffusion` fills it, for every column
        )
        for script in sorted(ROOT.glob("lecture_*/[!_]*.py")):
            if re.search(os.environ.get("ONLY", "") + "|image_diffusion", script.stem):
                row(script.stem, *time_script(script, Path(name)))
    row("import torch, pyplot", *measure("-c", "import torch, matplotlib.pyplot"), *[""] * 5)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--case"]:
        one_case(sys.argv[2], int(sys.argv[3]))
    else:
        for part in sys.argv[1:] or ("library", "grader", "scripts"):
            {"library": library, "grader": grader, "scripts": scripts}[part]()
