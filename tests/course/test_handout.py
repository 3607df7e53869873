"""Handouts, and all that a student does with one."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv
import zipfile
from pathlib import Path

import nbformat
import pytest
import torch
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from cis6270.console import InputError
from cis6270.grading.catalogue import SOLUTION, assignment, exercises, scripts
from cis6270.grading.grade import grade
from cis6270.grading.handout import contents, write_handout
from cis6270.grading.hidden import promise
from cis6270.grading.student import run_checks
from cis6270.grading.submission import read_submission
from cis6270.grading.weeks import WEEKS, week_of
from cis6270.homework import folder, replay
from cis6270.homework.cells import Cells
from cis6270.homework.checker import Checker
from cis6270.homework.loading import marked
from cis6270.homework.manifest import read_manifest

EXERCISES = exercises()
QUICK = "--steps", "20", "--samples", "16", "--quiet"
WRONG_DDIM = "return step.x"


def unpacked(root, week, with_solutions=False):
    """A student's folder, just after this week's zip has been unzipped there."""
    for name, data in contents(None, week, with_solutions).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    folder.lay_out(root)
    return root


@pytest.fixture
def week_2(tmp_path):
    return unpacked(tmp_path / "handout", 2)


def answered(text, name, body=None):
    """The text with this exercise's blank filled in: by its solution, unless `body` is given."""
    body = body or textwrap.dedent(SOLUTION.search(EXERCISES[name].source)[2]).rstrip()
    stub = rf'^( +)raise NotImplementedError\("Exercise {re.escape(name)} is.*$'
    return re.sub(stub, lambda line: textwrap.indent(body, line[1]), text, flags=re.MULTILINE)


def paste(root, name, body=None, suffix=".py"):
    path = (root / EXERCISES[name].file).with_suffix(suffix)
    if suffix == ".py":
        path.write_text(answered(path.read_text("utf-8"), name, body), "utf-8")
        return
    book = nbformat.read(path, 4)
    for cell in book.cells:
        cell.source = answered(cell.source, name, body)
    nbformat.write(book, path)


def checker(root):
    return Checker(read_manifest(root))


def points(root, name):
    return checker(root).result(EXERCISES[name]).verdict.points(EXERCISES[name])


def only_our_packages():
    """The environment of a Python, started with -S, that has torch but not the course."""
    return {**os.environ, "PYTHONPATH": sysconfig.get_path("purelib")}


def student(root, *args, code=0):
    """Python, with the handout's `support` in place of the course."""
    environment = only_our_packages()
    environment["PYTHONPATH"] = f"{root / 'support'}{os.pathsep}{environment['PYTHONPATH']}"
    return run([sys.executable, "-S", *args], root, code, environment)


def run(command, cwd, code=0, environment=None):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, encoding="utf-8"
    )
    assert code in (None, done.returncode), f"{command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done


