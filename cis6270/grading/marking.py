"""One answer's marks: the public checks, the hidden ones, and the name of its mistake.

An answer takes the place of one function in the instructor's module, so every other exercise is
correct while it is checked.
"""

import importlib
from collections.abc import Callable
from functools import cache, partial, reduce

import torch

from cis6270.grading.answers import readings
from cis6270.grading.catalogue import CHECKS, Exercise, exercises
from cis6270.grading.comparing import Difference
from cis6270.grading.hidden import Cases, Outcome, cases_of, compare, declared, run_case
from cis6270.grading.public import Check, Trial, read_checks, standing_in, try_checks
from cis6270.grading.verdict import Verdict, raised

Outcomes = list[tuple[Cases, Outcome]]


@cache
def load_checks(lecture: int) -> dict[str, list[Check]]:
    """The lecture's public checks. This imports all that they and the hidden ones need."""
    declared(lecture)
    return read_checks(CHECKS / f"test_lecture_{lecture}.py")


def _outcomes(exercise: Exercise, function: Callable) -> Outcomes:
    every = ((cases, index) for cases in cases_of(exercise) for index in range(cases.count))
    return [(cases, run_case(cases, index, function)) for cases, index in every]


def reference_outcomes(name: str) -> Outcomes:
    exercise = exercises()[name]
    solution = reduce(getattr, name.split("."), importlib.import_module(exercise.module))
    return _outcomes(exercise, solution)  # type: ignore[arg-type]


def builders(exercise: Exercise, code: str) -> list[Callable[[], Callable]]:
    """What builds the answer, for each way to read `code`. There is nearly always one."""
    module = importlib.import_module(exercise.module)

    def built(builder: Callable[[], Callable]) -> Callable:
        with standing_in(module, exercise.name, None):  # the answer cannot import what it replaces
            return builder()

    return [
        partial(built, each) for each in readings(exercise.name, code, vars(module), exercises())
    ]


def build(exercise: Exercise, code: str) -> Callable:
    return builders(exercise, code)[0]()


def try_public(exercise: Exercise, function: Callable) -> Trial:
    with standing_in(importlib.import_module(exercise.module), exercise.name, function):
        return try_checks(load_checks(exercise.lecture)[exercise.name])


def try_hidden(exercise: Exercise, function: Callable) -> Outcomes:
    with standing_in(importlib.import_module(exercise.module), exercise.name, function):
        return _outcomes(exercise, function)


def _differences(got: Outcomes, want: Outcomes) -> list[Difference | None]:
    return [compare(cases, g, w) for (cases, g), (_, w) in zip(got, want, strict=True)]


def mark(exercise: Exercise, code: str) -> Verdict:
    """The parts that `code` fails, and why, under its best reading."""
    wanted, verdicts = reference_outcomes(exercise.name), []
    try:
        every = builders(exercise, code)
    except Exception as error:
        return Verdict.lost(exercise, raised(error))
    for builder in every:
        verdicts.append(_mark_reading(exercise, builder, wanted))
        if not verdicts[-1].failures:
            break
    return max(verdicts, key=lambda verdict: verdict.points(exercise))


def _mark_reading(exercise: Exercise, builder: Callable[[], Callable], wanted: Outcomes) -> Verdict:
    try:
        function = builder()
        trial, outcomes = try_public(exercise, function), try_hidden(exercise, function)
        differences = _differences(outcomes, wanted)
    except BaseException as error:  # sys.exit is a wrong answer too
        return Verdict.lost(exercise, raised(error))

    failures = dict(trial.failures)
    for (cases, outcome), found in zip(outcomes, differences, strict=True):
        if found:
            failures.setdefault(cases.part, f"on a hidden input ({outcome.inputs}):\n{found.what}")
    if not failures:
        return Verdict({})
    known = _known_mistake(exercise, trial, outcomes)
    return Verdict(failures, known or _evident_mistake(trial, outcomes, differences))


@cache
def _planted_trial(name: str, code: str) -> Trial:
    exercise = exercises()[name]
    return try_public(exercise, build(exercise, code))


def _known_mistake(exercise: Exercise, trial: Trial, outcomes: Outcomes) -> str:
    """The diagnosis of a listed mistake that gives the same values as the answer."""
    for code, diagnosis in exercise.planted():
        if _planted_trial(exercise.name, code).matches(trial.answers):
            theirs = try_hidden(exercise, build(exercise, code))
            if not any(_differences(outcomes, theirs) + _differences(theirs, outcomes)):
                return diagnosis
    return ""


def _evident_mistake(trial: Trial, outcomes: Outcomes, found: list[Difference | None]) -> str:
    """What the differences show by themselves, if they all show the same."""
    wrong = [(*case, d) for case, d in zip(outcomes, found, strict=True) if d]
    shown = {d.mistake for _, _, d in wrong}
    if len(shown) == 1 and "" not in shown:
        return shown.pop()
    doubles = [o.dtype == torch.float64 and torch.float32 in c.dtypes for c, o, _ in wrong]
    if len(wrong) > 2 and all(doubles) and not trial.failures:  # one or two could be chance
        return "it is right in float32 only: make new tensors in the dtype of the inputs"
    if wrong and not trial.failures:
        return "it suits the public inputs only: a shape or number is built in, or a case left out"
    return ""
