"""Each exercise's checks: they pass its solution, and catch and name its listed mistakes."""

from functools import cache

import pytest
from helpers import ROOT

from cis6270.grading import marking
from cis6270.grading.catalogue import LECTURES, exercises
from cis6270.grading.hidden import cases_of, declared, tensors_in

each_exercise = pytest.mark.parametrize("exercise", exercises().values(), ids=exercises())


@each_exercise
def test_the_solution_has_full_marks(exercise):
    assert marking.mark(exercise, exercise.code()).failures == {}


@each_exercise
def test_every_part_has_public_and_hidden_checks(exercise):
    public = marking.load_checks(exercise.lecture)[exercise.name]
    for checks in (public, cases_of(exercise)):
        assert {check.part for check in checks} == exercise.shares.keys()


@pytest.mark.parametrize("lecture", LECTURES)
def test_every_check_is_of_an_exercise(lecture):
    named = {cases.exercise for cases in declared(lecture)} | marking.load_checks(lecture).keys()
    assert named == exercises(lecture).keys()


@each_exercise
def test_the_hidden_cases_suit_the_solution(exercise):
    outcomes = marking.reference_outcomes(exercise.name)
    assert [o.error for _, o in outcomes if o.error] == []
    assert [o.overwritten for _, o in outcomes if o.overwritten] == []
    for cases in cases_of(exercise):
        for name in cases.gradients:
            found = list(tensors_in([o.gradients[name] for c, o in outcomes if c is cases]))
            assert any(g.any() for g in found) and all(g.isfinite().all() for g in found), name


@each_exercise
def test_planted_mistakes_lose_points_and_are_named(exercise, monkeypatch):
    monkeypatch.setattr(marking, "reference_outcomes", cache(marking.reference_outcomes))
    notes = (ROOT / f"notes/chapter_{exercise.lecture}.md").read_text(encoding="utf-8")
    assert len(exercise.mistakes) >= 2 and f"## {exercise.section} " in notes
    for code, diagnosis in exercise.planted():
        verdict = marking.mark(exercise, code)
        assert verdict.mistake == diagnosis and verdict.points(exercise) < exercise.points, code


@each_exercise
def test_replaying_the_public_answers_earns_nothing(exercise, monkeypatch):
    """A cheat who returns, in turn, all that the solution returned to the public checks."""
    solution, results = marking.build(exercise, exercise.code()), []

    def recording(*args, **kwargs):
        results.append(solution(*args, **kwargs))
        return results[-1]

    marking.try_public(exercise, recording)
    replay, build = iter(results * 10_000), marking.build
    monkeypatch.setattr(
        marking, "build", lambda e, code: build(e, code) if code else lambda *a, **k: next(replay)
    )
    assert marking.mark(exercise, "").points(exercise) == 0
