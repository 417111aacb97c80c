"""Every decision about how a table is read, and the options that make them."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from cwt_ext._json_types import require_types
from cwt_ext.errors import InputError, quoted
from cwt_ext.tables.steps import Grid

Names = tuple[str, ...]
Kind = Literal["decimal point", "decimal comma", "boolean", "text"]

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_CHOICES = {"decimal": ".,", "absent": ("missing", "zero"), "aggregate": ("mean", "sum", "last")}


@dataclass(frozen=True)
class Options:
    """The keywords of `as_table` and `read_table`; docs/files.md explains each."""

    encoding: str | None = None
    sheet: str | int | None = None
    sep: str | None = None
    skip_rows: int | None = None
    header: int | None = None
    time: Names | None = None  # empty if told that there is none, as is `series`
    time_format: str | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None  # the keyword is `dayfirst`
    timezone: str | None = None
    series: Names | None = None
    pivot: str | None = None
    decimal: str | None = None
    na: Names = ()
    keep: Names = ()
    valid: Mapping[str, Sequence[float | None]] = field(default_factory=dict)
    resample: str | None = None
    aggregate: Literal["mean", "sum", "last"] | None = None
    absent: Literal["missing", "zero"] | None = None
    unused: Names = ()


@dataclass(frozen=True)
class Spec(Options):
    """The options, filled in where they were open, and what follows from them for a table."""

    told: Names = ()  # the options that the user gave
    names: Names = ()  # as the header has them: empty or repeated too
    start: int = 0  # the number of lines above the readings
    time_roles: Mapping[str, str] = field(default_factory=dict)
    periods: int | None = None  # in a day, where they are numbered
    first_period: int = 1
    clocks: Names = ()  # all columns of times, which the table leaves out
    pivoted: Names = ()  # the columns that hold the tags' readings
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    markers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # marker or reading
    grid: Grid | None = None  # None until the first reading ends; later ones ask less
    used: Names | None = None  # the columns that a model reads
    # Future values may be one set for all series, and samples keep their own times.
    purpose: Literal["history", "future", "samples"] = "history"

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        saved = saved if "told" in saved else _from_format_1(saved)
        spec = replace(cls(**_frozen(saved, cls)), grid=Grid(**_frozen(saved["grid"], Grid)))
        require_types(spec)  # damage must show here, and not in some later reading
        checked({name: saved.get(name) for name in ("sep", "skip_rows", "header", "valid")})
        [float(marker) for known in spec.markers.values() for marker in known]
        return spec

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"grid": self.grid and dict(vars(self.grid))}

    def with_options(self, given: Mapping[str, Any]) -> Self:
        """`na`, `keep` and `valid` add to the earlier ones; the rest take their place."""
        changes = {**given, "valid": {**self.valid, **given.get("valid", {})}}
        for name, opposite in (("na", "keep"), ("keep", "na")):
            revoked = set(as_numbers(given.get(opposite, ())))
            earlier = [cell for cell in getattr(self, name) if not revoked & {*as_numbers([cell])}]
            changes[name] = tuple(dict.fromkeys([*earlier, *given.get(name, ())]))
        return replace(self, **changes, told=tuple(sorted({*self.told, *given})))

    def using(self, columns: Iterable[str] | None) -> Self:
        return replace(self, used=None if columns is None else tuple(columns))

    def beside(self, purpose: Literal["future", "samples"], columns: Iterable[str]) -> Self:
        """For a second file, which has a layout of its own."""
        told = tuple(name for name in self.told if name not in ("sep", "skip_rows", "header"))
        return replace(self.using(columns), told=told, names=(), absent="missing", purpose=purpose)

    def option(self, name: str) -> Any:
        """A field if it was told. What was only inferred of a layout is inferred for each file."""
        return getattr(self, name) if name in self.told else None

    @property
    def keys(self) -> Names:
        return (*(self.series or ()), *filter(None, [self.pivot]))

    def uses(self, column: str) -> bool:
        """A doubt about a column that nobody reads is no reason to stop."""
        return column not in self.unused if self.used is None else column in self.used


def _frozen(saved: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    known = saved.keys() & kind.__dataclass_fields__
    return {n: tuple(saved[n]) if isinstance(saved[n], list) else saved[n] for n in known}


def _from_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    new = dict(old, kinds=dict.fromkeys(old["text"], "text"))
    new["grid"] = old["grid"] | {"days": [old["grid"]["day"]]}
    new["series"] = [old["series"]] if old["series"] else [] if old["one_series"] else None
    if [name.lower() for name in old.get("time", ())] == ["none"]:
        new["time"] = []
    if "dayfirst" in old:
        new["date_order"] = "dmy" if old["dayfirst"] else "mdy"
    names = [*old.get("used", ()), *old.get("unused", ())]
    if any(f"{name}.1" in names for name in names):
        new["header"] = 1  # repeats were numbered, not named after a second header row
    new["told"] = [name for name in ("encoding", "header", "series", "timezone") if new.get(name)]
    return new | {"timezone": old.get("timezone") or old.get("zone")}


def as_numbers(cells: Iterable[str]) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in cells if _NUMBER.fullmatch(cell)]


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were set, as fields of the spec."""
    known = [*{*Options.__annotations__, "dayfirst"} - {"date_order"}, "like"]
    if unknown := options.keys() - known:
        raise TypeError(f"Unknown option {min(unknown)!r}; they are {', '.join(sorted(known))}.")
    given = {name: value for name, value in options.items() if value is not None and name != "like"}
    for name, value in list(given.items()):
        if name in ("time", "series", "na", "keep", "unused"):
            several = isinstance(value, Iterable) and not isinstance(value, str)
            given[name] = value = tuple(str(v).strip() for v in (value if several else [value]))
            if not value:
                del given[name]
            elif name in ("time", "series") and [each.lower() for each in value] == ["none"]:
                given[name] = ()
        elif name in ("pivot", "resample", "timezone"):
            given[name] = str(value).strip()
        elif name in _CHOICES and value not in tuple(_CHOICES[name]):
            raise InputError(f"`{name}` is one of {quoted(_CHOICES[name])}, not {value!r}.")
        elif name in ("skip_rows", "header") and not (isinstance(value, int) and 0 <= value < 1e9):
            raise InputError(f"`{name}` is a number of rows, not {value!r}.")
    if "sep" in given:
        given["sep"] = sep = {r"\t": "\t", "tab": "\t"}.get(given["sep"], str(given["sep"]))
        if len(sep) != 1 or not sep.isascii() or sep in '"\r\n\0':
            raise InputError(f"`sep` is one character, such as ';' or ' ', or 'tab'; not {sep!r}.")
    if "dayfirst" in given:
        given["date_order"] = "dmy" if given.pop("dayfirst") else "mdy"
    if "valid" in given:
        given["valid"] = {str(name): _limits(name, pair) for name, pair in given["valid"].items()}
    return given


def _limits(column: str, pair: Any) -> list[float | None]:
    with suppress(TypeError, ValueError):
        low, high = (None if end is None or math.isinf(end) else float(end) for end in pair)
        if (-math.inf if low is None else low) <= (math.inf if high is None else high):
            return [low, high]
    raise InputError(f"The valid range of {column!r} must be (low, high), not {pair!r}.")
