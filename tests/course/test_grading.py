"""Reading and grading one submission."""

import io
import json
import re
import time
import zipfile
from types import SimpleNamespace

import jupytext
import pytest
from helpers import ROOT, python

from cis6270.grading import supervisor
from cis6270.grading.catalogue import assignment, exercises
from cis6270.grading.grade import grade, print_table
from cis6270.grading.handout import write_handout
from cis6270.grading.marking import mark
from cis6270.grading.submission import read_source, read_submission
from cis6270.grading.verdict import Verdict
from cis6270.grading.versions import answers_to, program

EXERCISES = exercises()
FORWARD = (ROOT / "lecture_3/forward_diffusion.py").read_text(encoding="utf-8")
WRONG_EXTRACT = FORWARD.replace("schedule[k]", "schedule[k - 1]")
BLANK = EXERCISES["extract"].code('raise NotImplementedError("Exercise extract is unfinished: x")')


def failures(results):
    failed = [test for test in results["tests"] if test["score"] < test["max_score"]]
    return {test["extra_data"]["exercise"]: test["output"] for test in failed}


def answer(name, body):
    """The exercise's function, with `body` in place of its solution."""
    return EXERCISES[name].code(body)


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def as_notebook(script, before=""):
    book = jupytext.reads(script, "py:percent")
    for cell in book.cells:
        cell.source = before + cell.source
    return jupytext.writes(book, "ipynb")


def test_the_repository_scores_full_marks():
    results = grade([ROOT])
    assert failures(results) == {} and results["score"] == sum(e.points for e in EXERCISES.values())


def test_a_blank_handout_scores_zero_with_the_solutions_installed(tmp_path):
    write_handout(tmp_path)
    results = grade([tmp_path])
    assert results["score"] == 0 and "no exercise of this assignment" in results["output"]
    assert not any(test["extra_data"]["answered"] for test in results["tests"])


def test_a_week_is_graded_by_itself(tmp_path):
    names = [test["extra_data"]["exercise"] for test in grade([tmp_path], week=2)["tests"]]
    assert names == list(assignment(week=2)) and 0 < len(names) < len(exercises(3))


@pytest.mark.parametrize(
    "last_cell",
    ["x_0 = images[:4]", "a = 3", "sigma = torch.ones(5)", "K = 10", "sigma *= 2", "extract = 1"],
)
def test_a_scratch_cell_costs_a_right_notebook_nothing(last_cell):
    source = read_source("hw.ipynb", as_notebook(f"{FORWARD}\n# %%\n{last_cell}\n").encode())
    assert not mark(EXERCISES["q_sample"], source.code).failures


@pytest.mark.parametrize(
    "above, body",
    [
        ("try:\n import numpy as np\nexcept ImportError:\n np = None", "float(np.log(a_t)) * -2"),
        ("TABLE = {}\nTABLE['power'] = -2", "TABLE['power'] * math.log(a_t)"),
        ("def integrated_rate(a):\n return -2 * math.log(a)", "integrated_rate(a_t)"),
        ("from math import *\nfrom numpy import *", "float(-2 * log(a_t))"),
        ("K = -2", "K * math.log(a_t)"),
    ],
    ids=["import under try", "table", "helper with our name", "stars", "constant with our name"],
)
def test_what_runs_in_the_students_kernel_runs_here(above, body):
    code = EXERCISES["level_time"].code()
    assert "-2 * math.log(a_t)" in code
    code = f"{above}\n{code.replace('-2 * math.log(a_t)', body)}"
    assert not mark(EXERCISES["level_time"], code).failures


def test_a_mistake_costs_once():
    assert mark(EXERCISES["extract"], WRONG_EXTRACT).failures
    assert not mark(EXERCISES["q_sample"], WRONG_EXTRACT).failures


@pytest.mark.parametrize("name", [name for name in EXERCISES if "." in name])
def test_a_method_may_call_one_that_the_student_added(name):
    exercise, method = EXERCISES[name], name.partition(".")[2]
    code = exercise.code().replace(f"def {method}(", "def mine(")
    code += f"    def {method}(self, *args, **more):\n"
    code += "        super().extra_repr()\n        return self.mine(*args, **more)\n"
    assert not mark(exercise, code).failures


