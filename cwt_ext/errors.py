"""The error for users' mistakes, the warning for doubtful forecasts, and their shared wording.

A message names a Python argument in backticks, as `horizon` or `dayfirst=True`. The command line
rewrites those as its flags, so no library code names a flag.
"""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import SupportsFloat


class InputError(ValueError):
    """A file, table or option that cannot be used. The message is one line and names the cause."""


class ForecastWarning(UserWarning):
    """A model or forecast was made, but there is a reason to doubt it."""


def quoted(items: Iterable[object], most: int = 6) -> str:
    """A short list of users' names or cells, escaped so that it stays on one line."""
    texts = [str(item) for item in items]
    shown = ", ".join(repr(text if len(text) <= 60 else text[:57] + "...") for text in texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"


def counted(count: SupportsFloat, noun: str) -> str:
    return f"{float(count):,.12g} {noun}" + ("" if count == 1 else "s")


def no_such_column(name: str, role: str, names: Iterable[str]) -> InputError:
    names = list(names)
    folded = {each.casefold(): each for each in names}
    close = get_close_matches(name.casefold(), folded, n=1)
    hint = f"; did you mean {folded[close[0]]!r}?" if close else "."
    return InputError(
        f"There is no column {name!r} {role}{hint} The columns are {quoted(names, 30)}."
    )
