"""Which columns of text hold numbers, booleans or labels, and their values."""

import unicodedata
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cwt_ext.errors import InputError, counted, no_such_column, quoted
from cwt_ext.tables.cells import as_text, categorical, distinct, mask, sample, tidy, to_labels
from cwt_ext.tables.draft import Draft
from cwt_ext.tables.spec import Kind, Spec
from cwt_ext.tables.spelling import ALWAYS_MISSING, MISSING, is_number
from cwt_ext.tables.values import numbers
from cwt_ext.tables.values.markers import blank_declared

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "wahr", "ja", "vrai", "是"), 1.0),
    **dict.fromkeys(("false", "no", "off", "falsch", "nein", "faux", "否"), 0.0),
}


def infer(draft: Draft, spec: Spec) -> Spec:
    kinds: dict[str, Kind] = dict(spec.kinds)
    numeric = {}
    for name, cells in draft.columns.items():
        if isinstance(cells, pd.Categorical):
            kinds[name] = "text"
        elif isinstance(cells, pa.ChunkedArray) and kinds.get(name) != "text":
            some = [cell for cell in sample(cells, 300) if cell not in spec.na]
            if numbers.is_numeric(some):
                numeric[name] = some
            else:
                keys = (_key(_label(cell, spec)) for cell in cells.unique().drop_null().to_pylist())
                known = all(key in _BOOLEANS or not key or MISSING.fullmatch(key) for key in keys)
                kinds[name] = "boolean" if known else "text"
    for name in draft.given.get("valid", ()) if spec.purpose == "history" else ():
        if name not in draft.columns:
            raise no_such_column(name, "for `valid`", draft.columns)
        if kinds.get(name) == "text":
            raise InputError(f"`valid` needs numbers, and column {name!r} holds text.")
    told = "decimal" in draft.given
    shared, marks = (spec.decimal, {}) if told else _decimal_marks(numeric, spec)
    units = dict(spec.units)
    for name, some in numeric.items():
        kinds[name] = "decimal comma" if (marks.get(name) or shared) == "," else "decimal point"
        unit = numbers.unit_of(some)
        # Later rows stay in the multiple that came first.
        if unit and (name not in units or unit not in numbers.kindred_units(units[name])):
            units[name] = unit
    if any(kinds[name] == "decimal comma" for name in numeric):
        draft.note("Numbers have decimal commas.")
    if shown := [f"{name} in {unit}" for name, unit in units.items() if name in numeric]:
        draft.note(f"Units: {quoted(shown)}.")
    return replace(spec, kinds=kinds, units=units, decimal=shared or spec.decimal)


def _decimal_marks(samples: dict[str, list[str]], spec: Spec) -> tuple[str | None, dict[str, Any]]:
    """The file's mark and each column's. Its own cells settle it; failing that, the others do."""
    own = {name: numbers.decimal_mark(cells) for name, cells in samples.items()}
    seen = set(own.values()) - {None}
    shared = seen.pop() if len(seen) == 1 else None if seen else spec.decimal
    # Semicolons separate the cells where a comma marks decimals, and there a point marks thousands.
    open_marks = "" if shared else ",." if spec.sep == ";" and not spec.grid and not seen else ","
    for name, cells in samples.items():
        if not own[name] and spec.uses(name):
            doubts = [cell for cell in cells if any(mark in cell for mark in open_marks)]
            if len({cell for cell in cells if len(cell) == 3 and cell.isdigit()}) > 1:
                doubts += [cell for cell in cells if (shared or ".") in cell[1:3]]  # 1.020 by 970
            if doubt := next(filter(is_number, doubts), None):
                doubt = f"In column {name!r}, {doubt!r} could have a decimal or a thousands mark."
                raise InputError(f"{doubt} Pass `decimal='.'` or `decimal=','`.")
    return shared, own


def apply(draft: Draft, spec: Spec) -> None:
    """Make each column float64 or categories, and free its text."""
    unread: dict[str, Counter[str]] = {}
    for name, cells in draft.columns.items():
        if isinstance(cells, np.ndarray):
            cells = cells.astype(np.float64, copy=False)
        elif isinstance(cells, pd.Categorical):
            cells = to_labels(cells)
        elif spec.kinds[name] == "text":
            cells = mended_labels(name, draft, spec)
        elif spec.kinds[name] == "boolean":
            codes, words = distinct(cells)
            keys = [_key(_label(word, spec)) for word in [*words, ""]]
            cells = np.array([_BOOLEANS.get(key, np.nan) for key in keys])[codes]
        else:
            mark = "," if spec.kinds[name] == "decimal comma" else "."
            values = numbers.parse_numbers(cells, mark, spec.units.get(name, ""))
            if (lost := np.isnan(values) & mask(cells.is_valid())).any():
                counts = pc.value_counts(cells.filter(lost))[:1000].to_pylist()
                unread[name] = Counter({count["values"]: count["counts"] for count in counts})
            draft.columns[name] = cells = values
            pa.default_memory_pool().release_unused()
        if isinstance(cells, np.ndarray):
            cells = blank_declared(name, cells, draft, spec)
        draft.columns[name] = cells if draft.order is None else cells[draft.order]
    if total := sum(unread.values(), Counter()):
        which = f"such as {quoted(dict(total.most_common(3)))}, in {quoted(unread)}"
        draft.note(f"Text among numbers is missing: {counted(total.total(), 'cell')} {which}.")


def _label(cell: str, spec: Spec) -> str | None:
    return None if cell in spec.na or ALWAYS_MISSING.fullmatch(cell) else tidy(cell)


def _key(label: str | None) -> str:
    return unicodedata.normalize("NFKC", label or "").casefold().rstrip(".")


def mended_labels(name: str, draft: Draft, spec: Spec) -> pd.Categorical:
    """A rare spelling of a common label, such as "Run." among "run", is a slip of the hand."""
    codes, cells = distinct(as_text(draft.columns[name]))
    labels = [_label(cell, spec) for cell in cells]
    keys = [*map(_key, labels)]
    counts = np.bincount(codes[codes >= 0], minlength=len(cells))
    usual = {keys[position]: position for position in np.argsort(counts, kind="stable")}
    for position, key in enumerate(keys):
        common = labels[usual[key]]
        if key and labels[position] != common and counts[position] * 10 <= counts[usual[key]]:
            draft.note(f"In {name!r}, {quoted([cells[position]])} is read as {quoted([common])}.")
            labels[position] = common
    return categorical(codes, labels)
