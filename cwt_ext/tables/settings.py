"""What the user asked for, and what an earlier reading settled."""

import json
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import pandas as pd

from cwt_ext.errors import InputError

Range = tuple[float | None, float | None]
_ATTRIBUTE = "cwt_ext"


class Options(TypedDict, total=False):
    """The keywords of `as_table` and `read_table`; docs/files.md explains each."""

    time: str | Sequence[str] | None
    series: str | None
    na: Iterable[str | float] | str | float | None
    keep: Iterable[float] | float | None
    valid: Mapping[str, Range] | None
    resample: str | None
    timezone: str | None
    dayfirst: bool | None
    decimal: str | None
    unused: Iterable[str] | str | None
    like: Mapping[str, Any] | None


@dataclass
class Reading:
    """The state of one reading.

    `given` holds the user's options, which must be met. `model` holds the settings passed as
    `like`, and `carried` those of the reading that made the frame; both only settle what is
    otherwise open. Each stage records its own choices in `settled`, and its repairs in `notes`.
    """

    given: dict[str, Any]
    model: Mapping[str, Any] = field(default_factory=dict)
    carried: Mapping[str, Any] = field(default_factory=dict)
    settled: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def start(cls, options: Options, frame: pd.DataFrame | None = None) -> "Reading":
        carried, notes = {}, []
        if frame is not None and _ATTRIBUTE in frame.attrs:
            carried, notes = json.loads(frame.attrs[_ATTRIBUTE])
        reading = cls(_checked(options), options.get("like") or {}, carried, notes=notes)
        for name, opposite in (("na", "keep"), ("keep", "na")):  # these add to the earlier ones
            revoked = as_numbers(reading.given.get(opposite, []))
            earlier = [
                cell
                for cell in reading.earlier(name, [])
                if not any(number in revoked for number in as_numbers([cell]))
            ]
            reading.settled[name] = list(dict.fromkeys(earlier + reading.given.get(name, [])))
        return reading

    def earlier(self, name: str, default: Any = None) -> Any:
        return self.model.get(name, self.carried.get(name, default))

    def option(self, name: str, default: Any = None) -> Any:
        return self.given.get(name, self.earlier(name, default))

    def is_used(self, column: str) -> bool:
        """A doubt about a column that nobody reads is no reason to stop."""
        if "used" in self.model:
            return column in self.model["used"]
        return column not in self.option("unused", [])

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def finish(self, frame: pd.DataFrame) -> dict[str, Any]:
        """Attach the settings and notes to the frame, and return the settings."""
        settings = {**self.carried, **self.model, **self.given, **self.settled}
        # One string, because pandas deep-copies attrs in every operation and saves them as JSON.
        frame.attrs = {_ATTRIBUTE: json.dumps([settings, self.notes])}
        return settings


def as_numbers(cells: Iterable[str]) -> list[float]:
    found = []
    for cell in cells:
        try:
            found.append(float(cell.replace(",", ".")))
        except ValueError:
            continue  # a word, which is dealt with as text
    return found


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were set, in the plain types that JSON keeps."""
    if unknown := options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"Unknown option {min(unknown)!r}; the options are {known}.")
    given = {name: value for name, value in options.items() if value is not None and name != "like"}
    for name in given.keys() & {"time", "na", "keep", "unused"}:
        several = isinstance(given[name], Iterable) and not isinstance(given[name], str)
        given[name] = [str(item).strip() for item in (given[name] if several else [given[name]])]
    for name in given.keys() & {"series", "resample", "timezone"}:
        given[name] = str(given[name]).strip()
    if "valid" in given:
        given["valid"] = {str(name): _limits(name, pair) for name, pair in given["valid"].items()}
    if given.get("decimal", ".") not in (".", ","):
        raise InputError(f"--decimal is '.' or ',', not {given['decimal']!r}.")
    return {name: value for name, value in given.items() if value not in ([], {})}


def _limits(column: str, pair: Any) -> list[float | None]:
    if isinstance(pair, Sequence) and len(pair) == 2:
        low = -math.inf if pair[0] is None else pair[0]
        high = math.inf if pair[1] is None else pair[1]
        real = isinstance(low, numbers.Real) and isinstance(high, numbers.Real)
        if real and float(low) <= float(high):
            return [float(limit) if math.isfinite(limit) else None for limit in (low, high)]
    raise InputError(f"The valid range of {column!r} must be (low, high), not {pair!r}.")
