"""Every lecture script, found by itself, is a program, a notebook and a module."""

import ast
import importlib.util
import io
import json
import re
import symtable
import sys
from contextlib import redirect_stdout

import jupytext
import pytest
from helpers import ROOT, SCRIPTS, python, run_here
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

QUICK = "--steps 20 --samples 16 --quiet"
# The others run as the program but in the test's own process, which has torch loaded already.
IN_A_NEW_PROCESS = "first_model", "guidance", "lightning_training", "masked_diffusion"
HAS_LIGHTNING = importlib.util.find_spec("lightning") is not None
RUNNABLE = [s for s in SCRIPTS if HAS_LIGHTNING or s.stem != "lightning_training"]
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)


def skip_without_extra(script):
    if script not in RUNNABLE:
        pytest.skip("needs the lightning extra")


def is_guard(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


@each_script
def test_shape(script):
    text = script.read_text(encoding="utf-8")
    assert text.startswith('# %% [markdown]\n"""\n') and "__file__" not in text
    assert f"python {script.parent.name}/{script.name}" in text
    markers = re.findall(r"^# %% (.*)", text, re.MULTILINE)
    assert markers[::2] == ["[markdown]"] * len(markers[1::2])
    for number, title in enumerate(markers[1::2], 1):
        assert re.fullmatch(rf"{number:02d}\. [^=]+", title)


@each_script
def test_no_line_of_a_formula_could_be_taken_for_a_list(script):
    """CommonMark, which GitHub uses, starts a list at a line that opens with + or -."""
    formulas = re.findall(r"\$\$.*?\$\$", script.read_text(encoding="utf-8"), re.DOTALL)
    assert [formula for formula in formulas if re.search(r"\n# [-+*] ", formula)] == []


@each_script
def test_every_cell_ends_with_what_to_notice_and_what_to_try(script):
    for cell in jupytext.read(script, fmt="py:percent").cells:
        if cell.cell_type == "code":
            last = [node for node in ast.parse(cell.source).body if is_guard(node)][-1:]
            calls = [ast.unparse(line) for guard in last for line in guard.body]
            assert any(call.startswith("run.remark(") for call in calls[-2:]), cell.source[:200]


@each_script
def test_no_line_packs_several_steps(script):
    """`a, b = f(x), g(y)` is two steps. Unpacking one result, or naming plain values, is one."""
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
        where = f"{script.name}:{getattr(node, 'lineno', 0)}"
        assert not isinstance(node, ast.NamedExpr), where
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple):
            parts = node.value.elts if isinstance(node.value, ast.Tuple) else []
            assert not any(isinstance(part, ast.Call | ast.BinOp) for part in parts), where


@each_script
def test_no_function_reads_a_demonstrations_globals(script):
    text = script.read_text(encoding="utf-8")
    guards = [node for node in ast.parse(text).body if is_guard(node)]
    demo = {
        n.id
        for g in guards
        for n in ast.walk(g)
        if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    }
    tables = [
        t
        for t in symtable.symtable(text, script.name, "exec").get_children()
        if "comp" not in t.get_name()
    ]
    for table in tables:
        tables += table.get_children()
        assert not {s.get_name() for s in table.get_symbols() if s.is_global()} & demo, table


@each_script
def test_jupytext_round_trip(script):
    text = script.read_text(encoding="utf-8")
    book = jupytext.reads(text, "py:percent")
    code = "\n".join(cell.source for cell in book.cells if cell.cell_type == "code")
    assert [ast.dump(n) for n in ast.parse(code).body] == [
        ast.dump(n) for n in ast.parse(text).body[1:]
    ]
    assert (
        jupytext.writes(jupytext.reads(jupytext.writes(book, "ipynb"), "ipynb"), "py:percent")
        == text
    )


def test_importing_prints_writes_and_draws_nothing(tmp_path):
    modules = ", ".join(
        f"{s.parent.name}.{s.stem}" for s in RUNNABLE if s.stem != "lightning_training"
    )
    code = f"""import sys, torch
state = torch.get_rng_state()
import {modules}
assert "matplotlib" not in sys.modules and torch.equal(state, torch.get_rng_state())
{"import lecture_4.lightning_training" * HAS_LIGHTNING}"""
    done = python("-c", code, "--stpes", cwd=tmp_path)
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("", "", [])


