"""The `cwt_ext::layer` operator in standard ONNX: the cascade of `backends.stock`, with the
length and the clock as values of the graph."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from onnxscript import ir, opset18

from cwt_ext.backends.types import LayerConfig
from cwt_ext.ops.library import config_of

Value = Any  # a value of the graph being built
op: Any = opset18

_GATES = (0, 3, 1, 2)  # ONNX orders torch's i, f, g, o as i, o, f, g


class _Firings(NamedTuple):
    """What the units of one period computed."""

    period: int
    first: Value  # the step of the first firing
    units: list[int]
    history: Value  # the initial h, h after each firing, and zeros


def layer(
    input: Value,
    h0: Value,
    c0: Value,
    weights: Sequence[Value],
    batch_sizes: Value,
    clock: Value,
    cell: str,
    periods: Sequence[int],
    group_sizes: Sequence[int],
    hold: bool,
    bias: bool,
    backend: str,
    save: bool,
    reserve_key: int,
    resets: Value = None,
    align_end: bool = False,
) -> tuple[Value, Value, Value, Value]:
    if batch_sizes is not None:
        raise NotImplementedError("a PackedSequence cannot be exported to ONNX; pad the rows")
    if resets is not None or len(clock.shape):
        raise NotImplementedError("resets= and a clock for each row cannot be exported to ONNX")
    config = config_of(cell, periods, group_sizes, hold, bias, weights)
    batch = op.Shape(input, start=1, end=2)
    zeros = _zeros(op.Concat(_ints([1]), batch, _ints([config.hidden_size]), axis=0), input)
    count = len(weights) // config.directions
    clock = op.Cast(clock, to=ir.DataType.INT64)
    length = op.Squeeze(op.Shape(input, start=0, end=1))
    results = []
    for direction in range(config.directions):
        h, c = (zeros if state is None else _pick(state, [direction], 0) for state in (h0, c0))
        own = weights[direction * count : (direction + 1) * count]
        # The number of steps before the first firing, up to whole periods.
        lead = op.Add(clock, length) if direction else op.Sub(_int(-1), clock)
        lead = op.Sub(length, _int(1)) if align_end else lead
        results.append(_cascade(config, own, input, h, c, lead, reverse=direction == 1))
    outputs, h_n, c_n = zip(*results, strict=True)
    no_reserve = _zeros(_ints([0]), input)
    final_c = op.Concat(*c_n, axis=0) if cell == "lstm" else _zeros(_ints([0]), input)
    return op.Concat(*outputs, axis=2), op.Concat(*h_n, axis=0), final_c, no_reserve


def _cascade(
    config: LayerConfig,
    weights: Sequence[Value],
    x: Value,
    h0: Value,
    c0: Value,
    lead: Value,
    reverse: bool,
) -> tuple[Value, Value, Value]:
    length = op.Squeeze(op.Shape(x, start=0, end=1))
    x = _flip(x) if reverse else x
    slower: list[_Firings] = []
    c_n = []
    for period, units in _units_by_period(config).items():
        first = op.Mod(lead, _int(period))
        # Runtimes dislike empty sequences, so a band that never fires runs one ignored step.
        start = op.Min(first, op.Sub(length, _int(1)))
        active = op.Range(start, length, _int(period))
        own_x = x if period == 1 else op.Gather(x, active)
        inputs = op.Concat(own_x, *(_seen_at(s, active, config.hold) for s in slower), axis=2)
        parameters = _parameters(config, weights, units, [u for s in slower for u in s.units])
        h, c = _pick(h0, units, 2), _pick(c0, units, 2)
        zeros = _zeros(op.Shape(h), h)

        if config.hold or period == 1:
            fired, last_c = _recur(config, parameters, inputs, h, c)
            c_n.append(op.Where(op.Less(first, length), last_c, c))
        else:
            # No firing follows another, so together they are one step of a large batch.
            after_first_step = op.Min(active, _int(1))
            before = [op.Gather(op.Concat(s, zeros, axis=0), after_first_step) for s in (h, c)]
            flat = [op.Unsqueeze(op.Flatten(v, axis=2), _ints([0])) for v in (inputs, *before)]
            fired, cs = (
                op.Reshape(v, op.Shape(before[0])) for v in _recur(config, parameters, *flat)
            )
            c_n.append(op.Where(_just_fired(period, first, length), _pick(cs, [-1], 0), zeros))
        slower.append(_Firings(period, first, units, op.Concat(h, fired, zeros, axis=0)))

    after_each = op.Range(_int(1), op.Add(length, _int(1)), _int(1))
    output = _in_unit_order([_seen_at(s, after_each, config.hold) for s in slower], slower)
    h_n = _pick(output, [-1], 0)
    return _flip(output) if reverse else output, h_n, _in_unit_order(c_n, slower)


def _units_by_period(config: LayerConfig) -> dict[int, list[int]]:
    """The units of each band, slowest first."""
    edges = [0, *accumulate(config.group_sizes)]
    return {
        period: [unit for group in band for unit in range(edges[group], edges[group + 1])]
        for period, band in config.bands.items()
    }


def _parameters(
    config: LayerConfig, weights: Sequence[Value], units: list[int], sources: list[int]
) -> tuple[Value, Value, Value, int]:
    """One band's W, R, B and size. W reads the input and then the slower `sources`."""
    gates = _GATES if config.cell == "lstm" else (0,)
    rows = [gate * config.hidden_size + unit for gate in gates for unit in units]
    w_ih, w_hh, *biases = (op.Unsqueeze(_pick(w, rows, 0), _ints([0])) for w in weights)
    w = op.Concat(w_ih, _pick(w_hh, sources, 2), axis=2) if sources else w_ih
    return w, _pick(w_hh, units, 2), op.Concat(*biases, axis=1) if biases else None, len(units)