def execute(book, cwd, python=(sys.executable, "-S"), environment=None):
    """All that each cell printed, in a kernel that cannot see the course."""
    manager = AsyncKernelManager()
    manager.kernel_spec.argv = [*python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    client = NotebookClient(book, km=manager, timeout=300, resources={"metadata": {"path": cwd}})
    client.execute(cleanup_kc=True, env=environment or only_our_packages())
    return ["".join(out.get("text", "") for out in cell.get("outputs", ())) for cell in book.cells]


# What a handout holds


@pytest.mark.parametrize("week", WEEKS)
def test_a_handout_has_the_solutions_of_earlier_weeks_and_no_others(week):
    files = contents(None, week, with_solutions=True)
    carried = {Path(name).stem for name in files if name.startswith("support/solutions/")}
    assert carried == {name for name, e in EXERCISES.items() if e.week < week}
    assert json.loads(files["support/handout.json"])["assigned"] == list(assignment(week=week))
    texts = (data for name, data in files.items() if not name.endswith((".png", ".gif")))
    everything = b"\n".join(texts).decode()
    for exercise in (e for e in EXERCISES.values() if e.week >= week):
        solution = SOLUTION.search(exercise.source)[2]
        longest = max((line.strip() for line in solution.splitlines()), key=len)
        assert longest not in everything, exercise.name


def test_a_handout_holds_nothing_of_the_instructors():
    files = contents(None, None, with_solutions=True)
    private = "solutions/|hidden|marking|comparing|grade|worker|rehearsal|exercises/|improved"
    assert [name for name in files if re.search(private, name)] == []
    assert not any(b"BEGIN SOLUTION\n" in data for data in files.values())
    kept_back = [*ROOT.glob("notes/problems/solutions/*.*"), *ROOT.glob("tests/hidden/*.py")]
    assert len(kept_back) > 3 and not {path.read_bytes() for path in kept_back} & {*files.values()}
    manifest = json.loads(files["support/manifests/lecture_3.json"])["exercises"]
    assert all(
        not e["exercise"]["source"] + str(*e["exercise"]["mistakes"]) for e in manifest.values()
    )


@pytest.mark.parametrize(
    "lecture, week, chapters", [(None, 1, "3"), (None, 4, "34"), (None, 5, "345"), (4, None, "4")]
)
def test_a_handout_has_its_chapters_and_their_links_work(lecture, week, chapters):
    files = contents(lecture, week, with_solutions=False)
    names = {name.removeprefix("support/blank/") for name in files}
    assert {name[8] for name in names if name.startswith("lecture_")} == set(chapters)
    problems = {Path(name).stem for name in names if name.startswith("notes/problems/")}
    assert problems == {f"chapter_{n}" for n in chapters} | ({"project"} if week == 5 else set())
    assert ("lecture_5/project/score.py" in names) == (week == 5)
    helpers = [path for n in chapters for path in ROOT.glob(f"lecture_{n}/helpers/*.py")]
    assert all(files[p.relative_to(ROOT).as_posix()] == p.read_bytes() for p in helpers)
    for page in (name for name in files if name.endswith(".md")):
        assert b"<!--" not in files[page]
        for target in re.findall(r"\]\(([\w./-]+\.\w+)[)#]", files[page].decode()):
            assert Path(os.path.normpath(Path(page).parent / target)).as_posix() in names, page
    assert b"](chapter_3.md)" in files["notes/README.md"]


def test_each_blank_has_its_promise_and_its_check_cell():
    files = contents(None, None, with_solutions=False)
    for name, exercise in EXERCISES.items():
        script = files[f"support/blank/{exercise.file}"].decode()
        above = script[: script.index(f"Exercise {name} is unfinished")]
        assert f'{promise(exercise)} """' in " ".join(above[above.rindex('"""\n') - 900 :].split())
        book = json.loads(files[f"support/blank/{exercise.file[:-3]}.ipynb"])
        cells = ["".join(cell["source"]) for cell in book["cells"]]
        before = [c for c in cells[: cells.index(f'check("{name}")')] if c[:6] != "check("]
        assert f"Exercise {name} is unfinished" in before[-1]
    nbformat.validate(book)


def test_no_other_function_in_a_handout_could_be_taken_for_an_answer():
    for path in ROOT.glob("lecture_*/**/*.py"):
        for name in re.findall(r"^def (\w+)", path.read_text(encoding="utf-8"), re.MULTILINE):
            assert name not in EXERCISES or ROOT / EXERCISES[name].file == path, (path, name)


def test_a_blank_handout_scores_zero_though_it_carries_solutions(tmp_path):
    results = grade([unpacked(tmp_path, 2, with_solutions=True)])
    assert results["score"] == 0
    assert all("Not answered" in test["output"] for test in results["tests"])


# Checking


@pytest.fixture(scope="module")
def whole_course(tmp_path_factory):
    return unpacked(tmp_path_factory.mktemp("course"), None)


def test_every_right_answer_passes_or_waits_while_all_others_are_blank(whole_course, tmp_path):
    bench, waiting = checker(whole_course), {}
    for name, exercise in EXERCISES.items():
        script = (whole_course / exercise.file).read_text("utf-8")
        (tmp_path / "alone.py").write_text(answered(script, name), "utf-8")
        result = bench.result(exercise, live=read_submission([tmp_path / "alone.py"])[0])
        assert result.waits() or not result.verdict.failures, result.verdict.text(exercise)
        waiting[name] = result.waits()
    assert waiting["heun"] == waiting["q_sample"] == []


@pytest.mark.parametrize("ddim", [None, WRONG_DDIM, "return ("])
def test_a_right_heun_passes_whatever_ddim_is(ddim, week_2):
    paste(week_2, "heun")
    if ddim:
        paste(week_2, "ddim", ddim)
    assert points(week_2, "heun") == EXERCISES["heun"].points and points(week_2, "ddim") == 0


def test_an_answer_waits_where_no_replay_serves_until_the_other_is_right(week_2, capsys):
    solution = textwrap.dedent(SOLUTION.search(EXERCISES["heun"].source)[2])
    paste(week_2, "heun", f"ddim(step._replace(x0=7 * step.x0))\n{solution}")
    assert not run_checks(read_manifest(week_2), [EXERCISES["heun"]])
    printed = capsys.readouterr().out
    assert "? / 3  waits for ddim" in printed
    assert "Reread" not in printed and "Hidden checks" in printed
    paste(week_2, "ddim", suffix=".ipynb")
    assert run_checks(read_manifest(week_2), [EXERCISES["heun"]])


@pytest.mark.parametrize("name", ["tweedie", "heun"])
def test_a_listed_mistake_is_named_from_numbers_alone(name, week_2):
    bench, exercise = checker(week_2), EXERCISES[name]
    failed = 0
    for code, diagnosis in exercise.planted():
        (week_2 / "mine.py").write_text(code, "utf-8")
        verdict = bench.result(exercise, live=read_submission([week_2 / "mine.py"])[0]).verdict
        assert diagnosis in verdict.mistake or not verdict.failures
        failed += bool(verdict.failures)
    assert failed >= 2


def test_checking_leaves_a_kernels_modules_and_draws_alone(week_2):
    from lecture_3 import sampling

    paste(week_2, "ddim")
    state = torch.get_rng_state()
    assert points(week_2, "ddim") > 0
    assert sys.modules["lecture_3.sampling"] is sampling and torch.equal(
        state, torch.get_rng_state()
    )


def test_the_command_pytest_and_the_grader_agree(week_2):
    paste(week_2, "heun", suffix=".ipynb")
    paste(week_2, "extrapolate")
    paste(week_2, "extrapolate", "return 0", ".ipynb")
    paste(week_2, "karras_sigmas", "return (")
    printed = student(week_2, "-m", "cis6270", "check", code=1).stdout
    shown = {name: int(n) for name, n in re.findall(r"^\w+: (\S+) +(\d+) /", printed, re.MULTILINE)}
    assert {name for name in shown if shown[name]} == {"heun"} and "Different answers" in printed
    tests = student(week_2, "-m", "pytest", "-q", "-rp", "--tb=no", code=1).stdout
    passed = re.findall(r"^PASSED \S+::(\w+)", tests, re.MULTILINE)
    assert passed and all("heun" in test for test in passed)
    student(week_2, "-m", "cis6270", "pack")
    packed = zipfile.ZipFile(week_2 / "outputs/hand_in.zip").namelist()
    assert [Path(name).name for name in packed] == [
        "noise_schedulers.py", "ode_solvers.ipynb", "ode_solvers.py"
    ]  # fmt: skip
    graded = grade([week_2 / "outputs/hand_in.zip"], week=2)["tests"]
    assert shown == {test["extra_data"]["exercise"]: test["score"] for test in graded}


@pytest.mark.parametrize(
    "words, says",
    [("check hune", "hune"), ("check --week 5", "no such"), ("borrow ddim", "solution of ddim"),
     ("update README.md", "README.md"), ("pack", "nothing to hand in")],
)  # fmt: skip
def test_a_bad_command_gets_one_line(words, says, week_2):
    error = student(week_2, "-m", "cis6270", *words.split(), code=1).stderr
    assert says in error and len(error.splitlines()) == 1


NESTED = st.recursive(
    st.integers(-9, 9) | st.lists(st.floats(-9, 9, width=32), max_size=3).map(torch.tensor),
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner, inner),
    max_leaves=4,
)


