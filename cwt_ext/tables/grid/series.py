"""Long tables: the columns that name the series, and tags that become columns."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from cwt_ext.errors import InputError, counted, no_such_column, quoted
from cwt_ext.tables.cells import Cells, codes_of, sample, select, to_labels
from cwt_ext.tables.draft import Draft, check_size
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.steps import ticks_of
from cwt_ext.tables.values.kinds import mended_labels
from cwt_ext.tables.values.numbers import is_numeric, numbers_in

_SERIES_NAME = re.compile(
    r"(?i)(?:tag|var(?:iable)?|sensor|signal|channel|point|param(?:eter)?|metric|series|device|meter"
    r"|site|station|turbine|messstelle|测点|位号|设备)[ _]?(?:name|id|path|名称)?|name|id"
)
_VALUE_NAME = re.compile(r"(?i)(?:var|tag)?[ _]?(?:value|wert)|messwert|reading|数?值")


def infer(draft: Draft, spec: Spec) -> Spec:
    columns, named = draft.columns, spec.series or ()
    if twice := [name for name in spec.keys if spec.keys.count(name) > 1]:
        raise InputError(f"{twice[0]!r} is named twice in `series` and `pivot`; name it once.")
    keys = tuple(name for name in named if name in columns)
    if absent := [name for name in named if name not in keys]:
        if {"series", "like"} & draft.given.keys() and (keys or spec.purpose != "future"):
            raise no_such_column(absent[0], "to name the series", columns)
        spec = replace(spec, series=keys or None)  # one series was taken out of the table
    rest = [name for name in columns if name not in spec.keys]
    if spec.pivot in columns:
        numeric = [name for name in rest if not _is_label(columns[name])]
        values = [*filter(_VALUE_NAME.fullmatch, rest)] or numeric or rest
        spec = replace(spec, pivoted=tuple(values))
    elif "pivot" in draft.given and (draft.carried or Spec()).pivot != spec.pivot:
        raise no_such_column(str(spec.pivot), "for `pivot`", columns)
    if draft.times is None or spec.series == () or spec.purpose == "samples":
        return spec

    # With `resample`, "last" may just mean the end of each period, and would drop whole series.
    combines = spec.aggregate == "sum" or (spec.aggregate == "last" and not spec.resample)
    ticks = ticks_of(draft.times)
    repeats, left, found = _further_keys(draft, spec, rest)
    many, is_keyed = repeats >= max(3, len(ticks) / 4), len(rest) < len(columns)
    is_plain = many and len(found) == 1 < len(rest) and _is_label(columns[found[0]])
    if is_plain and left <= len(ticks) / 100 and not is_keyed and "like" not in draft.given:
        draft.note(f"Rows share times, so {found[0]!r} is taken to name the series.")
        return replace(spec, series=tuple(found))
    problem = f"{repeats:,} of {len(ticks):,} rows repeat a time with other readings."
    if found and left <= repeats * (0.5 if many else 0.05) and not combines:
        raise InputError(
            f"{problem} Pass `series={[*keys, *found]!r}` to keep them apart, `pivot` for a column "
            "each, or `aggregate='sum'` (or 'last', without `resample`) to combine them."
        )
    if many and not (spec.resample or spec.aggregate):
        raise InputError(f"{problem} Tell them apart with `series` or `time`, or see `aggregate`.")
    if not (spec.grid or many or is_keyed or combines):
        _question_turns(draft, ticks)
    return spec


def _is_label(cells: Cells, size: int = 300) -> bool:
    is_text = isinstance(cells, pa.ChunkedArray)
    return not is_numeric(sample(cells, size)) if is_text else isinstance(cells, pd.Categorical)


def _labels(name: str, draft: Draft, spec: Spec) -> pd.Categorical:
    """Keys that the user names stay as they are written."""
    cells, named = draft.columns[name], name in (*(spec.option("series") or ()), spec.pivot)
    is_text = isinstance(cells, pa.ChunkedArray)
    return mended_labels(name, draft, spec) if is_text and not named else to_labels(cells)


def _groups(groups: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    """A number from 0 for each combination of codes."""
    for column in columns:
        groups = codes_of(groups * (column.max() + 2) + column)
    return groups


def _further_keys(draft: Draft, spec: Spec, rest: list[str]) -> tuple[int, int, list[str]]:
    """How many rows repeat a time, how many still do with further keys, and those keys."""
    ticks, columns = ticks_of(draft.times), draft.columns
    if (ticks[1:] > ticks[:-1]).all():
        return 0, 0, []
    slots = _groups(codes_of(ticks), *(codes_of(columns[n]) for n in columns if n not in rest))
    if len(ticks) - slots.max() <= (least := max(3, len(ticks) / 50)):
        return 0, 0, []
    columns = columns | {n: _labels(n, draft, spec) for n in rest if _is_label(columns[n])}
    shared, most = np.bincount(slots)[slots] > 1, min(2 * np.bincount(slots).max(), len(ticks) / 2)
    codes, slots = {n: codes_of(select(columns[n], shared)) for n in rest}, codes_of(slots[shared])
    distinct_rows = _groups(slots, *codes.values()).max()  # overlapping exports are copies
    repeats = left = distinct_rows - slots.max()
    few = [n for n in rest if repeats >= least and 0 <= codes[n].min() <= codes[n].max() < most]
    found: list[str] = []
    for name in sorted(few, key=lambda name: (not _is_label(columns[name]), -codes[name].max())):
        cells, many = columns[name], repeats >= len(ticks) / 4
        if left and (_is_label(cells) or (many and not np.modf(numbers_in(cells[:999]))[0].any())):
            series = _groups(*(codes[each] for each in [*found, name]))
            now = distinct_rows - _groups(slots, series).max()
            if now < left * 0.99 and series.max() < most:
                found, left = [*found, name], now
    return repeats, left, sorted(found, key=rest.index)


def _question_turns(draft: Draft, ticks: np.ndarray) -> None:
    """A historian stamps each tag with its own times, so series may take turns and share none."""
    for name, cells in draft.columns.items():
        if _is_label(cells, 20) and 0 < (codes := codes_of(cells)).max() < len(codes) / 10:
            in_time = np.count_nonzero(np.diff(codes[np.argsort(ticks, kind="stable")]))
            one_after_another = np.count_nonzero(np.diff(codes)) <= codes.max()
            if in_time > len(codes) / 10 and (one_after_another or _SERIES_NAME.fullmatch(name)):
                raise InputError(
                    f"Rows take turns between {quoted(to_labels(cells).categories, 3)}. Pass "
                    f"`series={name!r}` if these are separate series, `pivot={name!r}` to make "
                    "each a column, or else `series='none'`."
                )


def apply(draft: Draft, spec: Spec) -> None:
    """Sort the rows by series and time."""
    columns, keys = draft.columns, spec.series or ()
    tags = [str(spec.pivot)] if spec.pivot in columns else []
    if not columns.keys() - {*keys, *tags}:
        raise InputError("The table has no readings besides its times.")
    for key in (*keys, *tags):
        columns[key] = labels = _labels(key, draft, spec)
        if unnamed := np.count_nonzero(labels.isna()):
            draft.note(f"Left out {counted(unnamed, 'row')} with no {key!r}.")
            draft.keep_rows(~labels.isna())
    for labels in (columns[key] for key in keys):
        before = 0 if draft.series is None else draft.series * len(labels.categories)
        draft.series = before + labels.codes.astype(np.int64)
    if draft.times is None:
        draft.times = _row_numbers(draft, [columns[tag].codes for tag in tags])
    ticks, series = ticks_of(draft.times), draft.series
    forward = ticks[1:] >= ticks[:-1]
    if series is None and not forward.all():
        draft.note("Sorted the rows by time.")
        draft.order = np.argsort(ticks, kind="stable")
    elif series is not None and not np.where(np.diff(series), np.diff(series) > 0, forward).all():
        draft.order = np.lexsort((ticks, series))
        draft.series = series[draft.order]
    if draft.order is not None:
        draft.times = draft.times[draft.order]
    if tags:
        _pivot(draft, spec)


def _row_numbers(draft: Draft, tags: list[np.ndarray]) -> pd.Index:
    """A frame's own numbers if they rise, so that dropped rows stay gaps; or else 0, 1, 2."""
    index, series = None if draft.frame is None or tags else draft.frame.index, draft.series
    if not draft.carried:
        draft.note("There is no time column, so each row is a step, an empty one too; see `time`.")
    if index is not None and index.dtype.kind in "iuf" and (series is None or draft.carried):
        numbers = index.to_numpy(float, na_value=np.nan)
        rising = ((np.diff(numbers) > 0) | (series is not None and np.diff(series) > 0)).all()
        if rising and (np.abs(numbers) < 2**53).all():
            return pd.Index(numbers, float if index.dtype.kind == "f" else int, name=index.name)
    if groups := tags + ([] if series is None else [series]):
        return pd.Index(pd.Series(groups[0]).groupby(groups).cumcount(), name="row")
    return pd.RangeIndex(len(next(iter(draft.columns.values()))), name="row")


def _pivot(draft: Draft, spec: Spec) -> None:
    """A tag's column holds just its own rows until it is placed, since each may have its times."""
    old = draft.columns
    order = np.arange(len(draft.times)) if draft.order is None else draft.order
    tags = old.pop(str(spec.pivot))[order].remove_unused_categories()
    check_size(0, len(tags.categories) * len(spec.pivoted))
    draft.columns, draft.order = {key: old.pop(key)[order] for key in spec.series or ()}, None
    by_tag = np.argsort(tags.codes, kind="stable")
    ends = np.cumsum([0, *np.bincount(tags.codes)])
    for source in spec.pivoted:
        cells = old.pop(source).take(order[by_tag])
        for tag, start, stop in zip(tags.categories, ends, ends[1:], strict=False):
            name = tag if len(spec.pivoted) == 1 else f"{tag} {source}"
            name += ".1" * (name in draft.columns)
            draft.columns[name], draft.own_rows[name] = cells[start:stop], by_tag[start:stop]
    draft.note(f"Made a column for each of {counted(len(tags.categories), 'tag')}.")
    if old:
        draft.note(f"Left out {quoted(old)}, beside the tags' readings.")