def execute(book, folder, argument):
    manager = AsyncKernelManager()
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", *argument]
    client = NotebookClient(book, km=manager, timeout=300, resources={"metadata": {"path": folder}})
    client.execute(cleanup_kc=True)
    return [cell for cell in book.cells if cell.cell_type == "code"]


def printed(cell):
    return "".join(out.text for out in cell.outputs if out.get("name") == "stdout")


@each_script
def test_shell_and_kernel_agree(script, tmp_path, monkeypatch):
    """From another folder on a cp1252 console; then cell by cell, as VS Code starts a kernel."""
    skip_without_extra(script)
    out = tmp_path / "台风"
    if script.stem in IN_A_NEW_PROCESS:
        python(script, *QUICK.split(), "--out", out, cwd=tmp_path, PYTHONIOENCODING="cp1252")
    else:
        monkeypatch.chdir(tmp_path)
        with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")):
            run_here(script, out, *QUICK.split())
    saved = json.loads((out / "run.json").read_text(encoding="utf-8"))
    assert saved["config"]["steps"] == 20 and saved["report"]

    text = script.read_text(encoding="utf-8").replace('flags=""', f'flags="{QUICK}"')
    cells = execute(jupytext.reads(text, "py:percent"), tmp_path, ["--f={connection_file}"])
    for cell in cells:
        pictures = [out for out in cell.outputs if out.output_type == "display_data"]
        assert printed(cell).strip(), cell.source[:200]
        assert (
            "    run.show" not in cell.source.split("__main__")[-1]
            or pictures
            or "__main__" not in cell.source
        )
    inline = [
        o for c in cells for o in c.outputs if {"image/png", "image/gif"} & o.get("data", {}).keys()
    ]
    files = [f for f in out.iterdir() if f.suffix in (".png", ".gif") and "panels_" not in f.name]
    assert len(inline) == len(files) > 0
    again = json.loads((tmp_path / "outputs" / script.stem / "run.json").read_bytes())["report"]
    for name, value in saved["report"].items():
        if isinstance(value, float) and "seconds" not in name:
            assert again[name] == pytest.approx(value, rel=1e-3, abs=1e-5), name


def test_a_cell_run_again_repeats_its_numbers(tmp_path):
    book = jupytext.read(ROOT / "lecture_3/forward_diffusion.py")
    book.cells.append(new_code_cell(book.cells[-1].source))
    cells = execute(book, tmp_path, ["-f", "{connection_file}"])
    assert "mean_gap" in printed(cells[-1]) and printed(cells[-1]) == printed(cells[-2])


OWN_SCRIPT = """
from cis6270.data import toy_images
from cis6270.runner import common_parser, pick_device, print_report, save_run, set_seed

def main():
    parser = common_parser("Mine, with a σ")
    parser.add_argument("--folder", default="none")
    parser.set_defaults(steps=3, samples=2)
    args = parser.parse_args()
    set_seed(args.seed)
    images = toy_images(args.samples, 8, 0).to(pick_device(args.device))
    report = {"folder": args.folder, "σ": list(images.shape)}
    print_report("Mine", report)
    save_run(args.out, config=vars(args), report=report)

if __name__ == "__main__":
    main()
"""


def test_a_script_of_the_helpers_alone_runs_in_both(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_SCRIPT, encoding="utf-8")
    assert "--steps" in python("mine.py", "--help", cwd=tmp_path, PYTHONIOENCODING="cp1252").stdout
    python("mine.py", cwd=tmp_path, PYTHONIOENCODING="cp1252")
    execute(jupytext.reads(OWN_SCRIPT, "py:percent"), tmp_path, ["--f={connection_file}"])
    for name in ("mine", "notebook"):
        saved = json.loads((tmp_path / "outputs" / name / "run.json").read_bytes())
        assert saved["report"] == {"folder": "none", "σ": [2, 1, 8, 8]}