@given(NESTED, st.floats(1, 9))
def test_a_replay_serves_the_same_call_and_no_other(result, scale):
    def function(x, scale=1.0):
        return result

    calls = {}
    replay.record(calls, "f", function, (torch.ones(2), scale), {})
    calls = json.loads(json.dumps(list(calls.values())))

    def replayed(x, **keywords):
        return replay.look_up(calls, "f", replay.sketch(function, (x,), keywords))

    torch.testing.assert_close(replayed(torch.ones(2), scale=scale), [result])
    for x in (torch.ones(1, 2), torch.ones(2).double(), torch.ones(2).requires_grad_()):
        assert replayed(x, scale=scale) == []
    assert replayed(torch.ones(2), scale=scale + 0.1) == []


@pytest.mark.parametrize("function", [torch.rand_like, lambda x: x.add_(1)])
def test_a_call_that_draws_or_changes_its_argument_is_not_replayed(function):
    replay.record(calls := {}, "f", lambda x: function(x), (torch.ones(2),), {})
    assert calls == {}


# Running with gaps

SCRIPT = """import torch
def blank(*_): raise NotImplementedError("Exercise blank is unfinished: here.py")
train = blank
# %% 01. Start
if __name__ == "__main__":
    x, network, scores = 1, torch.nn.Linear(1, 1), {}
# %% 02. Needs it
if __name__ == "__main__":
    x = blank()
    scores["x"] = x
    apart = 5
    print("a remark on x")
# %% 03. Needs its result
if __name__ == "__main__":
    print("stale", x)
# %% 04. Needs its score
if __name__ == "__main__":
    print(scores["x"])
# %% 05. Trains
if __name__ == "__main__":
    train(network)
# %% 06. Needs the training
if __name__ == "__main__":
    print("untrained", network)
# %% 07. Needs none of it
if __name__ == "__main__":
    print("ran", apart)
"""