def test_a_helper_may_be_added_to_another_of_the_courses_scripts(tmp_path):
    level_time = EXERCISES["level_time"].code().replace("-2 * math.log(a_t)", "mine(a_t)")
    files = {
        "lecture_3/sampling.py": "import math\ndef mine(a): return -2 * math.log(a)",
        "lecture_3/hw.py": f"from lecture_3.sampling import ddim, mine\n{level_time}",
    }
    source, _ = sources = read_submission([write(tmp_path, files)])
    assert not mark(EXERCISES["level_time"], program(source, sources)).failures


def test_each_disaster_costs_only_its_own_exercise(tmp_path):
    disasters = {
        "extract": ("return schedule[k", "syntax error in all.py, line"),
        "continuous_signal": ("return endless", "endless loop"),
        "level_time": ("import sys; sys.exit(0)", "SystemExit"),
        "tweedie": ("return spoilt(x)", "spoilt has a syntax error in all.py, line 4"),
        "heun": ("import os; os._exit(3)", "ended the interpreter"),
        "langevin_step": ("import time; x = torch.ones(10**8); time.sleep(9)", "memory"),
    }
    code = ["raise SystemExit", "endless = 0", "while True: endless += 1", "def spoilt(x) x"]
    code += [answer(name, body) for name, (body, _) in disasters.items()]
    code += [EXERCISES[name].code() for name in ("q_sample", "ddim", "karras_sigmas")]
    write(tmp_path, {"all.py": "\n".join(code), "conftest.py": "raise SystemExit"})
    failed = failures(grade([tmp_path], 3, seconds=2))
    failed = {name: why for name, why in failed.items() if "Not answered" not in why}
    assert failed.keys() == disasters.keys()
    assert all(says in failed[name] for name, (_, says) in disasters.items()), failed


def test_many_endless_loops_get_less_time_and_then_none(monkeypatch):
    now, allowed = [0.0], []

    def hang(jobs, folder, seconds, end):
        allowed.append(seconds)
        now[0] += seconds + 4  # a worker takes some seconds to start
        return [Verdict({"": "endless loop"})]

    monkeypatch.setattr(supervisor, "_run_worker", hang)
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: now[0]))
    verdicts = supervisor.run_jobs([("extract", "")] * 200, seconds=10)
    assert allowed[:6] == [10] * 5 + [2.5] and len(allowed) > len(EXERCISES) and now[0] < 560
    assert len(verdicts) == 200 and "used up the time" in verdicts[-1].text(EXERCISES["extract"])


