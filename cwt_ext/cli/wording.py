"""The library's messages as the command line shows them."""

import ast
import functools
import re
import shlex
from typing import Any

import typer

from cwt_ext.cli.root import app

_ARGUMENT = re.compile(r"`(\w+)(?:=([^`]+))?`")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_SPELT_OTHERWISE = {"`dayfirst=False`": "--monthfirst", "`unused`": "--drop"}


def for_terminal(message: object) -> str:
    """One line, with `horizon=3` as --horizon 3, and control characters escaped."""
    text = _ARGUMENT.sub(_as_flag, " ".join(str(message).splitlines()))
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def _as_flag(argument: re.Match[str]) -> str:
    name, flag = argument[1], "--" + argument[1].replace("_", "-")
    if argument[0] in _SPELT_OTHERWISE or flag not in _flags():
        return _SPELT_OTHERWISE.get(argument[0], argument[0])
    if argument[2] is None:
        return flag
    try:
        value = ast.literal_eval(argument[2])
    except (ValueError, SyntaxError):  # a placeholder, as in `time=COLUMN`
        return f"{flag} {argument[2]}"
    if isinstance(value, bool):
        return flag if value else "--no-" + name.replace("_", "-")
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(each))}" for each in values)


@functools.cache
def _flags() -> set[str]:
    group: Any = typer.main.get_command(app)
    parameters = (each for command in group.commands.values() for each in command.params)
    return {flag for each in parameters for flag in each.opts}
