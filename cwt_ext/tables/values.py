"""Columns of text to numbers, booleans or labels."""

import re
import unicodedata
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cwt_ext.errors import InputError, counted, quoted
from cwt_ext.tables.cells import Columns, Text, as_text, blanked, distinct, mask, sample, tidy
from cwt_ext.tables.settings import Reading
from cwt_ext.tables.spelling import ALWAYS_MISSING, MISSING, UNIT, is_number

Values = dict[str, np.ndarray | pd.Categorical]

_SAMPLE = 300
_PLAIN = r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"
_EITHER_MARK = re.compile(r"\D*[1-9]\d{0,2}[.,]\d{3}(?![\d.,eE]).*")  # 1,234 or 1.234
_WITH_UNIT = re.compile(rf"[-+−]?[\d.,]*\d({UNIT})")
_PREFIXES = {"": 0, "µ": -6, "m": -3, "k": 3, "K": 3, "M": 6, "G": 9, "B": 9}
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "wahr", "ja", "vrai", "是"), 1.0),
    **dict.fromkeys(("false", "no", "off", "falsch", "nein", "faux", "否"), 0.0),
}


def to_values(columns: Columns, reading: Reading) -> Values:
    """Float64 or categories for each column. Empties `columns` as it goes, to free the text."""
    words = reading.settled["na"]
    labels = reading.earlier("text", [])
    samples = {
        name: sample(c, _SAMPLE) for name, c in columns.items() if isinstance(c, pa.ChunkedArray)
    }
    samples = {name: [c for c in cells if c not in words] for name, cells in samples.items()}
    numeric = [n for n, cells in samples.items() if n not in labels and _is_numeric(cells)]
    marks = _decimal_marks({name: samples[name] for name in numeric}, reading)

    units = _units({name: samples[name] for name in numeric}, reading)

    values: Values = {}
    unread: dict[str, Counter[str]] = defaultdict(Counter)
    for name in list(columns):
        cells: Text = columns.pop(name)
        if isinstance(cells, np.ndarray):
            values[name] = cells.astype(np.float64, copy=False)
        elif isinstance(cells, pd.Categorical):
            values[name] = to_categories(cells)
        elif name in marks:
            values[name] = _parse_numbers(cells, marks[name], units.get(name, ""))
            lost = np.isnan(values[name]) & mask(cells.is_valid())
            if lost.any():
                counts = pc.value_counts(cells.filter(lost))[:1000].to_pylist()
                unread[name].update({count["values"]: count["counts"] for count in counts})
            del cells
            pa.default_memory_pool().release_unused()
        else:
            values[name] = _labels_or_booleans(name, cells, words, reading)
    if unread:
        total = sum(unread.values(), Counter())
        reading.note(
            f"Text among numbers is missing: {counted(total.total(), 'cell')} such as "
            f"{quoted(cell for cell, _ in total.most_common(3))}, in {quoted(unread)}."
        )
    reading.settled["text"] = [n for n, v in values.items() if isinstance(v, pd.Categorical)]
    return values


def _units(samples: dict[str, list[str]], reading: Reading) -> dict[str, str]:
    """The unit of each column that has one. Later rows stay in the multiple that came first."""
    earlier = reading.earlier("units", {})
    units = {
        name: earlier[name] if name in earlier and unit in _kindred_units(earlier[name]) else unit
        for name, cells in samples.items()
        if (unit := _unit(cells))
    }
    if units:
        reading.note(f"Units: {quoted(f'{name} in {unit}' for name, unit in units.items())}.")
    reading.settled["units"] = earlier | units
    return units


def _unit(cells: list[str]) -> str:
    """The commonest unit, if most numbers in the column end with one."""
    if all(cell[-1].isdigit() for cell in cells[:5]):
        return ""
    units = Counter(match[1].strip() for cell in cells if (match := _WITH_UNIT.fullmatch(cell)))
    return units.most_common(1)[0][0] if units.total() > len(cells) / 2 else ""


def _kindred_units(unit: str) -> dict[str, float]:
    """The size in `unit` of each multiple of it: a dashboard writes 950 W and then 1.02 kW."""
    own = unit[:1] if unit[:1] in _PREFIXES and unit != "m" else ""
    base = unit.removeprefix(own)
    return {prefix + base: 10.0 ** (power - _PREFIXES[own]) for prefix, power in _PREFIXES.items()}


def _is_numeric(cells: list[str]) -> bool:
    """Numbers with some status words among them, as against labels with some digits."""
    unit = _unit(cells)
    ending = re.compile(rf"(?<=\d) ?(?:{'|'.join(map(re.escape, _kindred_units(unit)))})$")
    present = [ending.sub("", c) if unit else c for c in cells if not MISSING.fullmatch(c)]
    numbers = [cell for cell in present if is_number(cell) and not cell[-1].isalpha()]
    if len(numbers) >= len(present) / 2:
        return True
    return len(set(numbers)) > 3 * len(set(present) - set(numbers))


