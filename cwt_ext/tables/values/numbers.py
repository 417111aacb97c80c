"""Numbers as people write them: with either decimal mark, thousands marks and units."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cwt_ext.tables.cells import Cells, Text, as_text, blanked, mask, sample
from cwt_ext.tables.spelling import MISSING, UNIT, is_number

_PLAIN = r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"
_PLAIN_CELLS = re.compile(r"(?:-?\d+(?:[.,]\d+)?(?:\n|$))*+")
_EITHER_MARK = re.compile(r"\D*[1-9]\d{0,2}[.,]\d{3}(?![\d.,eE]).*")  # 1,234 or 1.234
_WITH_UNIT = re.compile(rf"[-+−]?[\d.,]*\d({UNIT})")
_PREFIXES = {"": 0, "µ": -6, "m": -3, "k": 3, "K": 3, "M": 6, "G": 9, "B": 9}


def unit_of(cells: list[str]) -> str:
    """The commonest unit, if most numbers in the column end with one."""
    if all(cell[-1].isdigit() for cell in cells[:5]):
        return ""
    units = Counter(match[1].strip() for cell in cells if (match := _WITH_UNIT.fullmatch(cell)))
    return units.most_common(1)[0][0] if units.total() > len(cells) / 2 else ""


def kindred_units(unit: str) -> dict[str, float]:
    """The size in `unit` of each multiple of it: a dashboard writes 950 W and then 1.02 kW."""
    own = unit[:1] if unit[:1] in _PREFIXES and unit != "m" else ""
    base = unit.removeprefix(own)
    return {prefix + base: 10.0 ** (power - _PREFIXES[own]) for prefix, power in _PREFIXES.items()}


def is_numeric(cells: list[str]) -> bool:
    """Numbers with some status words among them, as against labels with some digits."""
    if _PLAIN_CELLS.fullmatch("\n".join(cells)):
        return True
    unit = unit_of(cells)
    ending = re.compile(rf"(?<=\d) ?(?:{'|'.join(map(re.escape, kindred_units(unit)))})$")
    present = [ending.sub("", c) if unit else c for c in cells if not MISSING.fullmatch(c)]
    numbers = [cell for cell in present if is_number(cell) and not cell[-1].isalpha()]
    return len(numbers) >= len(present) / 2 or len({*numbers}) > 3 * len({*present} - {*numbers})


def decimal_mark(cells: list[str]) -> str | None:
    votes: Counter[str] = Counter()
    for cell in cells:
        marks = re.findall("[.,]", cell)
        if marks and not _EITHER_MARK.fullmatch(cell) and is_number(cell):
            groups_only = len(marks) > 1 and len(set(marks)) == 1
            votes[{",": ".", ".": ","}[marks[0]] if groups_only else marks[-1]] += 1
            if votes.total() == 25:
                break
    return votes.most_common(1)[0][0] if votes else None


def numbers_in(column: Cells) -> np.ndarray:
    """One column's numbers, by its own decimal mark and unit."""
    if isinstance(column, np.ndarray):
        return column.astype(float)
    cells = sample(text := as_text(column), 30)
    return parse_numbers(text, decimal_mark(cells) or ".", unit_of(cells))


def parse_numbers(text: Text, decimal: str, unit: str) -> np.ndarray:
    """NaN where a cell is not a number."""
    plain = text
    if decimal == ",":
        plain = blanked(plain, pc.match_substring(plain, "."))
        plain = pc.replace_substring(plain, ",", ".")
    try:
        plain[:1000].cast(pa.float64())  # a cast that fails on many cells is slow to say so
        numbers = plain.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        numbers = _plain_numbers(plain)
    rest = np.isnan(numbers) & mask(text.is_valid())
    sizes = {"": 1.0} | (kindred_units(unit) if unit else {})
    numbers = numbers * sizes[""]  # 950 beside 1.02K; a copy, as Arrow's memory is read-only
    for ending in sorted(sizes, key=len, reverse=True):
        if rest.any():
            ends = rest & mask(pc.ends_with(text, ending))
            bare = pc.replace_substring_regex(text.filter(ends), rf" ?\Q{ending}\E$", "")
            numbers[ends] = _plain_numbers(_respelled(bare, decimal)) * sizes[ending]
            rest &= np.isnan(numbers)
    return numbers


def _plain_numbers(text: Text) -> np.ndarray:
    others = pc.invert(pc.match_substring_regex(text, _PLAIN))
    return blanked(text, others).cast(pa.float64()).to_numpy()


def _respelled(text: Text, decimal: str) -> Text:
    """Take off currency, footnote and thousands marks, and put the sign in front."""
    text = pc.utf8_normalize(text, "NFKC")
    for pattern, replacement in (
        ("[−–]", "-"),
        (" ?[$€£¥] ?|[*#†]$", ""),
        ("^([-+]) +", r"\1"),
        (r"(\d)D([-+])", r"\1E\2"),
        (r"^\((.+)\)$", r"-\1"),
        (r"^([^-]+)-$", r"-\1"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    group = "[.'’ ]" if decimal == "," else "[,'’ ]"
    pattern = rf"^[-+]?[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}(?:[{decimal}]\d*)?$"
    ungrouped = pc.replace_substring_regex(text, group, "")
    text = pc.if_else(pc.match_substring_regex(text, pattern), ungrouped, text)
    # What is left of the other mark cannot group thousands, so it marks decimals too.
    return pc.replace_substring(text, ",", ".")
