"""Charts as SVG paths and labels. The browser sets the text, so any script shows."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from cwt_ext.forecast.report.axes import Axis, label_axis, number_axis, seconds, time_axis

Colour = Literal["blue", "orange", "green", "purple", "red", "grey", "ink"]

_COLOURS: tuple[Colour, ...] = ("blue", "orange", "green", "purple", "red", "grey")
_NARROW, _WIDE = 504, 1040
_LETTER = 7  # about as wide as a character of a label
_MOST_POINTS = 2000
_MOST_DOTS = 40


@dataclass(frozen=True)
class Line:
    """`x` holds numbers, times or labels. A NaN in `y` breaks the line.

    `bands` maps a legend label, which may be empty, to lower and upper values, narrowest first.
    """

    label: str
    x: Any
    y: Any
    colour: Colour | None = None
    dashed: bool = False
    bands: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)


class Label(NamedTuple):
    x: float
    y: float
    anchor: str
    text: str


@dataclass
class Chart:
    """`paths` and `legend` carry CSS classes of the page."""

    title: str
    wide: bool
    height: int
    paths: list[tuple[str, str]] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    legend: list[tuple[str, str]] = field(default_factory=list)

    @property
    def width(self) -> int:
        return _WIDE if self.wide else _NARROW


def line_chart(
    title: str,
    lines: Sequence[Line],
    *,
    x_label: str = "",
    wide: bool = False,
    from_zero: bool = False,
) -> Chart:
    chart = Chart(title, wide, 270 if wide else 250)
    xs, x_axis = _x_values(lines, most_ticks=9 if wide else 6)
    heights = [line.y for line in lines]
    heights += [edge for line in lines for band in line.bands.values() for edge in band]
    heights += [[0.0]] * from_zero
    y_axis = number_axis(np.concatenate([_floats(y) for y in heights]), 7, padded=True)
    left = _label_room(y_axis)
    right, top, bottom = chart.width - 12, 8, chart.height - (42 if x_label else 24)
    _draw_y_axis(chart, y_axis, left, right, bottom, top)
    _draw_x_axis(chart, x_axis, x_label, left, right, bottom, top)

    strokes = []
    for line, values, spare in zip(lines, xs, itertools.cycle(_COLOURS)):
        colour, x = line.colour or spare, x_axis.place(values, left, right)
        y = y_axis.place(_floats(line.y), bottom, top)
        style = colour + " dashed" * line.dashed
        strokes.append((style + " thin" * (len(x) > 600), _line_path(x, y)))
        if len(x) <= _MOST_DOTS and not line.dashed:
            strokes.append((f"{colour} dots", _dots_path(x, y)))
        chart.legend.append((line.label, style))
        for number, (label, band) in enumerate(line.bands.items(), start=1):
            low, high = (y_axis.place(_floats(edge), bottom, top) for edge in band)
            chart.paths.append((f"{colour} band", _band_path(x, low, high)))
            chart.legend.append((label, f"{colour} band" + " inner" * (number < len(line.bands))))
    chart.paths += strokes
    chart.legend = [entry for entry in chart.legend if entry[0]]
    return chart


def dot_chart(title: str, groups: Mapping[str, Sequence[float]]) -> Chart:
    """A row for each group: its values as small dots, and their mean as a large one."""
    chart = Chart(title, False, 24 * len(groups) + 32)
    samples = [_floats(values) for values in groups.values()]
    x_axis = number_axis(np.concatenate([[], *samples]), 5, padded=True)
    y_axis = label_axis([name if len(name) <= 30 else name[:29] + "…" for name in groups])
    left, right, top, bottom = _label_room(y_axis), chart.width - 12, 8, 8 + 24 * len(groups)
    _draw_y_axis(chart, y_axis, left, right, top, bottom)
    _draw_x_axis(chart, x_axis, "", left, right, bottom, top)
    for row, values in enumerate(samples):
        x = x_axis.place(values[np.isfinite(values)], left, right)
        y = y_axis.place([row] * len(x), top, bottom)
        if len(x):
            chart.paths.append(("blue mean", _dots_path(x.mean(keepdims=True), y[:1])))
        if len(x) > 1:
            chart.paths.append(("ink each", _dots_path(x, y)))
    return chart


def _floats(values: Any) -> np.ndarray:
    floats = np.asarray(values, float)
    return np.where(np.isfinite(floats), floats, np.nan)


def _x_values(lines: Sequence[Line], most_ticks: int) -> tuple[list[np.ndarray], Axis]:
    indexes = [pd.Index(line.x) for line in lines]
    if times := [seconds(index) for index in indexes if isinstance(index, pd.DatetimeIndex)]:
        return times, time_axis(np.concatenate(times), most_ticks)
    if any(index.dtype.kind == "O" for index in indexes):
        labels = list(dict.fromkeys(str(label) for index in indexes for label in index))
        places = [np.array([labels.index(str(label)) for label in index]) for index in indexes]
        return places, label_axis(labels)
    numbers = np.concatenate(indexes).astype(float)
    whole = not (numbers % 1).any()
    axis = number_axis(numbers, most_ticks + 2, padded=len(numbers) < 200, whole=whole)
    return [index.to_numpy(float) for index in indexes], axis


def _label_room(axis: Axis) -> int:
    return 12 + _LETTER * max((len(text) for _, text in axis.ticks), default=0)


def _draw_y_axis(chart: Chart, axis: Axis, left: int, right: int, start: int, end: int) -> None:
    for tick, text in axis.ticks:
        y = float(axis.place(tick, start, end))
        chart.paths.append(("grid", f"M{left} {y:.1f}H{right}"))
        chart.labels.append(Label(left - 8, y + 4, "end", text))


def _draw_x_axis(
    chart: Chart, axis: Axis, name: str, left: int, right: int, bottom: int, top: int
) -> None:
    taken = 0.0
    for tick, text in axis.ticks:
        x, half = float(axis.place(tick, left, right)), _LETTER * len(text) / 2
        chart.paths.append(("grid", f"M{x:.1f} {top}V{bottom}"))
        if taken < x - half and x + half <= chart.width:
            chart.labels.append(Label(x, bottom + 17, "middle", text))
            taken = x + half
    if name:
        chart.labels.append(Label((left + right) / 2, bottom + 36, "middle", name))


def _envelope(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
    """Fewer points that keep every peak and trough."""
    if len(x) <= _MOST_POINTS:
        return x, low, high
    starts = np.linspace(0, len(x), _MOST_POINTS // 2, endpoint=False).astype(int)
    return x[starts], np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)


def _runs(y: np.ndarray) -> list[slice]:
    edges = np.flatnonzero(np.diff(np.isfinite(y), prepend=False, append=False))
    return [slice(*ends) for ends in edges.reshape(-1, 2)]


def _points(x: np.ndarray, y: np.ndarray) -> str:
    return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x.tolist(), y.tolist(), strict=True))


def _line_path(x: np.ndarray, y: np.ndarray) -> str:
    if len(x) > _MOST_POINTS:
        x, low, high = _envelope(x, y, y)
        x, y = x.repeat(2), np.column_stack([low, high]).ravel()
    return "".join(f"M{_points(x[run], y[run])}h0" for run in _runs(y))  # h0 shows a lone point


def _dots_path(x: np.ndarray, y: np.ndarray) -> str:
    return "".join(f"M{a:.1f},{b:.1f}h0" for a, b in zip(x, y, strict=True) if np.isfinite(b))


def _band_path(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> str:
    x, top, bottom = _envelope(x, high, low)  # positions grow downwards
    return "".join(
        f"M{_points(x[run], top[run])} {_points(x[run][::-1], bottom[run][::-1])}Z"
        for run in _runs(top + bottom)
    )
