"""Talking to the user: one-line errors, and shell against notebook."""

import argparse
import io
import math
import operator
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from tqdm import tqdm


class InputError(ValueError):
    """Something the user can put right. A script prints it as one line, without a traceback."""


class MissingExtra(InputError, ModuleNotFoundError):
    """An optional dependency is absent."""


class OneLineParser(argparse.ArgumentParser):
    """An argument parser whose errors, and the program's after it, take one line."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        if in_kernel():
            raise InputError(message)
        self.exit(2, f"error: {message}\n")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        escape_unprintable()
        if not in_kernel():
            sys.excepthook = _explain
        return super().parse_args(command_line() if args is None else args, namespace)


def user_path(text: str) -> Path:
    """An argparse type for paths, which expands the ~ that a notebook's flags leave in."""
    return Path(text).expanduser()


def command_line() -> list[str]:
    """The words after the program's name. A kernel's own name its connection file: not ours."""
    of_kernel = any(word == "-f" or word.startswith("--f=") for word in sys.argv)
    return [] if of_kernel and in_kernel() else sys.argv[1:]


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around the imports of an optional extra: without it, say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'in the course folder, run: pip install -e ".[{extra}]"'
        raise MissingExtra(f"{error.name} is not installed; {advice}") from error


def whole_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    """An argument as an int, be it Python's, NumPy's or torch's."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}") from None
    if not least <= number <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be {bounds}, not {number}")
    return number


def rank() -> int:
    """This process's number as its launcher gave it, else 0. Rank 0 prints and writes."""
    return int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "0"))


def progress(items: Iterable, label: str, quiet: bool = False, **options: Any) -> tqdm:
    """A text progress bar, for shell and notebook, that appears once the wait passes a second."""
    hidden = quiet or rank() > 0
    return tqdm(items, label, disable=hidden, leave=False, delay=1, mininterval=0.5, **options)


def in_kernel() -> bool:
    """Whether this is a Jupyter, Colab or VS Code kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    unfinished = isinstance(error, NotImplementedError) and str(error).startswith("Exercise ")
    if isinstance(error, InputError | OSError) or unfinished:
        print("error:", *str(error).split(), file=sys.stderr)
    elif isinstance(error, MemoryError) or re.search("allocate memory|out of memory", str(error)):
        print("error: out of memory; ask for a smaller size, batch or count", file=sys.stderr)
    elif isinstance(error, KeyboardInterrupt):
        print("interrupted", *error.args, sep=": ", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)


def escape_unprintable() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def plain(value: Any) -> Any:
    """Tensors, arrays and tuples as Python numbers and lists, at any depth."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
