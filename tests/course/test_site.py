"""The web site and the PDF. Only the last few tests need Quarto."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from html import unescape

import build
import nbformat
import numpy as np
import pytest
import torch
from helpers import ROOT, SCRIPTS, python
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from publishing import book, checks, films, installing, quarto, runs, script_pages, sources, website
from publishing.links import Links
from publishing.pages import Page, core_path, of_documents

from cis6270.console import InputError
from cis6270.grading.catalogue import SOLUTION, exercises
from cis6270.grading.handout import write_handout
from lecture_3.helpers.animation import animate_images, animate_points
from lecture_5.helpers import flow_figures

needs_quarto = pytest.mark.skipif(not shutil.which("quarto"), reason="needs Quarto")


def gif_of(greys, size=(6, 6)):
    first, *rest = (Image.new("RGB", size, (grey,) * 3) for grey in greys)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest)
    return file.getvalue()


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("L"))


def small_course(**changes):
    files = {
        "README.md": "# Front\n\nSee [how](notes/chapter_3.md#a-part), and Section 3.2.\n",
        "notes/README.md": "# Notes\n\n| A | B |\n|---|---|\n| 3.1, 3.2 | [a](../README.md) |\n",
        "notes/chapter_3.md": "# Chapter 3. One\n\nOpening.\n\n## 3.1 First\n<!-- code: x -->\n\n"
        "It is 0.5<!--= half --> by $\\log p \\mid q$.\n\n![Greys](figures/a-b.gif)\n\n"
        "## 3.2 Second\n\nAs in Section\n3.1.\n\n### A part\n\n$$\\hat x_0 = \\frac{x}{a}$$\n",
    }
    files = {name: text.encode() for name, text in (files | changes).items()}
    return sources.Course(files | {"notes/figures/a-b.gif": gif_of([0, 100, 200])})


def rewritten(text, course=None):
    course = course or small_course()
    page = Page("docs/a", "docs/a.md", "A", text)
    links = Links(course, list(of_documents(course)))
    return links.rewritten(page, lambda to, anchor: f"{to.name}#{anchor}", lambda path, _: path)


@pytest.fixture(scope="module")
def whole():
    course = sources.checkout()
    return course, build.all_pages(course, quick=False, only=[])


def test_every_script_chapter_section_and_manual_page_has_a_page(whole):
    _, pages = whole
    names = [page.name for page in pages]
    wanted = [*SCRIPTS, *ROOT.glob("docs/*.md"), *ROOT.glob("notes/**/chapter_*.md")]
    wanted = [path for path in wanted if "solutions" not in path.parts]
    assert {path.relative_to(ROOT).with_suffix("").as_posix() for path in wanted} <= set(names)
    assert len(names) == len(set(names)) and all(page.title for page in pages)
    notes = "".join(path.read_text("utf-8") for path in sorted(ROOT.glob("notes/chapter_*.md")))
    assert [p.section for p in pages if p.section] == re.findall(r"^## ([\d.]+) ", notes, re.M)


def test_no_solution_of_a_written_problem_is_published(whole):
    course, pages = whole
    published = "\n".join(page.body for page in pages)
    assert not [name for name in course.files if "solutions" in name or "hidden" in name]
    for path in ROOT.glob("notes/problems/solutions/*.*"):
        longest = sorted(path.read_text("utf-8").splitlines(), key=len)
        assert not [line for line in longest[-40:] if "<!--" not in line and line in published]


def test_every_section_that_a_page_mentions_exists(whole):
    _, pages = whole
    mentioned = {n for page in pages for n in re.findall(r"Section\s+(\d+\.\d+)", page.body)}
    assert mentioned == {page.section for page in pages} - {""}


def test_the_readme_and_the_notes_give_one_core_path(whole):
    course, pages = whole
    in_readme, in_notes = (
        re.findall(
            r"(lecture_\d/\w+)\.py\)",
            course.text(name).split("## The core path")[1].split("\n## ")[0],
        )
        for name in ("README.md", "notes/README.md")
    )
    bodies = {page.section: page.body for page in pages}
    of_sections = [re.search(r"lecture_\d/\w+", bodies[number])[0] for number in core_path(course)]
    assert in_readme == in_notes == list(dict.fromkeys(of_sections)) and len(in_readme) == 14


def test_a_chapter_is_cut_at_its_sections_and_loses_its_tags():
    pages = {page.name: page for page in of_documents(small_course())}
    assert list(pages) == [
        "index",
        "notes/index",
        "notes/chapter_3",
        "notes/section_3_1",
        "notes/section_3_2",
    ]
    assert pages["notes/section_3_1"].body.startswith("It is 0.5 by")
    assert "\n## A part\n" in pages["notes/section_3_2"].body


def test_files_saved_on_windows_give_the_same_pages():
    course = small_course()
    saved = {
        name: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") if name.endswith(".md") else data
        for name, data in course.files.items()
    }
    assert list(of_documents(sources.Course(saved))) == list(of_documents(course))


@pytest.mark.parametrize(
    "text, becomes",
    [
        ("[a](../notes/chapter_3.md)", "[a](notes/chapter_3#)"),
        ("[a](../notes/chapter_3.md#32-second)", "[a](notes/section_3_2#)"),
        ("[a](../notes/chapter_3.md#a-part)", "[a](notes/section_3_2#a-part)"),
        ("(Section\n3.1).", "([Section 3.1](notes/section_3_1#))."),
        ("[Section 3.1](../README.md)", "[Section 3.1](index#)"),
        ("![a](../notes/figures/a-b.gif)", "notes/figures/a-b.gif"),
        ("[a](../notes/problems/solutions/project.md)", "a"),
    ],
)
def test_links_lead_to_pages(text, becomes):
    assert rewritten(text) == becomes


@pytest.mark.parametrize(
    "text",
    [
        "`Section 3.1`", "$f[a](../README.md)$",
        "```python\n# Section 3.1\nup[1](../README.md)\n```",
        "## On Section 3.1", "Section 3.12", "[a](https://example.org)", "[broken](lost.md)",
    ],
)  # fmt: skip
def test_code_formulas_and_broken_links_are_left_as_they_are(text):
    assert rewritten(text) == text


@given(st.text("<>&`$*\\_[]()a \n", max_size=60))
def test_what_a_script_prints_stays_text(text):
    opening, *lines, closing = script_pages.printed(f"x{text}x").split("\n")
    inner = re.fullmatch(r'<pre class="printed">([^<>]*)</pre>', "\n".join(lines))[1]
    assert (
        unescape(inner) == f"x{text}x" and opening == closing + "{=html}" and closing not in inner
    )


def test_a_remark_of_several_lines_becomes_one_paragraph():
    shown = script_pages.printed("  a  1\n  Notice: x < 1,\n          always.\n  Try:    2.\n")
    assert re.findall(r">([^<>\n]+)<", shown) == [
        "  a  1",
        "Notice.",
        " x &lt; 1, always.",
        "Try.",
        " 2.",
    ]


@given(st.lists(st.integers(0, 255), min_size=2, max_size=9, unique=True))
def test_a_film_keeps_every_frame_in_order_and_its_still_both_ends(greys):
    gif = gif_of(greys)
    files = films.frame_files("f/a.gif", gif)
    assert [pixels(files[f"f/a/{index}.png"])[0, 0] for index in range(len(files))] == greys
    assert f'max="{len(greys) - 1}"' in films.player("f/a.gif", gif, "a")
    still = pixels(films.still(gif))
    assert still.shape == (6, 24) and (still[0, 0], still[-1, -1]) == (greys[0], greys[-1])


def test_an_animation_shows_each_frames_own_points_and_no_earlier_ones():
    places = {"left": torch.tensor([[-2.0, 0]] * 50), "right": torch.tensor([[2.0, 0]] * 50)}
    columns = []
    for frame in films.frames_of(animate_points("A", places)):
        red, _, blue = np.asarray(frame).astype(int).transpose(2, 0, 1)
        columns.append((blue - red > 100).any(axis=0).nonzero()[0] / frame.width)
    assert columns[0].max() < 0.45 and columns[1].min() > 0.65


def test_an_animation_of_images_shows_each_frames_own():
    sheets = {str(value): torch.full((1, 1, 1, 8, 8), value) for value in (-1.0, 0.0, -0.5)}
    frames = films.frames_of(animate_images("A", sheets, ["row"], ["column"]))
    where = np.asarray(frames[0].convert("L")) == 0
    greys = [np.median(np.asarray(frame.convert("L"))[where]) for frame in frames]
    assert greys == pytest.approx([0, 128, 64], abs=3)


def test_the_film_of_two_flows_captions_each_state_with_its_time(monkeypatch):
    monkeypatch.setattr("lecture_3.helpers.animation.animate_points", lambda *given: given)
    times = torch.linspace(1, 0, 51).view(51, 1, 1).expand(51, 3, 2)
    _, frames, panels = flow_figures.film({"up": times, "down": -times})
    assert panels == ["up", "down"] and list(frames)[::25] == ["t = 1.00", "t = 0.00"]
    for caption, clouds in frames.items():
        t = float(caption.removeprefix("t = "))
        assert clouds[:, 0, 0].tolist() == pytest.approx([t, -t], abs=1e-6)


SCRIPT = '''# %% [markdown]
"""
# A title
"""

# %% 01. One
# a comment
import cis.a
from cis import b

def f():
    from cis.c import x
'''


@pytest.mark.parametrize(
    "file, old, new, runs_again",
    [
        ("s.py", "A title", "Another", False), ("s.py", "a comment", "another", False),
        ("cis/a.py", "1", "1  # why", False), ("cis/unused.py", "1", "2", False),
        ("cis/a.py", "Words", "Other words", False), ("cis/e.py", "1", "2", True),
        ("s.py", "def f", "def g", True), ("s.py", "01. One", "01. Two", True),
        *((f"cis/{name}.py", "1", "2", True) for name in ("a", "b", "c", "d", "__init__")),
    ],
)  # fmt: skip
def test_only_a_change_of_code_that_a_script_uses_makes_it_run_again(
    file, old, new, runs_again, tmp_path
):
    (tmp_path / "cis").mkdir()
    (tmp_path / "s.py").write_text(SCRIPT)
    for name in ("__init__", "a", "b", "c", "d", "e", "unused"):
        imports = "import cis.d\nfrom . import e\n" * (name in ("c", "d"))
        (tmp_path / f"cis/{name}.py").write_text(f'"""Words"""\nx = 1\n{imports}', "utf-8-sig")
    before = runs.fingerprint("s.py", tmp_path)
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    assert (runs.fingerprint("s.py", tmp_path) != before) == runs_again


def test_a_quick_run_is_shown_under_its_cells_and_is_not_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "STORE", tmp_path)
    script = "lecture_3/sampling.py"
    outputs = runs.outputs_of([script], quick=True)[script]
    course = sources.checkout()
    page = script_pages.of_script(course, script, outputs, quick=True)
    assert "--steps 20 " in next(iter(outputs.values()))[0]["text"] and 'flags="")' in page.body
    assert re.search(r"Checks passed: \d+\..* The report is in outputs.sampling", page.body)
    figures = re.findall(r"!\[.*\]\((.*)\)", page.body)
    assert "figures/sampling-noise_to_data.gif" in figures
    assert all(Image.open(io.BytesIO(course.files[f"lecture_3/{name}"])).width for name in figures)
    notebook = nbformat.reads(course.files["lecture_3/sampling.ipynb"].decode(), 4)
    nbformat.validate(notebook)
    assert all(cell.source in page.body for cell in notebook.cells[1:]) and len(notebook.cells) > 10

    monkeypatch.setattr(runs, "execute", lambda *_: {"again": []})
    assert runs.outputs_of([script], quick=True)[script] == outputs
    assert runs.outputs_of([script], quick=False)[script] == {"again": []}


@pytest.mark.parametrize("text, says", [("# %%\na\n\n# %%\nb", "a title"), ("def", "s.py is not")])
def test_a_script_that_cannot_be_shown_is_refused_before_it_runs(text, says, tmp_path):
    with pytest.raises(InputError, match=says):
        runs.fingerprint("s.py", write(tmp_path, {"s.py": text}))


def test_what_editors_leave_behind_is_not_published(tmp_path, monkeypatch):
    files = ["README.md", "lecture_3/a.py", "lecture_3/._a.py", "notes/.#chapter_3.md"]
    monkeypatch.setattr(sources, "ROOT", write(tmp_path, dict.fromkeys(files, "")))
    assert list(sources.checkout().files) == files[:2] and sources.syllabus() == files[1:2]


def test_a_script_that_misses_a_check_stops_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "STORE", tmp_path)
    monkeypatch.setattr(runs, "text_of", lambda _: '# %% A\nraise SystemExit("these missed")\n')
    with pytest.raises(InputError, match="sde.py failed in cell 'A': SystemExit: these missed"):
        runs.outputs_of(["lecture_3/sde.py"])
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def worked_in(tmp_path_factory):
    """A handout with week 1's solutions, in which a student has answered everything."""
    folder = tmp_path_factory.mktemp("handout")
    write_handout(folder, week=2, with_solutions=True)
    for path in ROOT.glob("lecture_3/[!_]*.py"):
        shutil.copy(path, folder / "lecture_3")
    return folder