ACCENTED = FORWARD + "\ncafé = '±'\n"
NOTEBOOK = as_notebook(ACCENTED, "%%time\n%matplotlib inline\n!pip list\n")
FORMS = {
    "hw/hw/lecture_3/forward_diffusion.py": ACCENTED.encode(),
    "forward_diffusion (1).py": ACCENTED.replace("\n", "\r\n").encode("utf-8-sig"),
    "Forward Diffusion.PY": ACCENTED.encode("cp1252"),
    "declared.py": b"# coding: mac-roman\n" + ACCENTED.encode("mac-roman"),
    "notepad.py": ACCENTED.encode("utf-16"),
    "unmarked.py": ACCENTED.encode("utf-16-be"),
    "forward_diffusion.py.txt": ACCENTED.replace("\n", "\r").encode(),
    "Copy of homework.ipynb": NOTEBOOK.encode(),
    "homework.ipynb.json": NOTEBOOK.encode("utf-16"),
    "outer.zip": zipped({"inner.zip": zipped({"hw\\forward_diffusion.py": ACCENTED})}),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_files_as_students_hand_them_in(name, packed, tmp_path):
    files = {name: FORMS[name], "__MACOSX/._forward_diffusion.py": b"\0\5", "report.pdf": "%PDF"}
    files["forward_diffusion.ipynb"] = as_notebook(BLANK)
    for folder in (".ipynb_checkpoints", "support/solutions", "checks", "env/bin"):
        files[f"{folder}/forward_diffusion.py"] = BLANK.replace("raise", "return")
    files["env/pyvenv.cfg"] = ""
    sources = read_submission([write(tmp_path, {"hw.zip": zipped(files)} if packed else files)])
    (found,) = answers_to(EXERCISES["extract"], sources)
    assert len(sources) == 2 and found.code.endswith("café = '±'\n")
    assert found.code.split("import math")[1] == CLEAN.code.split("import math")[1]
    assert ("read as Windows-1252" in found.remark) == (name == "Forward Diffusion.PY")


CLEAN = read_source("clean.py", ACCENTED.encode())


@pytest.mark.parametrize(
    "files, counted",
    [
        ({"forward_diffusion.py": 1, "forward_diffusion.ipynb": 0}, [1]),
        ({"forward_diffusion.py": 0, "forward_diffusion.ipynb": 2}, [2]),
        ({"forward_diffusion.py": 1, "forward_diffusion.ipynb": 1}, [1]),
        ({"forward_diffusion.py": 1, "forward_diffusion.ipynb": 2}, [2, 1]),
        ({"forward_diffusion.py": 1, "scratch.py": 2, "answers/extract.saved.py": 3}, [1]),
        ({"forward_diffusion.py": 0, "scratch.py": 2, "answers/extract.saved.py": 3}, [2]),
        ({"forward_diffusion.py": 0, "answers/extract.saved.py": 3}, [3]),
        ({"forward_diffusion.py": 0, "answers/q_sample.saved.py": 3}, []),
        ({"ann_4101_8801_extract.saved-1.py": 3, "ann_4101_8802_q_sample.saved-1.py": 4}, [3]),
    ],
)
def test_which_version_counts(files, counted, tmp_path):
    for name, number in files.items():
        code = answer("extract", f"return {number}") if number else BLANK
        write(tmp_path, {name: as_notebook(f"# %%\n{code}") if name.endswith("ipynb") else code})
    found = answers_to(EXERCISES["extract"], read_submission([tmp_path]))
    assert [int(source.code.split()[-1]) for source in found] == counted


def test_two_different_answers_are_named_not_guessed(tmp_path, capsys):
    write(tmp_path, {"forward_diffusion.py": FORWARD, "forward_diffusion (1).py": WRONG_EXTRACT})
    failed = failures(results := grade([tmp_path], 3))
    assert "hand in one. In forward_diffusion (1).py" in failed["extract"]
    assert "q_sample" not in failed
    print_table(results | {"output": "\x1b[2J"})
    table = capsys.readouterr().out
    assert "note: ?[2J" in table and re.search(r"ddim +0 / \d+  not answered", table)


@pytest.mark.parametrize(
    "files, remark",
    [
        ({}, "no .py or .ipynb file was found"),
        ({"report.pdf": "%PDF"}, "no .py or .ipynb file was found, only report.pdf"),
        ({"hw.zip": zipped({"hw.docx": ""})}, "only hw.zip/hw.docx"),
        ({"hw.zip": "not a zip"}, "hw.zip is not a readable zip"),
        ({"hw.ipynb": "<html>"}, "hw.ipynb is not a readable notebook"),
        ({"hw.ipynb": json.dumps({"cells": [3]})}, "hw.ipynb is not a readable notebook"),
        ({"hw.py": b"\x89PNG\r\n\x1a\n\0\0"}, "hw.py is not a text file"),
        ({"hw.py": "x = 1\n" * 60_000}, "hw.py has over 300000 characters"),
        (
            {"hw.py": "x = " + "1 + " * 9000 + "1"},
            "no exercise of this assignment is answered in hw",
        ),
        ({"a.zip": zipped({"b.zip": zipped({"c.zip": zipped({"d.zip": ""})})})}, "inside 3 other"),
    ],
)
def test_a_remark_says_why_nothing_was_graded(files, remark, tmp_path):
    results = grade([write(tmp_path, files)])
    assert remark in results["output"] and len(results["tests"]) == len(EXERCISES)


@pytest.mark.parametrize("nested", [False, True])
def test_a_zip_bomb_is_refused_unread(nested, tmp_path, monkeypatch):
    monkeypatch.setattr("cis6270.grading.submission.MAX_MEGABYTES", 1)
    bomb = zipped({"a.py": bytes(2**21)})
    write(tmp_path, {"hw.zip": zipped({"inner.zip": bomb}) if nested else bomb})
    assert "hw.zip is too large" in grade([tmp_path / "hw.zip"])["output"]


def test_a_long_script_full_of_magics_is_read_quickly():
    began = time.process_time()
    source = read_source("hw.py", (FORWARD + "%pwd\nx = 1\n" * 2000).encode())
    assert "q_sample" in source.answered and time.process_time() - began < 5


def test_grading_never_loads_torchs_compiler():
    """It takes a second, and much of the memory that a submission is allowed.

    MeanFlow's loss cannot help it: torch.func.jvp loads it.
    """
    code = """import sys
from cis6270.grading.marking import exercises, mark
print({mark(e, e.code()).text(e) for n, e in exercises().items() if n != 'meanflow_loss'})
print("torch._dynamo" in sys.modules)"""
    assert python("-c", code).stdout.split() == ["{''}", "False"]
