"""Long tables: the columns that name the series, and tags that become columns."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cwt_ext.errors import InputError, counted, no_such_column, quoted
from cwt_ext.tables.cells import Cells, distinct, sample, select, to_labels, unique_names
from cwt_ext.tables.draft import Draft, check_size
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.steps import ticks_of
from cwt_ext.tables.values.numbers import is_numeric, numbers_in

_SERIES_NAME = re.compile(
    r"(?i)(?:tag|var(?:iable)?|sensor|signal|channel|point|param(?:eter)?|metric|series|device|meter"
    r"|site|station|turbine|messstelle|测点|位号|设备)[ _]?(?:name|id|path|名称)?|name|id"
)
_VALUE_NAME = re.compile(r"(?i)(?:var|tag)?[ _]?(?:value|wert)|messwert|reading|数?值")


def infer(draft: Draft, spec: Spec) -> Spec:
    columns, carried = draft.columns, draft.carried
    keys = [name for name in spec.series or () if name in columns]
    if absent := [name for name in spec.series or () if name not in keys]:
        if {"series", "like"} & {*draft.given} and (keys or spec.purpose != "future"):
            raise no_such_column(absent[0], "to name the series", columns)
        spec = replace(spec, series=tuple(keys) or None)  # one series was taken out of the table
    if spec.pivot in columns:
        rest = [name for name in columns if name not in (*keys, spec.pivot)]
        numeric = [name for name in rest if not _is_label(columns[name])]
        spec = replace(
            spec, pivoted=tuple([*filter(_VALUE_NAME.fullmatch, rest)] or numeric or rest)
        )
        keys.append(str(spec.pivot))
    elif "pivot" in draft.given and not (carried and carried.pivot == spec.pivot):
        raise no_such_column(str(spec.pivot), "for `pivot`", columns)
    if draft.times is None or spec.series == () or spec.purpose == "samples":
        return spec
    return replace(spec, series=_further_key(draft, spec, keys) or spec.series)


def _is_label(cells: Cells) -> bool:
    is_text = isinstance(cells, pa.ChunkedArray)
    return not is_numeric(sample(cells, 30)) if is_text else isinstance(cells, pd.Categorical)


def _codes(cells: Any) -> np.ndarray:
    return distinct(cells)[0] if isinstance(cells, pa.ChunkedArray) else pd.factorize(cells)[0]


def _groups(*columns: np.ndarray) -> np.ndarray:
    """A number from 0 for each combination of values."""
    groups = pd.factorize(columns[0])[0]
    for column in columns[1:]:
        groups = pd.factorize(groups * (int(column.max()) + 2) + column)[0]
    return groups


def _further_key(draft: Draft, spec: Spec, keys: list[str]) -> tuple[str, ...]:
    """The column that tells apart rows with one time. Their mean would blend machines or sites."""
    ticks, others = ticks_of(draft.times), [name for name in draft.columns if name not in keys]
    size, may_combine = len(ticks), spec.aggregate in ("sum", "last")
    rising = (ticks[1:] > ticks[:-1]).all()
    slots = ticks if rising else _groups(ticks, *(_codes(draft.columns[key]) for key in keys))
    found, repeats, left = [], 0 if rising else size - slots.max() - 1, 0
    if repeats >= max(3, size / 50):
        shared = np.bincount(slots)[slots] > 1
        cells = {name: select(draft.columns[name], shared) for name in others}
        codes, slots = {name: _codes(each) for name, each in cells.items()}, _groups(slots[shared])
        distinct_rows = _groups(slots, *codes.values()).max() + 1  # overlapping exports are copies
        repeats = left = distinct_rows - slots.max() - 1
        most = min(2 * np.bincount(slots).max(), size / 2)
        few = [name for name in others if codes[name].min() >= 0 and codes[name].max() < most]
        labels = [name for name in few if _is_label(cells[name])]
        numbered = [
            n for n in few if n not in labels and repeats >= size / 4 and _is_whole(cells[n])
        ]
        for name in (
            n for names in (labels, numbered) for n in sorted(names, key=lambda n: -codes[n].max())
        ):
            series = _groups(*(codes[each] for each in [*found, name]))
            now = distinct_rows - _groups(slots, series).max() - 1
            if left - now > repeats / 100 and series.max() < most:
                found, left = [*found, name], now
    many = repeats >= max(3, size / 4)
    apart = (
        bool(found) and repeats >= max(3, size / 50) and left <= repeats * (0.5 if many else 0.05)
    )
    is_plain = apart and many and len(found) == 1 and found[0] in labels and left <= size / 100
    if is_plain and not keys and len(others) > 1 and "like" not in draft.given:
        draft.note(f"Rows share times, so {found[0]!r} is taken to name the series.")
        return (found[0],)
    if apart and not may_combine:
        raise InputError(
            f"{repeats:,} of {size:,} rows repeat a time, and {quoted(found)} tell them apart. "
            f"Pass `series={[*(spec.series or ()), *found]!r}` to keep them apart, `pivot` for a "
            "column each, or `aggregate='sum'` or `aggregate='last'` to combine them."
        )
    if many and not (spec.resample or spec.aggregate):
        raise InputError(
            f"{repeats:,} of {size:,} rows repeat a time with other readings. Tell series apart "
            "with `series`, add the time of day with `time`, or combine the rows with `aggregate`."
        )
    if spec.is_new and not (many or keys or may_combine):
        _question_turns(draft, ticks)
    return ()


def _is_whole(cells: Cells) -> bool:
    return not ((cells if isinstance(cells, np.ndarray) else numbers_in(cells)) % 1 > 0).any()


def _question_turns(draft: Draft, ticks: np.ndarray) -> None:
    """A historian stamps each tag with its own times, so series may take turns and share none."""
    for name, cells in draft.columns.items():
        if _is_label(cells) and 0 < (codes := _codes(cells)).max() < len(codes) / 10:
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
        columns[key] = labels = to_labels(columns[key])
        if unnamed := np.count_nonzero(labels.isna()):
            draft.note(f"Left out {counted(unnamed, 'row')} with no {key!r}.")
            draft.keep_rows(~labels.isna())
    for labels in (to_labels(columns[key]) for key in keys):
        before = 0 if draft.series is None else draft.series * len(labels.categories)
        draft.series = before + labels.codes.astype(np.int64)
    if draft.times is None:
        draft.times = _row_numbers(draft, [to_labels(columns[tag]).codes for tag in tags])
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
    index, series = draft.index, draft.series
    if not draft.carried:
        draft.note("There is no time column, so each row is a step, an empty one too; see `time`.")
    if (
        index is not None
        and index.dtype.kind in "iuf"
        and not tags
        and (series is None or draft.carried)
    ):
        numbers = index.to_numpy(float, na_value=np.nan)
        rising = ((np.diff(numbers) > 0) | (series is not None and np.diff(series) > 0)).all()
        if rising and (np.abs(numbers) < 2**53).all():
            return pd.Index(numbers, float if index.dtype.kind == "f" else int, name=index.name)
    if groups := tags + ([] if series is None else [series]):
        return pd.Index(pd.Series(groups[0]).groupby(groups).cumcount(), name="row")
    return pd.RangeIndex(len(next(iter(draft.columns.values()))), name="row")


def _pivot(draft: Draft, spec: Spec) -> None:
    """A tag's column holds just its own rows until it is placed, since each may have its times."""
    old: dict[str, Any] = draft.columns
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
            name = unique_names([*(spec.series or ()), name])[-1]
            draft.columns[name], draft.own_rows[name] = cells[start:stop], by_tag[start:stop]
    draft.note(f"Made a column for each of {counted(len(tags.categories), 'tag')}.")
    if old:
        draft.note(f"Left out {quoted(old)}, beside the tags' readings.")
