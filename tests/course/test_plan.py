"""The manual's six-week plan and its counts agree with the exercises."""

import re

import pytest
from helpers import ROOT

from cis6270.grading.catalogue import LECTURES, assignment, scripts
from cis6270.grading.weeks import WEEKS

PLAN = (ROOT / "docs/teaching.md").read_text(encoding="utf-8")
ROWS = [line.split(" | ") for line in re.findall(r"^\| \d\. .*", PLAN, re.MULTILINE)]


@pytest.mark.parametrize("week", WEEKS)
def test_a_weeks_row_has_its_sections_exercises_and_points(week):
    _, reading, _, to_build, warm_ups, points, *_ = ROWS[week - 1]
    chosen = assignment(week=week).values()
    assert reading.split()[0] == WEEKS[week]
    assert re.findall("`(.*?)`", to_build) == [e.name for e in chosen if e.parts]
    assert int(warm_ups) == sum(not e.parts for e in chosen)
    assert int(points) == sum(e.points for e in chosen)


def test_every_script_has_one_week():
    planned = [name for row in ROWS for name in re.findall("`(.*?)`", row[2])]
    assert sorted(planned) == sorted(path.stem for n in LECTURES for path in scripts(n))


def test_the_manual_counts_the_exercises():
    every = assignment().values()
    claim = f"{len(every)} exercises, worth {sum(e.points for e in every)} points"
    assert claim in (ROOT / "docs/grading.md").read_text(encoding="utf-8")