@pytest.mark.parametrize(
    "flags, says",
    [
        ("--steps 0", "--steps"), ("--samples -4", "--samples"), ("--stpes 5", "--stpes"),
        ("--device tpu", "tpu"), ("--out empty.png/x", "empty.png"), ("--data nowhere", "nowhere"),
        ("--data empty.png", "empty.png"), ("--data cut-idx3-ubyte", "cut-idx3-ubyte"),
        ("--size 100000", "--size"),
    ],
)  # fmt: skip
def test_bad_input_gets_one_line_before_any_work(flags, says, tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "cut-idx3-ubyte").write_bytes(bytes([0, 0, 8, 3] + [0, 0, 0, 2] * 3 + [1]))
    done = python(ROOT / "lecture_3/forward_diffusion.py", *flags.split(), cwd=tmp_path, ok=False)
    assert done.stdout == "" and len(done.stderr.splitlines()) == 1 and says in done.stderr


@pytest.mark.parametrize(
    "script, flags",
    [
        ("lecture_4/image_diffusion.py", "--size 1000"),
        ("lecture_4/image_diffusion.py", "--size 296 --precision float32"),
        ("lecture_4/image_diffusion.py", "--size 384 --precision bfloat16"),
        ("lecture_4/image_diffusion.py", "--size 128 --samples 100000"),
        ("lecture_4/conditional_diffusion.py", "--batch-size 1024"),
        ("lecture_4/storm_metrics.py", "--steps 512 --samples 10000"),
        ("lecture_4/conditional_diffusion.py", "--size 64 --batch-size 1024 --dim 128"),
    ],
)
def test_work_past_a_limit_is_refused(script, flags, tmp_path, monkeypatch):
    monkeypatch.setattr("cis6270.training.Trainer.step", lambda *_: pytest.fail("it trains"))
    with pytest.raises(ValueError, match="the limit is"):
        run_here(script, tmp_path, *flags.split())


def test_memory_that_runs_out_all_the_same_takes_one_line():
    code = "import torch, cis6270.runner as r; r.common_parser('').parse_args(); torch.empty(2**58)"
    assert python("-c", code, "--out", ".", ok=False).stderr.startswith("error: out of memory")


def test_a_script_runs_once_under_spawn(tmp_path):
    """A worker, as Windows and macOS start one, imports the program again."""
    spawn = """
    import multiprocessing
    worker = multiprocessing.get_context("spawn").Process(target=expected_gap, args=[4])
    worker.start()
    worker.join()
    raise SystemExit(worker.exitcode)
"""
    text = (ROOT / "lecture_3/forward_diffusion.py").read_text(encoding="utf-8")
    (tmp_path / "lecture.py").write_text(text + spawn, encoding="utf-8")
    assert python("lecture.py", *QUICK.split(), cwd=tmp_path).stdout.count("Checks passed") == 1


def test_help_on_a_cp1252_console():
    assert (
        "--data"
        in python(ROOT / "lecture_4/image_diffusion.py", "-h", PYTHONIOENCODING="cp1252").stdout
    )


@pytest.mark.slow
@each_script
def test_defaults_meet_every_claim(script, tmp_path):
    skip_without_extra(script)
    assert run_here(script.relative_to(ROOT).as_posix(), tmp_path)  # a missed claim would exit


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, tmp_path):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT)
        target = next(tmp_path.glob("*.whl"))
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", target)
    there = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    assert (
        str(tmp_path) in python("-c", "import lecture_3; print(lecture_3.__file__)", **there).stdout
    )
    assert (
        "Checks passed"
        in python("-m", "lecture_3.forward_diffusion", "--steps", 20, **there).stdout
    )
    python("-m", "cis6270", "handout", "given", **there)
    assert (tmp_path / "given/notes/chapter_3.md").exists()
    python("-m", "cis6270", "grade", ROOT, "--out", "marks", **there)
    tests = json.loads((tmp_path / "marks/results.json").read_bytes())["tests"]
    assert {test["status"] for test in tests} == {"passed"}
