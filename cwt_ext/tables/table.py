"""The way in: a file, or any data frame, to a table on a regular grid."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from cwt_ext._json_types import DAMAGE
from cwt_ext.errors import InputError
from cwt_ext.tables.cells import columns_of
from cwt_ext.tables.draft import Draft, check_size
from cwt_ext.tables.grid import placing, series
from cwt_ext.tables.spec import Spec, checked
from cwt_ext.tables.steps import Grid
from cwt_ext.tables.times import compose, search, zones
from cwt_ext.tables.values import kinds, markers

# A stage's decisions rest on what the stages before it have made, so the two halves take turns.
_STAGES = (
    (search.infer, compose.apply),
    (zones.infer, zones.apply),
    (series.infer, series.apply),
    (kinds.infer, kinds.apply),
    (markers.infer, markers.apply),
    (placing.infer, placing.apply),
)
_ATTRIBUTE = "cwt_ext"


@dataclass(frozen=True)
class Table:
    """A frame on a regular grid, and how it got there.

    Columns are float64 or categories, with NaN where nothing was observed. Rows are sorted by
    series and then time, and `spans` gives the rows of each series (one, None, in a wide table).
    """

    frame: pd.DataFrame
    grid: Grid
    keys: tuple[str, ...]  # the columns that name the series
    spans: dict[str | None, slice]
    notes: tuple[str, ...]
    unfinished: dict[str, list[list[str | None]]]
    spec: Spec
    like: Spec | None

    @property
    def series(self) -> str | None:
        return "/".join(self.keys) or None

    @property
    def settings(self) -> dict[str, Any]:
        """The spec as plain JSON. Pass either as `like` to read later rows the same way."""
        return dict(json.loads(json.dumps(self.spec.to_json())))

    @cached_property
    def columns(self) -> dict[str, Any]:
        """Each column as an array. On a short table, asking pandas each time is most of a job."""
        return {str(name): column.values for name, column in self.frame.items()}

    @cached_property
    def digest(self) -> str:
        """A hash of the times, zone, names and values."""
        rows = pd.util.hash_pandas_object(self.frame).to_numpy().tobytes()
        zone = [self.spec.timezone] if self.spec.timezone else []
        names = repr([*self.frame.columns, self.series, *zone])
        return hashlib.sha256(rows + names.encode()).hexdigest()

    def is_unfinished(self, column: str, series: str | None, row: int) -> bool:
        """Whether the resampled `row` holds just the first part of its period."""
        return [series, str(self.frame.index[row])] in self.unfinished.get(column, ())


Source: TypeAlias = Table | pd.DataFrame | pd.Series | str | os.PathLike[str]


def read_table(path: str | os.PathLike[str], **options: Any) -> pd.DataFrame:
    """Read delimited text, a workbook or Parquet onto a regular grid, with NaN for missing.

    A file that is ambiguous or cannot be read raises `InputError`, which names the cause and the
    option that settles it. The frame's `attrs` keep the spec and the notes for `as_table`.
    """
    return as_table(Path(path), **options).frame


def as_table(frame: Source, **options: Any) -> Table:
    """Infer a spec for a file or frame and apply it, in one pass. A `Table` is not read again."""
    given, like = checked(options), options.get("like") or None
    like = like if like is None or isinstance(like, Spec) else Spec.from_json(like)
    if isinstance(frame, Table) and given.keys() <= {"unused"}:
        used = None if like is None else like.used
        if like in (None, frame.like, frame.spec.using(used)):
            return frame
    draft, stages = _open(frame, given | {"like": like} if like else given)
    spec = like or draft.carried or Spec()
    if like and draft.carried and (draft.carried.na or draft.carried.keep):
        spec = spec.with_options({"na": draft.carried.na, "keep": draft.carried.keep})
    return _read(draft, stages, spec.with_options(given) if given else spec, like)


def _open(source: Any, given: dict[str, Any]) -> tuple[Draft, Any]:
    """The draft, and the stages that it needs."""
    if isinstance(source, str | os.PathLike):
        from cwt_ext.tables.io import files  # a serving loop needs no file formats

        source = files.open_file(Path(source).expanduser())
        if not isinstance(source, pd.DataFrame):
            return Draft(given, source), ((files.infer, files.apply), *_STAGES)
    frame = source.frame if isinstance(source, Table) else source
    frame = frame.to_frame() if isinstance(frame, pd.Series) else frame
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"Expected a DataFrame or a file's path, not {type(frame).__name__}.")
    if frame.empty:
        raise InputError("The table has no rows." if len(frame.columns) else "The table is empty.")
    check_size(*frame.shape)
    draft = Draft(given, None, frame)
    try:  # Parquet keeps attrs, so they may come from anywhere
        saved, draft.notes = json.loads(frame.attrs.get(_ATTRIBUTE, "[{}, []]"))
        if saved:
            draft.carried, draft.unfinished = Spec.from_json(saved), dict(saved["unfinished"])
    except DAMAGE as error:
        raise InputError(f"The reading options in the table's attrs are damaged: {error}") from None
    if saved and isinstance(frame.index, pd.DatetimeIndex) and "time" not in given:
        draft.times = frame.index.rename(frame.index.name or "time")
    draft.columns = columns_of(frame, with_index=draft.times is None)
    return draft, _STAGES


def _read(draft: Draft, stages: Any, spec: Spec, like: Spec | None) -> Table:
    before = dict(draft.columns) if draft.carried else {}
    try:
        for decide, follow in stages:
            follow(draft, spec := decide(draft, spec))
        unchanged = before and all(before.get(n) is cells for n, cells in draft.columns.items())
        if unchanged and draft.frame is not None and [*draft.frame] == [*draft.columns]:
            frame = draft.frame.copy(deep=False)  # a table that was read before is not copied
            frame.index = draft.times
        else:
            frame = pd.DataFrame(draft.columns, draft.times)
    except MemoryError:
        raise InputError("There is not enough memory to read the table.") from None
    # One string, because pandas deep-copies attrs in every operation and saves them as JSON.
    saved = spec.to_json() | {"unfinished": draft.unfinished}
    frame.attrs = {_ATTRIBUTE: json.dumps([saved, draft.notes])}
    grid, keys, notes = spec.grid or Grid(), spec.series or (), tuple(draft.notes)
    return Table(frame, grid, keys, draft.spans, notes, draft.unfinished, spec, like)
