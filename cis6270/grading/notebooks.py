"""A lecture script as a notebook, for handouts and for the web site."""

from typing import Any

import jupytext

KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def notebook_of(text: str) -> Any:
    style = {"extension": ".py", "format_name": "percent", "comment_magics": False}
    return jupytext.reads(text, fmt=style)