def _recur(
    config: LayerConfig,
    parameters: tuple[Value, Value, Value, int],
    inputs: Value,
    h: Value,
    c: Value,
) -> tuple[Value, Value]:
    """Return every `h`, and the last `c` (or, for a cell without one, the last `h`)."""
    w, r, b, size = parameters
    if config.cell == "lstm":
        fired, _, last = op.LSTM(inputs, w, r, b, None, h, c, hidden_size=size)
    else:
        activations = [config.cell.capitalize()]
        fired, last = op.RNN(inputs, w, r, b, None, h, hidden_size=size, activations=activations)
    return op.Squeeze(fired, _ints([1])), last


def _seen_at(source: _Firings, steps: Value, hold: bool) -> Value:
    """The band's `h` as each of `steps` finds it, that is, after the step before."""
    period, first = source.period, source.first
    firings = op.Div(op.Sub(op.Add(steps, _int(period - 1)), first), _int(period))
    if not hold and period > 1:
        alive = op.Or(_just_fired(period, first, steps), op.Equal(steps, _int(0)))
        firings = op.Where(alive, firings, _int(-1))
    return op.Gather(source.history, firings)


def _just_fired(period: int, first: Value, steps: Value) -> Value:
    previous = op.Sub(steps, _int(1))
    return op.Equal(op.Mod(previous, _int(period)), first)


def _in_unit_order(values: Sequence[Value], bands: Sequence[_Firings]) -> Value:
    """Join the bands' values, cut into runs of adjacent units so that each is one copy."""
    runs = []
    for value, band in zip(values, bands, strict=True):
        units = band.units
        starts = [i for i, unit in enumerate(units) if i == 0 or units[i - 1] != unit - 1]
        for start, stop in zip(starts, [*starts[1:], len(units)], strict=True):
            runs.append((units[start], op.Slice(value, _ints([start]), _ints([stop]), _ints([2]))))
    return op.Concat(*(value for _, value in sorted(runs, key=lambda run: run[0])), axis=2)


def _flip(value: Value) -> Value:
    return op.Slice(value, _ints([-1]), _ints([-(2**63)]), _ints([0]), _ints([-1]))


def _pick(value: Value, indices: list[int], axis: int) -> Value:
    return op.Gather(value, _ints(indices), axis=axis)


def _zeros(shape: Value, like: Value) -> Value:
    return op.Expand(op.CastLike(op.Constant(value_float=0.0), like), shape)


def _int(value: int) -> Value:
    return op.Constant(value_int=value)


def _ints(values: list[int]) -> Value:
    return op.Constant(value_ints=values)
