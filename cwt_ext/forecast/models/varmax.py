"""VARMAX(p, q), estimated by the two regressions of Hannan and Rissanen.

    y[t] = A1 y[t-1] + ... + Ap y[t-p] + B x[t] + e[t] + M1 e[t-1] + ... + Mq e[t-q]

`y` is the targets, alone or with the past inputs, and `x` is a constant and all that is known
ahead. A long autoregression estimates the shocks `e`; the equation is then linear in the rest.
Maximum likelihood is too slow for a dozen columns, let alone for a search over orders.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.windows import WindowLayout, Windows, spread_out
from cwt_ext.forecast.models.base import Task
from cwt_ext.forecast.models.classical import (
    MOST_VALIDATION_WINDOWS,
    Arrays,
    Choice,
    Classical,
    as_array,
    read_together,
    search,
    up_to,
)
from cwt_ext.forecast.settings import Settings

_MOST_WINDOWS = 16_384
_MOST_REGRESSORS = 360
_WINDOWS_PER_REGRESSOR = 10
_MOST_SHOCKS = 2
_RIDGE = 1e-4  # enough to settle collinear columns, too little to bias the rest


class Varmax(Classical):
    """Validation rows choose p, q and the columns. Later steps are forecast by iteration."""

    module = "statsmodels.regression.linear_model"

    def __init__(self, settings: Settings, layout: WindowLayout) -> None:
        if not layout.horizon:
            raise InputError("varmax needs the target's own past, which horizon 0 hides; use ridge")
        super().__init__(settings, layout)

    def fit(self, task: Task) -> None:
        layout, windows = self.layout, task.windows
        train = spread_out(task.train, _MOST_WINDOWS)
        validation = spread_out(task.validation, MOST_VALIDATION_WINDOWS)
        regressors = min(_MOST_REGRESSORS, len(train) // _WINDOWS_PER_REGRESSOR)

        def best_with(columns: int) -> tuple[float, Choice]:
            longest = max(1, min(layout.window, regressors // columns))
            affordable = regressors // (columns + layout.known)
            long_order = max(1, min(affordable, layout.window - _MOST_SHOCKS))
            long = self._autoregress(windows, train, columns, long_order)

            @functools.cache
            def error(p: int, q: int) -> float:
                choice = {"columns": columns, "long_order": long_order, "p": p, "q": q}
                arrays = self._estimate(choice, windows, train, long)
                forecasts = [self._iterate(choice, arrays, windows, c) for c in chunks]
                errors = np.where(np.isnan(actual), 0, np.concatenate(forecasts) - actual)
                return float(np.nan_to_num(np.square(errors).sum(), nan=np.inf))

            orders = {
                "p": up_to(longest, 2, 1, 3, 5, 8, 13, 26, 50, longest),
                "q": up_to(layout.window - long_order, *range(_MOST_SHOCKS + 1)),
            }
            best = search(orders, lambda order: error(**order))
            return error(**best), {"columns": columns, "long_order": long_order, **best}

        chunks, actual = list(windows.chunks(validation)), as_array(windows.actual(validation))
        with np.errstate(over="ignore", invalid="ignore"):  # an explosive candidate just loses
            tried = [best_with(count) for count in sorted({layout.own, layout.own + layout.past})]
        self.choice = min(tried, key=lambda pair: pair[0])[1]
        self.update(task)

    def update(self, task: Task) -> None:
        choice, train = self.choice, spread_out(task.train, _MOST_WINDOWS)
        long = self._autoregress(task.windows, train, choice["columns"], choice["long_order"])
        self.arrays = self._estimate(choice, task.windows, train, long)

    def forecast(self, windows: Windows, origins: Tensor) -> Tensor:
        forecast = self._iterate(self.choice, self.arrays, windows, origins)
        return torch.from_numpy(forecast).to(windows.inputs)

    def _autoregress(
        self, windows: Windows, origins: Tensor, columns: int, order: int
    ) -> np.ndarray:
        design = _lagged(windows, origins, self._long_channels(columns), order)
        return self._regress(windows, origins, columns, design)

    def _long_channels(self, columns: int) -> list[int]:
        """Earlier values of x are needed to tell earlier shocks; the calendar's follow from now."""
        layout = self.layout
        return [*range(columns), *range(layout.own + layout.past, layout.readings)]

    def _estimate(
        self, choice: Choice, windows: Windows, origins: Tensor, long: np.ndarray
    ) -> Arrays:
        columns = choice["columns"]
        lags = _lagged(windows, origins, list(range(columns)), choice["p"])
        shocks = [self._shocks(choice, long, windows, c) for c in windows.chunks(origins)]
        design = np.hstack([lags, np.concatenate(shocks)])
        return {"long": long, "weights": self._regress(windows, origins, columns, design)}

    def _regress(
        self, windows: Windows, origins: Tensor, columns: int, design: np.ndarray
    ) -> np.ndarray:
        """The weights that give the row after each origin, leaving out unread targets."""
        others = windows.inputs[origins + 1, self.layout.own : columns]
        wanted = as_array(torch.cat([windows.targets[origins + 1], others], dim=1))

        width = design.shape[1]
        weights = np.zeros((width, columns))
        for rows, outputs in read_together(wanted):
            left = np.vstack([design[rows], _RIDGE * np.eye(width)])
            right = np.vstack([wanted[rows][:, outputs], np.zeros((width, len(outputs)))])
            fitted = self.library().OLS(right, left, hasconst=True).fit(method="qr")
            weights[:, outputs] = fitted.params.reshape(width, -1)
        return weights

    def _shocks(
        self, choice: Choice, long: np.ndarray, windows: Windows, origins: Tensor
    ) -> np.ndarray:
        """What the long autoregression missed in the last q rows: (origins, q × columns)."""
        layout, order = self.layout, choice["long_order"]
        first_known = layout.own + layout.past
        rows = _rows(windows.gather(origins).past[-order - choice["q"] :])
        y, x = rows[..., : choice["columns"]], rows[..., first_known : first_known + layout.ahead]
        lagged = rows[..., self._long_channels(choice["columns"])]
        shocks = [
            y[:, t] - _design(lagged[:, t - order : t], x[:, t]) @ long
            for t in range(order, rows.shape[1])
        ]
        return np.hstack([np.zeros((len(origins), 0)), *shocks])

    def _iterate(
        self, choice: Choice, arrays: Arrays, windows: Windows, origins: Tensor
    ) -> np.ndarray:
        past, ahead = windows.gather(origins)
        columns = choice["columns"]
        y = _rows(past[-choice["p"] :, :, :columns])
        shocks = self._shocks(choice, arrays["long"], windows, origins)
        forecast = []
        for x in as_array(ahead.transpose(0, 1)):
            row = np.hstack([_design(y, x), shocks]) @ arrays["weights"]
            forecast.append(row[:, : self.layout.targets])
            y = np.concatenate([y[:, 1:], row[:, None]], axis=1)
            shocks = np.hstack([shocks, np.zeros_like(row)])[:, columns:]
        return np.stack(forecast, axis=1)


def _lagged(windows: Windows, origins: Tensor, channels: list[int], order: int) -> np.ndarray:
    batches = map(windows.gather, windows.chunks(origins))
    return np.concatenate(
        [_design(_rows(past[-order:, :, channels]), as_array(x[:, 0])) for past, x in batches]
    )


def _rows(past: Tensor) -> np.ndarray:
    """From (rows, origins, columns) to (origins, rows, columns)."""
    return as_array(past.transpose(0, 1).contiguous())


def _design(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.hstack([y.reshape(len(y), -1), x, np.ones((len(y), 1))])
