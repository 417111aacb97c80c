"""Times written as numbers: fields, packed digits, and counts since an epoch."""

from collections.abc import Callable

import numpy as np

from cwt_ext.tables.steps import DAY, SECOND
from cwt_ext.tables.times.dates import NOT_A_TIME, Stamps, plus

UNIX = {"Unix seconds": SECOND, "Unix ms": 1000, "Unix µs": 1, "Unix ns": 0.001}
# The seconds since midnight that a column of each role stands for.
SECONDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "hour": lambda n: n * 3600,
    "minute": lambda n: n * 60,
    "second": lambda n: n,
    "part of a day": lambda n: (n * 86400).round(),
    "hhmm": lambda n: n // 100 * 3600 + n % 100 * 60,
    "hhmmss": lambda n: n // 1e4 * 3600 + n // 100 % 100 * 60 + n % 100,
}
_SPREADSHEET_EPOCH = np.datetime64("1899-12-30").astype(int)


def compose(
    year: np.ndarray,
    month: np.ndarray | int = 1,
    day: np.ndarray | int = 1,
    day_of_year: np.ndarray | int = 1,
) -> np.ndarray:
    """Midnight of each date, from fields that may be NaN or out of range."""
    valid = (year >= 1) & (year <= 9999) & (year == year.round())
    valid &= (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)
    valid &= (day_of_year >= 1) & (day_of_year < 367)

    def whole(field: np.ndarray | int) -> np.ndarray:
        return np.where(valid, field, 0).astype(np.int64)

    months = whole((year - 1970) * 12 + month - 1).view("datetime64[M]")
    days = months.astype("datetime64[D]") + whole(day - 1)
    valid &= days.astype("datetime64[M]") == months
    stamps = days.view(np.int64) * DAY + whole(np.round((day_of_year - 1) * 86400)) * SECOND
    return np.where(valid, stamps, NOT_A_TIME)


def since_midnight(seconds: np.ndarray) -> Stamps:
    valid = (seconds >= 0) & (seconds < 25 * 3600)
    stamps = (np.where(valid, seconds, 0) * SECOND).round().astype(np.int64)
    return np.where(valid, stamps, NOT_A_TIME), np.full(len(seconds), np.nan)


def from_digits(numbers: np.ndarray) -> Stamps:
    """Dates written as one number: 200907, 20090701, 2009070100 and so on."""
    digits = min(len(str(int(np.nanmedian(numbers)))), 14)
    padded = numbers * 10.0 ** (14 - digits) + (1e6 if digits == 6 else 0)
    month, day, hour, minute, second = (padded // 10**power % 100 for power in (8, 6, 4, 2, 0))
    seconds = np.where((minute < 60) & (second < 60), (hour * 60 + minute) * 60 + second, -1)
    return plus(compose(padded // 1e10, month, day), since_midnight(seconds))


def from_count(numbers: np.ndarray, role: str) -> Stamps:
    """Unix time, or a spreadsheet's serial days."""
    if role in UNIX:
        stamps = numbers * UNIX[role]
    else:
        steps = np.diff(np.unique(numbers[np.isfinite(numbers)]))
        resolution = SECOND if not len(steps) or np.median(steps) * 86400 > 0.99 else 1000
        stamps = ((numbers + _SPREADSHEET_EPOCH) * (DAY / resolution)).round() * resolution
    known = np.abs(stamps) < 5e16
    whole = np.where(known, np.where(known, stamps, 0).round().astype(np.int64), NOT_A_TIME)
    return whole, np.full(len(numbers), 0 if role in UNIX else np.nan)