def run_cells(path, text):
    path.write_text(text)
    Cells(path, {"__name__": "__main__"}).run(marked(path, ()), lambda: None)


def test_only_the_cells_that_need_a_blank_are_skipped(tmp_path, capsys):
    with pytest.raises(SystemExit, match="5 of the cells could not run. Exercise blank is"):
        run_cells(tmp_path / "here.py", SCRIPT)
    printed, told = capsys.readouterr()
    assert printed == "ran 5\n"
    assert re.findall(r'skipped "0(\d).*Exercise blank', told) == list("23456")


def test_a_students_own_error_is_not_taken_for_a_gap(tmp_path):
    with pytest.raises(NameError, match="typo"):
        run_cells(tmp_path / "here.py", SCRIPT + "    typo\n")


def test_a_script_with_a_blank_runs_on_and_finds_answers_in_notebooks(week_2):
    for name, exercise in exercises(3).items():
        if name != "heun":
            paste(week_2, name, suffix=".py" if exercise.script == "sde" else ".ipynb")
    done = student(week_2, "lecture_3/ode_solvers.py", *QUICK, code=1)
    assert "DDIM, exact" in done.stdout and "Heun, exact" not in done.stdout
    assert 'skipped "03. Heun"' in done.stderr and "Traceback" not in done.stderr
    assert done.stderr.endswith("run. Exercise heun is unfinished: lecture_3/ode_solvers.py\n")