def answers_in(text):
    """The exercises whose whole solution this text shows, however it is indented or marked up."""
    plain = "".join(unescape(re.sub(r"</?(span|a|code)\b[^>]*>", "", text)).split())
    bodies = {name: SOLUTION.search(e.source)[2] for name, e in exercises().items()}
    return {name for name, body in bodies.items() if "".join(body.split()) in plain}


@pytest.mark.parametrize("lecture, count", [(3, 10), (5, 12)])
def test_a_handouts_site_shows_no_answer(lecture, count, worked_in, whole, tmp_path):
    if lecture == 5:
        write_handout(worked_in := tmp_path / "handout.zip", lecture=5)
    course = sources.handout(worked_in)
    pages = build.all_pages(course, quick=False, only=[])
    notebooks = [json.loads(data) for name, data in course.files.items() if ".ipynb" in name]
    texts = [page.body for page in pages]
    texts += ["".join(cell["source"]) for notebook in notebooks for cell in notebook["cells"]]
    assert answers_in("\n".join(texts)) == set() and len(notebooks) == len(course.scripts) == count
    assert answers_in("\n".join(page.body for page in whole[1])) == set(exercises())
    assert core_path(course) == core_path(whole[0])
    assert "## Gallery" in course.text("README.md") and "cis6270 check" in course.text("README.md")


