"""The time of each row, checked and in the local zone."""

import re
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, counted, no_such_column, quoted
from cwt_ext.tables.cells import Cells, Columns, as_text
from cwt_ext.tables.settings import Reading
from cwt_ext.tables.spelling import is_clock
from cwt_ext.tables.time_columns import Search, holds_dates, mostly
from cwt_ext.tables.zones import in_local_zone


def take_times(columns: Columns, reading: Reading) -> pd.Index | None:
    """Remove the time columns and return each row's time, which is missing where unreadable."""
    asked = reading.given.get("time")
    if asked is not None and asked == reading.carried.get("time") and asked[0] not in columns:
        asked = None  # the frame is an earlier reading's result
    if asked is None and all(name in columns for name in reading.earlier("time", [None])):
        asked = reading.earlier("time")
    dated = [name for name, cells in columns.items() if holds_dates(cells)]
    times, used = None, []
    if [name.lower() for name in reading.option("time", [])] != ["none"] or "none" in columns:
        for name in asked or ():
            if name not in columns:
                raise no_such_column(name, "for --time", columns)
        search = Search(columns, asked, reading)
        times, used = search.find(dated), search.used
    if times is not None:
        _check_unread(times, [columns[name] for name in used], used, reading)
        if isinstance(times, pd.DatetimeIndex):
            times = in_local_zone(times, columns, reading)
        times = times.rename(used[0] if len(used) == 1 and used != ["index"] else "time")
        if not reading.carried and used != ["index"]:
            reading.note(f"Times come from {quoted(used)}.")
            reading.settled["time"] = used
        dated += [name for name, cells in columns.items() if mostly(is_clock, cells)]
    if others := [name for name in dated if name not in used]:
        if asked is None and isinstance(times, pd.DatetimeIndex):
            _check_shared_times(columns, used, others, times, reading)
        reading.note(f"Left out other times: {quoted(others)}.")
    reading.settled["clocks"] = sorted({*reading.carried.get("clocks", used), *others})
    for name in {*used, *others}:
        del columns[name]
    return times


def _check_shared_times(
    columns: Columns, used: list[str], others: list[str], times: pd.DatetimeIndex, reading: Reading
) -> None:
    """A trend export puts a time column before each signal, and their rows need not line up."""
    starts = [name for name in columns if name in used + others]
    if len(columns) < 2 * len(starts) or list(columns)[:: len(columns) // len(starts)] != starts:
        return
    wall = pd.Series(times.tz_localize(None))
    for name in others:
        cells = columns[name]
        if holds_dates(cells):
            aside = Reading(reading.given, reading.settled)
            theirs: Any = Search({name: cells}, [name], aside).find([name])
            apart = (wall - theirs.tz_localize(None)).abs()
            if (apart > wall.diff().abs().median()).mean() > 0.1:
                raise InputError(
                    f"Each signal seems to have its own times, and {name!r} differs from "
                    f"{used[0]!r}. Export them at shared times, or name the one that holds for "
                    "every column with --time."
                )


def _check_unread(
    times: pd.Index, sources: list[Cells], names: list[str], reading: Reading
) -> None:
    """A few rows without a time are left out; more than that means it is being misread."""
    if not times.hasnans:
        return
    unread = np.flatnonzero(times.isna())
    cells = [as_text(source).take(unread).fill_null("").to_pylist() for source in sources]
    spelled = [" ".join(row).strip() for row in zip(*cells, strict=True)]
    garbled = [text for text in spelled if re.search(r"\d", text)]
    if len(garbled) > max(2, len(times) / 100) or len(unread) > len(times) / 2:
        raise InputError(
            f"Cannot read the time of {counted(len(unread), 'row')} in {quoted(names)}, such as "
            f"{quoted((garbled or spelled)[:2])}. Correct them, or name other columns with --time."
        )
    examples = quoted(list(dict.fromkeys(garbled + spelled))[:3])
    reading.note(f"Left out {counted(len(unread), 'row')} with no readable time: {examples}.")
