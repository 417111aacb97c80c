"""The local time zone: from the offsets in a file, and from clock times to instants."""

import datetime as dt
import zoneinfo
from dataclasses import replace

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, counted
from cwt_ext.tables.cells import as_text, codes_of, sample, select
from cwt_ext.tables.draft import Draft
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.spelling import is_number

# Tried first, so that offsets get a name people know.
_COMMON = (
    "Europe/Berlin Europe/London Europe/Athens America/New_York America/Chicago America/Denver "
    "America/Los_Angeles America/Halifax America/Santiago Australia/Sydney Australia/Adelaide "
    "Pacific/Auckland"
)


def infer(draft: Draft, spec: Spec) -> Spec:
    """The zone that the user named, or that the model was fitted in, or else the table's own."""
    fitted = spec.timezone if "like" in draft.given else None
    # A model fitted in one season knows only that season's offset.
    is_known = fitted and ("timezone" in spec.told or not fitted.startswith("UTC"))
    if is_known or "timezone" in draft.given or not isinstance(draft.times, pd.DatetimeIndex):
        return spec
    own = _name_of(draft.times) if draft.offsets is None else _zone_of(draft.offsets, draft)
    if fitted and own in (None, "UTC"):
        return spec
    if own == "UTC" and not spec.grid:
        draft.note("Times are in UTC; with `timezone`, calendar inputs follow the local clock.")
    return replace(spec, timezone=own)


def _zone_of(offsets: np.ndarray, draft: Draft) -> str:
    """A zone that shows the same clock times, so that the grid can go on in it."""
    levels, counts = np.unique(offsets, return_counts=True)
    usual = str(dt.timezone(dt.timedelta(seconds=int(levels[counts.argmax()]))))
    if len(levels) == 1:
        return usual
    utc, order = draft.times, np.argsort(draft.times.asi8, kind="stable")
    wall = utc.tz_localize(None) + offsets.astype("timedelta64[s]")
    changes = np.flatnonzero(np.diff(offsets[order]))[:200]
    probes = order[np.unique([*changes, *(changes + 1), 0, len(order) - 1])]
    moments = list(zip(utc[probes].to_pydatetime(), offsets[probes].tolist(), strict=True))
    for name in _COMMON.split() + sorted(n for n in zoneinfo.available_timezones() if "/" in n):
        zone = zoneinfo.ZoneInfo(name)
        shown = (t.astimezone(zone).utcoffset() == dt.timedelta(seconds=s) for t, s in moments)
        if all(shown) and (utc.tz_convert(zone).tz_localize(None) == wall).all():
            draft.note(f"The offsets change as they do in {name}, so its clock is local time.")
            return name
    draft.note(f"No zone has these offsets, so local time is {usual}; see `timezone`.")
    return usual


def _name_of(times: pd.DatetimeIndex) -> str | None:
    fixed = None if times.tz is None else times.tz.utcoffset(None)
    named = getattr(times.tz, "key", None) or getattr(times.tz, "zone", None)
    return named or (None if fixed is None else str(dt.timezone(fixed)))


def zone_named(name: str | None) -> dt.tzinfo | None:
    try:
        return pd.Timestamp(0, tz=name).tz
    except (LookupError, ValueError, OSError, TypeError):
        raise InputError(f"`timezone` is a zone like Europe/Berlin, not {name!r}.") from None


def apply(draft: Draft, spec: Spec) -> None:
    """In the hour that happens twice, the first row to show a clock time is summer time."""
    wall, zone = draft.times, zone_named(spec.timezone)
    if not isinstance(wall, pd.DatetimeIndex) or zone is None or spec.timezone == _name_of(wall):
        return
    if wall.tz:
        draft.times = wall.tz_convert(zone)
        return
    keys = [codes_of(cells) for name, cells in draft.columns.items() if name in spec.keys]
    same_time = pd.Series(wall).groupby([wall.asi8, *keys])
    repeat, repeats = same_time.cumcount().to_numpy(), same_time.transform("size").to_numpy()
    summer = repeat >= repeats // 2 if wall[0] > wall[-1] else repeat < (repeats + 1) // 2
    draft.times = wall.tz_localize(zone, ambiguous=summer, nonexistent="NaT")
    if (skipped := draft.times.isna()).any():
        held = (sample(as_text(select(cells, skipped)), 30) for cells in draft.columns.values())
        if any(is_number(cell) for cells in held for cell in cells):
            raise InputError(
                f"The clocks of {zone} skip {wall[skipped][0]}, yet it has a reading. If the "
                "logger ignores daylight saving, give its offset, as in `timezone='UTC+01:00'`."
            )
        draft.note(f"Left out {counted(skipped.sum(), 'empty row')} at times that the clocks skip.")
        draft.keep_rows(~skipped)