def test_a_handout_of_other_scripts_is_refused(worked_in, tmp_path):
    copy = shutil.copytree(worked_in, tmp_path / "copy")
    shutil.copy(ROOT / "lecture_3/sde.py", copy / "support/blank/lecture_3")
    with pytest.raises(InputError, match="sde.py .* make the handout again"):
        sources.handout(copy)


def test_a_handout_whose_blank_notebook_was_edited_is_refused(worked_in, tmp_path):
    """Colab's users open the one in `support/blank`, and might save their answers over it."""
    copy = shutil.copytree(worked_in, tmp_path / "copy")
    (copy / "support/blank/lecture_3/sde.ipynb").write_text("an answer")
    with pytest.raises(InputError, match="sde.ipynb .* make the handout again"):
        sources.handout(copy)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


@pytest.mark.parametrize(
    "body, says",
    [
        ('<a href="b/#here">a</a><a href="https://a.org">$</a>', "raw TeX"),
        (r"<p>\frac{a}{b}</p>", "raw TeX"),
        ('<a href="lost.html">a</a>', "not in the site"),
        ('<a href="../outside.html">a</a>', "not in the site"),
        ('<img src="lost.png">', "not in the site"),
        ('<a href="b/index.html#there">a</a>', "no such heading"),
        ('<script src="https://a.org/a.js"></script>', "another host"),
        ('<link href="//a.org/a.css">', "another host"),
        (r'<a href="b/#here">a</a><a href="https://a.org">b</a><code>$D\n</code>', None),
    ],
)
def test_each_kind_of_fault_is_found(body, says, tmp_path):
    pages = {"site/a.html": f"<title>A</title>{body}", "outside.html": ""}
    write(tmp_path, pages | {"site/b/index.html": '<title>B</title><h2 id="here">'})
    assert [says in fault for fault in checks.faults(tmp_path / "site")] == [True] * bool(says)