def test_week_4_runs_with_gaps_in_week_3_and_a_wrong_answer_is_replaced_on_request(tmp_path):
    root = unpacked(tmp_path, 3)
    paste(root, "guide", "return 'mine'")
    work = {path: path.read_bytes() for path in root.glob("lecture_?/*.*")}
    write_handout(root, week=4, with_solutions=True)
    code = """import torch
from lecture_4.guidance import guide
from lecture_4.image_diffusion import drop_labels
from lecture_4.reconstruction_metrics import crps
print(guide(torch.tensor(1.0), torch.tensor(3.0), 2))
print(drop_labels(torch.tensor([3, 1]), torch.tensor([0.05, 0.5]), 0.1, 10).tolist())
crps(torch.zeros(2, 1), torch.zeros(1))"""
    done = student(root, "-c", code, code=1)
    assert done.stdout == "mine\n[10, 1]\n" and "solution stands in for drop_labels" in done.stderr
    assert "Exercise crps is unfinished" in done.stderr
    student(root, "-m", "cis6270", "borrow", "guide")
    assert student(root, "-c", code, code=1).stdout.startswith("tensor(5.)\n")
    assert all(path.read_bytes() == data for path, data in work.items())
    assert "removed" in write_handout(root, week=3) and not read_manifest(root).solution("guide")


# A new handout in an old folder


def corrected():
    files = contents(None, 2, with_solutions=True)
    fixed = "checks/test_lecture_3.py", "support/cis6270/files.py", "lecture_3/helpers/times.py"
    for name in (*fixed, "support/blank/lecture_3/sde.py", "support/blank/lecture_3/sampling.py"):
        files[name] += b"# corrected\n"
    return files, fixed


@pytest.mark.parametrize("way", ["written into it", "update", "unzipped over it"])
def test_a_correction_arrives_and_no_work_is_touched(way, tmp_path, monkeypatch):
    root = unpacked(tmp_path / "handout", 1)
    paste(root, "ddim")
    paste(root, "tweedie", suffix=".ipynb")
    (root / "notes/chapter_3.md").write_text("my remarks")
    sde = root / "lecture_3/sde.py"
    sde.write_bytes(sde.read_bytes().replace(b"\n", b"\r\n"))
    work = [root / "lecture_3/sampling.py", root / "lecture_3/exact_denoiser.ipynb"]
    before, (files, fixed) = [path.read_bytes() for path in work], corrected()
    monkeypatch.setattr("cis6270.grading.handout.contents", lambda *_: files)
    write_handout(tmp_path / "week2.zip", week=2)
    if way == "unzipped over it":
        shutil.unpack_archive(tmp_path / "week2.zip", tmp_path)
        said = student(root, "-m", "cis6270", "update").stdout
    elif way == "update":
        said = student(root, "-m", "cis6270", "update", tmp_path / "week2.zip").stdout
    else:
        said = write_handout(root, week=2)
    assert [path.read_bytes() for path in work] == before
    assert re.findall(r"kept your (\S+);", said) == ["lecture_3/sampling.py"]
    assert all((root / n).read_bytes().endswith(b"# corrected\n") for n in (*fixed, sde))
    if way != "unzipped over it":
        (kept,) = root.glob("support/local/replaced/notes/*")
        assert kept.read_text() == "my remarks"


def test_an_installed_support_gives_way_to_the_folders(week_2, tmp_path):
    shutil.copytree(week_2 / "support", tmp_path / "installed")
    (week_2 / "support/cis6270/console.py").write_text("print('corrected')")
    command = [sys.executable, "-S", "-c", "import cis6270.console"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "installed")}
    assert run(command, week_2 / "lecture_3", 0, environment).stdout == "corrected\n"


