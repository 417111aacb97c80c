"""The options that say how to read a file, shared by every command that takes one."""

import functools
from typing import Any

import typer

from cwt_ext.cli.groups import Command, option, option_group


def _option(kind: Any, metavar: str | None, help: str, *names: str) -> Any:
    return option(kind, "Reading the file", help, *names, metavar=metavar)


_OPTIONS = {
    "time": _option(
        list[str],
        "COL",
        "Time column; repeat for a date and its time or period. 'none': rows are steps.",
    ),
    "time_format": _option(str, "PATTERN", "A strftime pattern, such as '%y-%m-%d %H:%M'."),
    "series": _option(list[str], "COL", "Key column of a long table, or 'none'. Repeatable."),
    "pivot": _option(str, "COL", "Make a column for each tag in this column."),
    "absent": _option(str, "missing|zero", "What a time with no row means."),
    "aggregate": _option(str, "mean|sum|last", "How to resample, and to combine repeated times."),
    "na": _option(list[str], "VALUE", "A value that means missing. Repeatable."),
    "keep": _option(list[float], "VALUE", "A real reading that looks like a missing marker."),
    "valid": _option(list[str], "COL=LOW:HIGH", "Readings outside this range are missing."),
    "resample": _option(str, "STEP", "Resample to a longer step: 15min, 1h, 1D, 1MS."),
    "timezone": _option(str, "ZONE", "Local time zone, such as Europe/Berlin."),
    "dayfirst": _option(bool, None, "How to read 01/02/2024.", "--dayfirst/--monthfirst"),
    "decimal": _option(str, "MARK", "Decimal mark: '.' or ','."),
    "encoding": _option(str, "NAME", "Text encoding, such as gbk or cp1252."),
    "sheet": _option(str, "NAME", "Sheet of a workbook."),
    "sep": _option(str, "CHAR", "Separator, such as ';' or tab."),
    "skip_rows": _option(int, "N", "Lines to skip first."),
    "header": _option(int, "N", "Header rows; 0 for none."),
}
_MAIN_FILE_ONLY = ("sheet", "sep", "skip_rows", "header", "pivot", "absent")
_OF_CELLS = ("na", "keep", "timezone", "dayfirst", "decimal", "encoding")


def for_future(reading: dict[str, Any]) -> dict[str, Any]:
    """The options that also hold for a file of coming values."""
    return {name: value for name, value in reading.items() if name not in _MAIN_FILE_ONLY}


def for_lab(reading: dict[str, Any]) -> dict[str, Any]:
    """Those that hold for lab values, which have columns and times of their own."""
    return {name: value for name, value in reading.items() if name in _OF_CELLS}


def with_reading_options(command: Command) -> Command:
    """Give a command the reading options; it gets those that were set as the dict `reading`."""

    @functools.wraps(command)
    def with_ranges(reading: dict[str, Any], **arguments: Any) -> None:
        if "valid" in reading:
            reading["valid"] = dict(map(_parse_range, reading["valid"]))
        command(**arguments, reading=reading)

    return option_group("reading", _OPTIONS)(with_ranges)


def _parse_range(text: str) -> tuple[str, tuple[float | None, float | None]]:
    column, _, limits = text.rpartition("=")
    try:
        low, high = (float(limit) if limit.strip() else None for limit in limits.split(":"))
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not COL=LOW:HIGH, as in temp=0:1200 or flow=0:", param_hint="--valid"
        ) from None
    return column, (low, high)
