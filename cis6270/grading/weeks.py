"""The course in six weeks, each a run of sections of the notes."""

WEEKS = {1: "3.1", 2: "3.8", 3: "4.1", 4: "4.4", 5: "5.1", 6: "5.7"}  # the first section of each


def in_order(section: str) -> tuple[int, ...]:
    """A key that sorts Section 3.10 after 3.9."""
    return tuple(map(int, section.split(".")))


def week_of(section: str) -> int:
    return max(week for week, first in WEEKS.items() if in_order(first) <= in_order(section))