def test_a_folder_that_is_no_handout_loses_nothing(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(InputError, match="no handout, and has its own README.md"):
        write_handout(tmp_path, 3)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_folder_of_the_first_release_is_left_as_it_is(tmp_path):
    folder.write(tmp_path / "support/handout.txt", b"")
    with pytest.raises(InputError, match="earlier release"):
        write_handout(tmp_path, 3)
    assert len(list(tmp_path.rglob("*"))) == 2


def test_a_zip_cannot_write_outside_the_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "odd.zip", "w") as archive:
        archive.writestr("support/handout.json", json.dumps({"files": ["../beside.py"]}))
    with pytest.raises(InputError, match="outside its folder"):
        folder.read_handout(tmp_path / "odd.zip")


# Notebooks


def on_colab(book, drive, *cells):
    """The notebook's set-up cell, with its work kept in Drive, and then these cells."""
    set_up = next(cell.source for cell in book.cells if "use_this_notebook" in cell.source)
    set_up = set_up.replace('keep_in = "handout"', f"keep_in = {str(drive)!r}")
    return new_notebook(cells=[new_code_cell(source) for source in (set_up, *cells)])


def test_on_colab_answers_are_checked_and_outlast_the_machine(week_2, tmp_path):
    machine, drive = tmp_path / "content", tmp_path / "drive/handout"
    write_handout(machine / "handout.zip", week=1)
    book = nbformat.read(week_2 / "lecture_3/forward_diffusion.ipynb", 4)
    cells = [cell.source for cell in book.cells if cell.cell_type == "code"][1:]
    cells = [cell.partition("if __name__")[0] for cell in cells[: cells.index('check("q_sample")')]]
    cells = [cell for cell in cells if not cell.startswith("check(")]
    wrong = [answered(cell, "extract", "return schedule") for cell in cells]
    right = [answered(answered(cell, "extract"), "q_sample") for cell in cells]
    first = on_colab(book, drive, *wrong, 'check("extract")', "%pwd", *right, "check()")
    printed = execute(first, machine)
    assert re.search(r"extract +0 /", printed[len(wrong) + 1])
    assert re.search(r"extract +(\d) / \1\n.*q_sample +(\d) / \2\n", printed[-1])
    assert "Careful" not in printed[-1]

    (machine / "handout.zip").unlink()  # a new machine, where a blank notebook is run
    later = "from lecture_3 import forward_diffusion as f\n"
    later += "print(f.extract(torch.arange(5), torch.tensor([3]), (1, 2)))"
    here = "print(extract(torch.arange(5), torch.tensor([4]), (1,)))"
    printed = execute(on_colab(book, drive, *cells, "check()", here, later), machine)
    assert printed[-1] == "tensor([[3]])\n" and "tensor([4])" in printed[-2]
    assert "your answer in answers/extract.saved.py stands in" in printed[-2]
    assert points(drive, "q_sample") > 0
    assert (
        grade([drive], week=1)["score"]
        == EXERCISES["extract"].points + EXERCISES["q_sample"].points
    )


def test_check_in_a_kernel_says_when_another_version_is_graded(week_2):
    paste(week_2, "tweedie", "return x", ".ipynb")
    book = nbformat.read(week_2 / "lecture_3/exact_denoiser.ipynb", 4)
    set_up, first = [cell for cell in book.cells if cell.cell_type == "code"][:2]
    unsaved = map(new_code_cell, (EXERCISES["tweedie"].code(), 'check("tweedie")'))
    environment = only_our_packages()
    environment["PYTHONPATH"] += f"{os.pathsep}{week_2 / 'support'}"
    book = new_notebook(cells=[set_up, first, *unsaved])
    printed = execute(book, week_2 / "lecture_3", environment=environment)[-1]
    assert re.search(r"tweedie +(\d) / \1\n +Careful: lecture_3/exact_denoiser.ipynb", printed)


