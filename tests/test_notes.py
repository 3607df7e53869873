"""The numbers that the notes quote, read from the Markdown and compared with the lectures.

A result is written `0.6402<!--= alphas_cumprod[207] -->`. The expression is evaluated in the
modules that the section's `<!-- code: ... -->` names. Any other number must be an input inside
mathematics, declared by `<!-- given: ... -->` if it has decimals, or stand in a `> **Measured**`
quotation.
"""

import importlib
import math
import re
from functools import cache

import pytest
import torch
from helpers import ROOT

CHAPTERS = sorted(ROOT.glob("notes/chapter_*.md"))
RESULT = re.compile(r"(-?\d[\d,]*(?:\.\d+)?)<!--= (.*?) -->")
MATH = re.compile(r"\$\$.*?\$\$|\$.*?\$", re.DOTALL)
NOT_RESULTS = re.compile(
    r"<!--.*?-->|`[^`]*`|\]\(.*?\)|^#.*?$|^[1-9]\. |^> +\d+\. "
    r"|^> \*\*Measured\*\* with `python .*?\n\n"
    r"|(Section|Chapter|Lecture)s?\s+\d+(\.\d+)?"
    r"|\(\d{4}\)|\d{4}s|\b[A-Za-z]+\d\w*|\b2M\b|\b[123]-?D\b",
    re.DOTALL | re.MULTILINE,
)


def sections(text):
    return re.split(r"^(?=## )", text, flags=re.MULTILINE)


@cache
def evaluate(modules, expression):
    torch.manual_seed(0)
    names = {"math": math, "T": torch.tensor}
    for module in modules.split():
        names |= vars(importlib.import_module(module))
    return torch.as_tensor(eval(expression, names), dtype=torch.float64).item()


def wrong_results(text):
    wrong = []
    for section in sections(text):
        for quoted, expression in RESULT.findall(section):
            value = evaluate(re.search(r"<!-- code: (.+?) -->", section)[1], expression)
            half_unit = 0.5 * 10 ** -len(quoted.partition(".")[2])
            if not abs(value - float(quoted.replace(",", ""))) <= half_unit:
                wrong.append(f"the notes say {quoted}, but {expression} is {value}")
    return wrong


def untagged_numbers(text):
    loose = []
    for section in sections(text):
        given = " ".join(re.findall(r"<!-- given: (.*?) -->", section)).split()
        prose = NOT_RESULTS.sub(" ", RESULT.sub(" ", section))
        loose += [
            n for n in re.findall(r"\d+\.\d+", " ".join(MATH.findall(prose))) if n not in given
        ]
        loose += re.findall(r"\d+(?:\.\d+)?", MATH.sub(" ", prose))
    return loose


def results_by_section(text):
    return [(part, match) for part in sections(text) for match in RESULT.finditer(part)]


def uncaptioned(text):
    return re.findall(r"\]\(figures/(\S+)\)(?!\n!\[|\n\n\*Figure\.\* )", text)


@pytest.fixture(params=CHAPTERS, ids=lambda path: path.stem)
def text(request):
    return request.param.read_text(encoding="utf-8")


def test_notes_agree_with_the_code(text):
    assert RESULT.search(text) and wrong_results(text) == []


def test_notes_have_no_untagged_result(text):
    assert untagged_numbers(text) == []


def test_every_figure_has_a_caption(text):
    assert "](figures/" in text and uncaptioned(text) == []
    assert uncaptioned(text.replace("*Figure.* ", "", 1))


def test_every_section_says_what_to_remember(text):
    numbered = [section for section in sections(text) if re.match(r"## \d", section)]
    assert numbered and all("What to remember" in section for section in numbered)


def test_every_stored_figure_is_shown():
    pages = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("notes/*.md"))
    assert all(f"(figures/{path.name})" in pages for path in ROOT.glob("notes/figures/*"))


def test_notes_fail_when_any_last_digit_changes(text):
    for part, match in results_by_section(text):
        last = match.end(1) - 1
        for change in (1, 9):
            edited = part[:last] + str((int(part[last]) + change) % 10) + part[last + 1 :]
            assert len(wrong_results(edited)) == 1, match[0]


def test_notes_fail_when_any_tag_is_lost(text):
    for part, match in results_by_section(text):
        assert untagged_numbers(part[: match.end(1)] + part[match.end() :]), match[0]


def test_sections_and_lectures_may_be_numbered_above_nine():
    assert untagged_numbers("## 10.12 A\nSection 3.11, Chapter 10 and Lecture 12 give 11.") == [
        "11"
    ]


def test_notes_fail_on_a_result_hidden_in_mathematics():
    assert untagged_numbers("## A\n<!-- given: 0.8 -->\nAt $a = 0.8$, $\\sigma = 0.6$.") == ["0.6"]