def test_a_missing_title_and_a_fetched_font_are_faults(tmp_path):
    write(tmp_path, {"a.html": "<p>a</p>", "a.css": '@import "https://a.org/font";'})
    assert list(checks.faults(tmp_path)) == [
        "a.html has no title",
        "a.css loads https://a.org/font from another host",
    ]


def test_a_new_site_removes_the_old_one_and_nothing_else(tmp_path):
    out = write(tmp_path / "out", {".git/HEAD": "mine"})
    installing.check_folder(out)
    installing.install(write(tmp_path / "1", {"a.html": "1", "b/answers.html": "1"}), out)
    write(out, {"CNAME": "mine"})
    installing.check_folder(out)
    installing.install(write(tmp_path / "2", {"a.html": "2"}), out)
    with pytest.raises(InputError, match="would replace your .*CNAME"):
        installing.install(write(tmp_path / "3", {"a.html": "3", "CNAME": "3"}), out)
    left = {p.name: p.read_text() for p in out.rglob("*") if p.is_file() and p.suffix != ".json"}
    assert left == {"a.html": "2", "CNAME": "mine", "HEAD": "mine"}


@pytest.mark.parametrize(
    "flags, has_quarto, says",
    [
        ("", False, "needs Quarto"), ("--only samplng", True, "samplng"),
        ("--handout lost.zip", True, "lost.zip does not"), ("--handout mine", True, "no handout"),
        ("--out damaged", True, "delete the site"),
        ("--out mine", True, "not an earlier site"),
        ("--repository example", True, "https://"),
    ],
)  # fmt: skip
def test_bad_input_gets_one_line_before_any_work(flags, has_quarto, says, tmp_path):
    write(tmp_path, {"mine/index.html": "mine", "bin/quarto": "", "bin/quarto.cmd": ""})
    write(tmp_path / "damaged", {installing.LISTING: ""})
    (tmp_path / "bin/quarto").chmod(0o755)
    path = str(tmp_path / "bin") if has_quarto else ""
    done = python(ROOT / "notes/build.py", *flags.split(), cwd=tmp_path, ok=False, PATH=path)
    assert done.stdout == "" and len(done.stderr.splitlines()) == 1 and says in done.stderr


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_slider_chooses_the_frame(tmp_path):
    player = films.player("a.gif", gif_of([0, 100, 200]), "a").removesuffix("{=html}").strip("`")
    drag = """<script>const slider = document.querySelector("input");
    slider.value = 1; slider.dispatchEvent(new Event("input"));</script>"""
    write(tmp_path, {"a.html": player + (quarto.ASSETS / "films.html").read_text("utf-8") + drag})
    flags = ["--headless", "--disable-background-networking", f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "a.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    assert re.search(r'<img src="(.*?)"', page)[1].endswith("/a/1.png")


@needs_quarto
def test_a_small_course_becomes_a_site_and_a_pdf(tmp_path):
    course = small_course()
    pages = list(of_documents(course))
    site = website.render(course, pages, tmp_path / "site", None)
    assert list(checks.faults(site)) == []
    first, second = ((site / f"notes/section_3_{n}.html").read_text("utf-8") for n in (1, 2))
    assert 'type="range"' in first and (site / "notes/figures/a-b/2.png").exists()
    assert re.search(r"Next on the core path: <a href=\"[./a-z]*section_3_2.html", first)
    assert "<mfrac><mi>x</mi><mi>a</mi></mfrac>" in second
    found = json.loads((site / "search.json").read_bytes())
    assert "3.2 Second" in {entry["title"] for entry in found} and "frac" not in str(found)
    pdf = book.render(course, pages, tmp_path / "book")
    assert pdf.startswith(b"%PDF") and re.search(rb"/Subtype\s*/Image.*?/Width 24\b", pdf, re.S)


@needs_quarto
@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_the_pdf_sets_tall_brackets_as_brackets(tmp_path):
    formula = r"$$\big\lVert 1 \big\rVert \Big(2 \big/ 3 \big\Vert \left\lvert 4\right\rvert\Big)$$"
    course = small_course(**{"notes/README.md": f"# Notes\n\nFrom\n\n{formula}\n\nto\n"})
    pdf = book.render(course, list(of_documents(course)), tmp_path)
    text = subprocess.run(["pdftotext", "-raw", "-", "-"], input=pdf, capture_output=True).stdout
    shown = "".join(text.decode().split())
    assert re.search(r"From‖1‖\(2/3[‖∥]\|4\|\)to", shown)  # ∥ is a relation: no norm's bracket


@needs_quarto
def test_a_formula_that_cannot_be_set_stops_the_build(tmp_path):
    course = small_course(**{"notes/README.md": "# Notes\n\n$\\nosuch{x}$\n"})
    with pytest.raises(InputError, match="nosuch"):
        book.render(course, list(of_documents(course)), tmp_path)


@pytest.mark.slow
@needs_quarto
def test_a_handouts_site_replaces_one_that_had_the_answers(worked_in, tmp_path):
    def published():
        files = (p for p in tmp_path.rglob("*") if p.suffix in (".html", ".py", ".ipynb", ".json"))
        texts = {path.name: path.read_text("utf-8") for path in files}
        found = "".join(entry["text"] for entry in json.loads(texts["search.json"]))
        return answers_in(found), answers_in("".join(texts.values()))

    command = [
        sys.executable,
        ROOT / "notes/build.py",
        "--out",
        tmp_path,
        "--quick",
        "--only",
        "sde",
    ]
    subprocess.run(command, check=True)
    assert published() == (set(exercises()), set(exercises()))
    subprocess.run([*command, "--handout", worked_in], check=True)
    assert published() == (set(), set()) and 'class="printed"' in (
        tmp_path / "lecture_3/sde.html"
    ).read_text("utf-8")
