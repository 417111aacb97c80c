"""The options that say how to read a file, shared by every command that takes one."""

import functools
from typing import Annotated, Any

import typer

from cwt_ext.cli.groups import Command, option_group


def _option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=help, metavar=metavar, show_default=False, rich_help_panel="Reading the file"
    )


_OPTIONS = {
    "time": Annotated[
        list[str] | None,
        _option(
            metavar="COL",
            help="Time column; repeat for a date and its time or period. 'none': rows are steps.",
        ),
    ],
    "time_format": Annotated[
        str | None, _option(metavar="PATTERN", help="A strftime pattern, such as '%y-%m-%d %H:%M'.")
    ],
    "series": Annotated[
        list[str] | None,
        _option(metavar="COL", help="Key column of a long table's series, or 'none'. Repeatable."),
    ],
    "pivot": Annotated[
        str | None, _option(metavar="COL", help="Make a column for each tag in this column.")
    ],
    "absent": Annotated[
        str | None, _option(metavar="missing|zero", help="What a time with no row means.")
    ],
    "aggregate": Annotated[
        str | None,
        _option(metavar="mean|sum|last", help="How to resample, and to combine repeated times."),
    ],
    "na": Annotated[
        list[str] | None, _option(metavar="VALUE", help="A value that means missing. Repeatable.")
    ],
    "keep": Annotated[
        list[float] | None,
        _option(metavar="VALUE", help="A real reading that looks like a missing marker."),
    ],
    "valid": Annotated[
        list[str] | None,
        _option(metavar="COL=LOW:HIGH", help="Readings outside this range are missing."),
    ],
    "resample": Annotated[
        str | None, _option(metavar="STEP", help="Resample to a longer step: 15min, 1h, 1D, 1MS.")
    ],
    "timezone": Annotated[
        str | None, _option(metavar="ZONE", help="Local time zone, such as Europe/Berlin.")
    ],
    "dayfirst": Annotated[
        bool | None, _option("--dayfirst/--monthfirst", help="How to read a date like 01/02/2024.")
    ],
    "decimal": Annotated[str | None, _option(metavar="MARK", help="Decimal mark: '.' or ','.")],
    "encoding": Annotated[str | None, _option(metavar="NAME", help="Text encoding, such as gbk.")],
    "sheet": Annotated[str | None, _option(metavar="NAME", help="Sheet of a workbook.")],
    "sep": Annotated[str | None, _option(metavar="CHAR", help="Separator, such as ';' or tab.")],
    "skip_rows": Annotated[int | None, _option(metavar="N", help="Lines to skip first.")],
    "header": Annotated[int | None, _option(metavar="N", help="Header rows; 0 for none.")],
}
_MAIN_FILE_ONLY = ("sheet", "sep", "skip_rows", "header", "pivot", "absent")


def for_future(reading: dict[str, Any]) -> dict[str, Any]:
    """The options that also hold for a file of coming values."""
    return {name: value for name, value in reading.items() if name not in _MAIN_FILE_ONLY}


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