def _decimal_marks(samples: dict[str, list[str]], reading: Reading) -> dict[str, str]:
    """A column's own cells settle its decimal mark; failing that, the other columns do."""
    if "decimal" in reading.given:
        return dict.fromkeys(samples, reading.given["decimal"])
    own = {name: _decimal_mark(cells) for name, cells in samples.items()}
    seen = set(own.values()) - {None}
    shared = seen.pop() if len(seen) == 1 else reading.earlier("decimal") if not seen else None
    for name, cells in samples.items():
        if not own[name] and reading.is_used(name) and (doubtful := _either_way(cells, shared)):
            raise InputError(
                f"In column {name!r}, {doubtful!r} could have a decimal mark or a thousands mark. "
                "Name the decimal mark with --decimal . or --decimal ,"
            )
    if shared:
        reading.settled["decimal"] = shared
    marks = {name: mark or shared or "." for name, mark in own.items()}
    if "," in marks.values():
        reading.note("Numbers have decimal commas.")
    return marks


def _either_way(cells: list[str], shared: str | None) -> str | None:
    """A cell like 1,234 with nothing to go by, or one that would be 1.02 beside 850 and 970."""
    numbers = (cell for cell in cells if is_number(cell))
    if shared is None and any("," in cell for cell in cells):
        return next((cell for cell in numbers if "," in cell), None)
    if len({cell for cell in cells if len(cell) == 3 and cell.isdigit()}) > 1:
        return next((cell for cell in numbers if (shared or ".") in cell[1:3]), None)
    return None


def _decimal_mark(cells: list[str]) -> str | None:
    votes: Counter[str] = Counter()
    for cell in cells:
        marks = re.findall("[.,]", cell)
        if marks and is_number(cell) and not _EITHER_MARK.fullmatch(cell):
            groups_only = len(marks) > 1 and len(set(marks)) == 1
            votes[{",": ".", ".": ","}[marks[0]] if groups_only else marks[-1]] += 1
            if votes.total() == 25:
                break
    return votes.most_common(1)[0][0] if votes else None


def numbers_in(text: Text) -> np.ndarray:
    """One column's numbers, by its own decimal mark and unit."""
    cells = sample(text, 30)
    return _parse_numbers(text, _decimal_mark(cells) or ".", _unit(cells))


def _parse_numbers(text: Text, decimal: str, unit: str) -> np.ndarray:
    """NaN where a cell is not a number."""
    plain = text
    if decimal == ",":
        plain = blanked(plain, pc.match_substring(plain, "."))
        plain = pc.replace_substring(plain, ",", ".")
    try:
        plain[:1000].cast(pa.float64())  # a cast that fails on many cells is slow to say so
        numbers = _floats(plain)
    except pa.ArrowInvalid:
        numbers = _plain_numbers(plain)
    rest = np.isnan(numbers) & mask(text.is_valid())
    sizes = {"": 1.0} | (_kindred_units(unit) if unit else {})
    numbers *= sizes[""]  # 950 beside 1.02K
    for ending in sorted(sizes, key=len, reverse=True):
        if rest.any():
            ends = rest & mask(pc.ends_with(text, ending))
            bare = pc.replace_substring_regex(text.filter(ends), rf" ?\Q{ending}\E$", "")
            numbers[ends] = _plain_numbers(_respelled(bare, decimal)) * sizes[ending]
            rest &= np.isnan(numbers)
    return numbers


def _plain_numbers(text: Text) -> np.ndarray:
    others = pc.invert(pc.match_substring_regex(text, _PLAIN))
    return _floats(blanked(text, others))


def _floats(text: Text) -> np.ndarray:
    return text.cast(pa.float64()).to_numpy().copy()  # Arrow's own memory is read-only


def _respelled(text: Text, decimal: str) -> Text:
    """Take off currency signs and thousands marks, and put the sign in front."""
    text = pc.utf8_normalize(text, "NFKC")
    for pattern, replacement in (
        ("[−–]", "-"),
        (" ?[$€£¥] ?", ""),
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


def _labels_or_booleans(
    name: str, text: Text, missing: list[str], reading: Reading
) -> np.ndarray | pd.Categorical:
    codes, cells = distinct(text)
    labels = [None if c in missing or ALWAYS_MISSING.fullmatch(c) else tidy(c) for c in cells]
    keys = [unicodedata.normalize("NFKC", label or "").casefold().rstrip(".") for label in labels]
    known = (key in _BOOLEANS or not key or MISSING.fullmatch(key) for key in keys)
    if all(known) and name not in reading.earlier("text", []):
        return np.array([_BOOLEANS.get(key, np.nan) for key in [*keys, ""]])[codes]

    # A rare spelling of a common label, such as "Run." among "run", is a slip of the hand.
    counts = np.bincount(codes[codes >= 0], minlength=len(cells))
    usual = {keys[position]: position for position in np.argsort(counts, kind="stable")}
    for position, key in enumerate(keys):
        common = labels[usual[key]]
        if key and labels[position] != common and counts[position] * 10 <= counts[usual[key]]:
            reading.note(f"In {name!r}, {quoted([cells[position]])} is read as {quoted([common])}.")
            labels[position] = common
    return _categorical(codes, labels)


def to_categories(cells: object) -> pd.Categorical:
    """Any column as labels, taken as they are."""
    if isinstance(cells, pd.Categorical) and cells.categories.inferred_type == "string":
        return cells
    codes, labels = distinct(as_text(cells))
    return _categorical(codes, [tidy(label) for label in labels])


def _categorical(codes: np.ndarray, labels: list[str | None]) -> pd.Categorical:
    categories = sorted({label for label in labels if label})
    positions = {label: position for position, label in enumerate(categories)}
    recoded = np.array([positions.get(label or "", -1) for label in [*labels, None]])
    dtype = pd.CategoricalDtype(pd.Index(categories, dtype=str))
    return pd.Categorical.from_codes(recoded[codes], dtype=dtype)
