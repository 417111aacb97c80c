"""Rows among a file's readings that are not steps: comments, headers again and totals."""

import re

import numpy as np
import pyarrow.compute as pc

from cwt_ext.errors import InputError, counted, quoted
from cwt_ext.tables.cells import Text, count_filled, mask
from cwt_ext.tables.draft import Draft
from cwt_ext.tables.spelling import MISSING, is_number, is_value
from cwt_ext.tables.values.numbers import numbers_in

_SUMMARY = re.compile(
    r"(?i)(?:grand |sub)?(?:totals?|totaal|sum(?:me|a)?|gesamt|mean|average|avg|mittelwert|median"
    r"|(?:min|max)(?:imum)?|std(?:ev)?|count|合计|总计|平均值?|最[大小]值)[:.]?"
)
_COMMENTS = ("# ", "//", "$RT_")  # WinCC logs its own stops as readings of $RT_OFF$
_FOOTER_ROWS = 20


def drop_stray_rows(draft: Draft) -> None:
    """Empty rows among the readings stay, since without times each is a step."""
    filled = count_filled(texts := draft.columns)

    def cells_of(row: int) -> list[str]:
        return [cell for text in texts.values() if (cell := text[int(row)].as_py()) is not None]

    name, first = next(iter(texts.items()))
    stray = mask(pc.equal(first, name))  # joined exports repeat their header
    for row in np.flatnonzero(stray)[:1]:
        stray &= not any(is_number(cell) and cell not in texts for cell in cells_of(row))
    for name, text in texts.items() if stray.any() else ():
        for cell in text.filter(stray).unique().to_pylist():
            if cell in texts and cell not in name:
                where = f"{cell!r} in the place of {name!r}"
                raise InputError(f"The header is repeated with {where}. Keep one order of columns.")
    for text in list(texts.values())[:3]:
        marked = np.any([mask(pc.starts_with(text, start)) for start in _COMMENTS], axis=0)
        stray |= marked & (filled == 1 if text is not first else True)

    rows = np.flatnonzero((filled > 0) & ~stray)
    middle = cells_of(rows[len(rows) // 2]) if len(rows) else []
    for row in rows[:0:-1][:_FOOTER_ROWS]:
        if not _is_footer(cells_of(row), middle):
            break
        stray[row] = True

    if len(rows := rows[~stray[rows]]) > 4 and len(texts) > 1:
        stray[rows[-1]] = all(_ends_with_sum(text, rows) for text in texts.values())

    if stray.any():
        examples = dict.fromkeys(cells_of(row)[0] for row in np.flatnonzero(stray)[:3])
        what = counted(stray.sum(), "comment, header or totals row")
        draft.note(f"Skipped {what} among the readings: {quoted(examples)}.")
    stray[np.flatnonzero((filled > 0) & ~stray).max(initial=-1) + 1 :] = True
    if stray.any():
        draft.keep_rows(~stray)


def _ends_with_sum(text: Text, rows: np.ndarray) -> bool:
    """Whether the last row could be one of totals that has no label."""
    if not is_number(text[int(rows[-1])].as_py() or ""):
        return False
    numbers = numbers_in(text.take(rows))
    return bool(numbers[-1] and np.isclose(np.nansum(numbers[:-1]), numbers[-1], rtol=1e-6))


def _is_footer(cells: list[str], usual: list[str]) -> bool:
    if not cells or MISSING.fullmatch(cells[0]):
        return False
    if not any(map(is_value, cells)):
        return len(cells) < len(usual) / 2 + 0.5 and len(usual) > 1
    # "max" could be a label, if readings start with one.
    labelled = bool(usual) and not is_value(usual[0])
    total = re.match(r"(?i)(grand )?total|合计|总计|summe|gesamt", cells[0])
    return bool(_SUMMARY.fullmatch(cells[0])) and (not labelled or bool(total))
