"""Running answers in a worker process, under limits of time and memory. This is no sandbox."""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

import psutil

from cis6270.console import InputError
from cis6270.grading.catalogue import ROOT, exercises
from cis6270.grading.verdict import Verdict

SECONDS = 10.0  # for each exercise
MEGABYTES = 256  # above what the worker holds once torch is imported
START_SECONDS = 180.0
PATIENCE = 5  # once so many answers have stopped the worker, the others get a quarter of the time
BUDGET = 54  # times SECONDS for a whole submission: nine minutes, of Gradescope's default ten


def run_jobs(jobs: list[tuple[str, str]], seconds: float = SECONDS) -> list[Verdict]:
    """The verdict on each (exercise, code). When an answer kills the worker, a new one goes on."""
    results: list[Verdict] = []
    end, workers = time.monotonic() + BUDGET * max(seconds, SECONDS), 0
    while len(results) < len(jobs) and time.monotonic() < end:
        each, workers = seconds if workers < PATIENCE else seconds / 4, workers + 1
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            results += _run_worker(jobs[len(results) :], Path(folder), each, end)
    why = "not run, since earlier answers used up the time: look for endless loops"
    return results + [Verdict.lost(exercises()[name], why) for name, _ in jobs[len(results) :]]


def _run_worker(
    jobs: list[tuple[str, str]], folder: Path, seconds: float, end: float
) -> list[Verdict]:
    (folder / "jobs").write_text(json.dumps(jobs), encoding="utf-8")
    (folder / "results").touch()
    (folder / "work").mkdir()
    command = [sys.executable, "-P", "-m", "cis6270.grading.worker", "../jobs", "../results"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    worker = psutil.Popen(
        command, cwd=folder / "work", env=environment, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL
    )
    lines: list[bytes] = []
    deadline, ceiling, problem = time.monotonic() + START_SECONDS, float("inf"), ""
    try:
        while len(lines) <= len(jobs) and not problem:
            time.sleep(0.02)
            ended, memory = worker.poll() is not None, _memory(worker)
            latest = (folder / "results").read_bytes().split(b"\n")[:-1]
            if lines and time.monotonic() > end:
                break
            if len(latest) > len(lines):
                ceiling = ceiling if lines else memory + MEGABYTES * 2**20
                lines, deadline = latest, time.monotonic() + seconds
            elif ended:
                problem = f"your code ended the interpreter (exit status {worker.returncode})"
            elif time.monotonic() > deadline:
                problem = f"your code ran for over {seconds:g} seconds: look for an endless loop"
            elif memory > ceiling:
                problem = f"your code took over {MEGABYTES} MB of memory"
    finally:
        for process in _family(worker):
            with suppress(psutil.Error):
                process.kill()
        worker.wait()
    if not lines:
        raise InputError(
            f"the checks do not start: run pytest on tests/exercises in {ROOT} to see why"
        )
    verdicts = [Verdict(*json.loads(line)) for line in lines[1:]]
    if problem and len(verdicts) < len(jobs):
        verdicts.append(Verdict.lost(exercises()[jobs[len(verdicts)][0]], problem))
    return verdicts


def _family(worker: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [worker, *worker.children(recursive=True)]
    return []


def _memory(worker: psutil.Process) -> int:
    with suppress(psutil.Error):
        return sum(process.memory_info().rss for process in _family(worker))
    return 0
