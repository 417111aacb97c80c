"""Time zones: from offsets in a file, and from clock times to instants."""

import datetime as dt
import zoneinfo
from collections.abc import Iterator

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, counted, quoted
from cwt_ext.tables.cells import Columns, as_text, distinct, sample, select
from cwt_ext.tables.dates import Stamps
from cwt_ext.tables.settings import Reading
from cwt_ext.tables.spelling import is_number

# Tried first, so that offsets get a name people know.
_COMMON = (
    "Europe/Berlin",
    "Europe/London",
    "Europe/Athens",
    "America/New_York",
    "America/Chicago",
    "America/Denver",
    "America/Los_Angeles",
    "America/Halifax",
    "America/Santiago",
    "Australia/Sydney",
    "Australia/Adelaide",
    "Pacific/Auckland",
)


def index_of(stamps: Stamps, columns: list[str], reading: Reading) -> pd.DatetimeIndex:
    """The times that `columns` hold, in a zone if they state offsets."""
    wall, offsets = stamps[0].view("datetime64[us]"), stamps[1]
    if (far := (wall < np.datetime64("1000")) | (wall > np.datetime64("3000"))).any():
        raise InputError(f"The date {wall[far][0]!s:.10} is far off. Correct or remove it.")
    times = pd.DatetimeIndex(wall)
    stated = ~np.isnan(offsets)
    if not stated.any():
        return times
    if (bare := ~stated & times.notna()).any():
        raise InputError(
            f"In {quoted(columns)}, some times have an offset from UTC and others, such as "
            f"{times[bare][0]}, have none. Give every time an offset, or none."
        )
    return _with_offsets(times, np.nan_to_num(offsets).astype(np.int64), reading)


def _with_offsets(
    wall: pd.DatetimeIndex, offsets: np.ndarray, reading: Reading
) -> pd.DatetimeIndex:
    """Instants in a zone that shows the same clock times, so the grid can go on in it."""
    utc = (wall - offsets.astype("timedelta64[s]")).tz_localize("UTC")
    known = np.flatnonzero(utc.notna())
    known = known[np.argsort(utc.asi8[known], kind="stable")]
    levels, counts = np.unique(offsets[known], return_counts=True)
    if len(levels) > 1:
        changes = np.flatnonzero(np.diff(offsets[known]))[:200]
        probes = known[np.unique([*changes, *(changes + 1), 0, len(known) - 1])]
        moments = list(zip(utc[probes].to_pydatetime(), offsets[probes].tolist(), strict=True))
        for name in _zone_names():
            zone = zoneinfo.ZoneInfo(name)
            shown = (t.astimezone(zone).utcoffset() == dt.timedelta(seconds=s) for t, s in moments)
            if all(shown) and (utc.tz_convert(zone).tz_localize(None) == wall)[known].all():
                reading.note(
                    f"The offsets change as they do in {name}, so its clock is local time."
                )
                return utc.tz_convert(zone)
    usual = dt.timezone(dt.timedelta(seconds=int(levels[counts.argmax()]) if len(levels) else 0))
    if len(levels) > 1:
        reading.note(f"No zone has these offsets, so local time is {usual}; see --timezone.")
    return utc.tz_convert(usual)


def _zone_names() -> Iterator[str]:
    yield from _COMMON
    yield from sorted(name for name in zoneinfo.available_timezones() if "/" in name)


def in_local_zone(times: pd.DatetimeIndex, columns: Columns, reading: Reading) -> pd.DatetimeIndex:
    """Move to the zone that the user named, or that the model was fitted in."""
    name = reading.given.get("timezone") or reading.model.get("timezone")
    if name is None and (fitted := reading.model.get("zone")):
        # A model fitted in one season knows only that season's offset.
        name = None if fitted.startswith("UTC") and _name_of(times) not in (None, "UTC") else fitted
    if name is not None and name != _name_of(times):
        try:
            zone = pd.Timestamp(0, tz=name).tz
        except (KeyError, ValueError, OSError, TypeError):
            raise InputError(f"--timezone {name!r} is not a zone like Europe/Berlin.") from None
        times = times.tz_convert(zone) if times.tz else _localized(times, zone, columns, reading)
    elif name is None and _name_of(times) == "UTC" and not reading.carried:
        reading.note("Times are in UTC; with --timezone, calendar inputs follow the local clock.")
    reading.settled["zone"] = _name_of(times)
    return times


def _name_of(times: pd.DatetimeIndex) -> str | None:
    if times.tz is None:
        return None
    fixed = times.tz.utcoffset(None)
    named = getattr(times.tz, "key", None) or getattr(times.tz, "zone", None)
    return named or (None if fixed is None else str(dt.timezone(fixed)))


def _localized(
    wall: pd.DatetimeIndex, zone: dt.tzinfo | None, columns: Columns, reading: Reading
) -> pd.DatetimeIndex:
    """In the hour that happens twice, the first row to show a clock time is summer time."""
    series = columns.get(reading.option("series"))
    keys = [wall.asi8] if series is None else [wall.asi8, distinct(as_text(series))[0]]
    same_time = pd.Series(wall).groupby(keys)
    repeat, repeats = same_time.cumcount().to_numpy(), same_time.transform("size").to_numpy()
    known = wall.dropna()
    newest_first = len(known) > 0 and known[0] > known[-1]
    summer = repeat >= repeats // 2 if newest_first else repeat < (repeats + 1) // 2
    times = wall.tz_localize(zone, ambiguous=summer, nonexistent="NaT")
    if not (skipped := np.logical_and(times.isna(), wall.notna())).any():
        return times
    held = (sample(as_text(select(cells, skipped)), 30) for cells in columns.values())
    if any(is_number(cell) for cells in held for cell in cells):
        raise InputError(
            f"The clocks of {zone} skip {wall[skipped][0]}, yet the table has "
            f"{counted(skipped.sum(), 'such time')}. If the logger ignores daylight saving, "
            "give its offset instead, as in --timezone UTC+01:00."
        )
    reading.note(f"Left out {counted(skipped.sum(), 'empty row')} at times that the clocks skip.")
    return times