def test_a_notebook_that_jupytext_has_made_a_script_still_runs(week_2):
    for name in exercises(3):
        paste(week_2, name, suffix=".ipynb")
    student(week_2, "-m", "jupytext", "--to", "py:percent", "lecture_3/forward_diffusion.ipynb")
    code = "import runpy, lecture_3.forward_diffusion\n"
    code += "runpy.run_path('lecture_3/forward_diffusion.py', run_name='__main__')"
    assert "Checks passed" in student(week_2, "-c", code, *QUICK).stdout


@pytest.mark.slow
def test_every_week_in_a_new_venv_that_has_only_the_handouts(tmp_path):
    """Every other script is answered in its notebook, and `guide`, of week 3, never."""
    venv.create(tmp_path / "venv", with_pip=True)
    tools = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    python, command, root = tools / "python", tools / "cis6270", tmp_path / "handout"
    # A folder named in a .pth file lends its packages, but its own .pth files are not read.
    lent = tmp_path / "lent"
    lent.mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search(r"cis6270|^lecture_|^pip\b|\.pth$", package.name):
            (lent / package.name).symlink_to(package)
    site = run([python, "-c", "import site; print(site.getsitepackages()[0])"], tmp_path).stdout
    (Path(site.strip()) / "lent.pth").write_text(f"{lent}\n")
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for module in ("cis6270", "lecture_3"):
        run([python, "-c", f"import {module}"], tmp_path, 1, clean)

    faults = []

    def play(script, gaps):
        done = run([python, script, *QUICK], root, None, clean)
        skipped = "of the cells could not run" in done.stderr
        if (done.returncode, skipped) != (gaps, gaps) or "Traceback" in done.stderr:
            faults.append(f"{script}, with{'out' * (not gaps)} gaps:\n{done.stderr[-1500:]}")

    every = [path for lecture in (3, 4, 5) for path in scripts(lecture)]
    suffixes = {path.stem: (".py", ".ipynb")[number % 2] for number, path in enumerate(every)}
    for week in WEEKS:
        write_handout(new := tmp_path / f"week{week}.zip", week=week, with_solutions=week > 3)
        if week % 2:
            shutil.unpack_archive(new, tmp_path)
        if week == 1:
            run([python, "-m", "pip", "install", "./support"], root, 0, clean)
        run([command, "update", *[new] * (week % 2 == 0)], root, 0, clean)
        assert re.search(r"total +0 /", run([command, "check"], root, 1, clean).stdout)

        mine = {name: e for name, e in assignment(week=week).items() if name != "guide"}
        for script in sorted({exercise.file for exercise in mine.values()}):
            play(script, gaps=True)
        for name, exercise in mine.items():
            paste(root, name, suffix=suffixes[exercise.script])
        earned = sum(exercise.points for exercise in mine.values())
        printed = run([command, "check"], root, int(week == 3), clean).stdout
        assert re.search(rf"total +{earned} /", printed), printed
        if week < 3:
            run([python, "-m", "pytest", "-q"], root, 0, clean)
        run([command, "pack"], root, 0, clean)
        assert grade([root / "outputs/hand_in.zip"], week=week)["score"] == earned

        for path in every:
            section = re.search(r"Notes: Sections? (\d\.\d+)", path.read_text("utf-8"))[1]
            if week_of(section) == week and path.stem != "lightning_training":
                play(path.relative_to(ROOT), gaps=path.stem in ("guidance", "image_diffusion"))
    assert not faults, "\n".join(faults)

    book = nbformat.read(root / "lecture_3/forward_diffusion.ipynb", 4)
    for cell in book.cells:
        for name in exercises(3):
            cell.source = answered(cell.source, name)
    printed = "".join(execute(book, root / "lecture_3", [str(python)], clean))
    assert "Checks passed" in printed and "Careful" not in printed and " 0 / " not in printed
    run([python, "-m", "lecture_5.project.score", "--help"], root, 0, clean)
