"""Ridge, support vector and boosted tree regressions on a flattened window.

Each step of each target gets its own regression. Validation rows choose the learner's settings,
how many rows of the window it sees, and whether it sees levels or changes since the origin.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cwt_ext.forecast.data.windows import Windows, spread_out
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

_MOST_LAG_FEATURES = 640
_MOST_KNOWN_FEATURES = 256
_FEWEST_WINDOWS = 1_000


class Examples(NamedTuple):
    features: np.ndarray  # (origins, features)
    wanted: np.ndarray  # (origins, outputs), NaN where there is no reading


class Regression(Classical):
    """A subclass is a learner on standardised examples."""

    options: ClassVar[dict[str, Sequence[Any]]]  # the likeliest value first
    # Windows, and windows × outputs, that keep the search and the last fit to minutes at worst.
    most_searched: ClassVar[tuple[int, int]]
    most_learnt: ClassVar[tuple[int, int]]

    @abstractmethod
    def learn(self, choice: Choice, train: Examples, validation: Examples | None) -> Arrays:
        """Without `validation` it is an update, which may read the earlier `self.arrays`."""

    @abstractmethod
    def apply(self, choice: Choice, arrays: Arrays, features: np.ndarray) -> np.ndarray:
        """(origins, outputs)."""

    def fit(self, task: Task) -> None:
        layout, windows = self.layout, task.windows
        validation = spread_out(task.validation, MOST_VALIDATION_WINDOWS)
        most_windows, most_values = self.most_searched
        train = spread_out(task.train, most_windows)
        outputs = _spread_outputs(windows, validation, most_values // most_windows)

        def error(choice: Choice) -> float:
            checked = self._examples(choice, windows, validation, outputs)
            arrays = self._learn(choice, self._examples(choice, windows, train, outputs), checked)
            errors = self._apply(choice, arrays, checked.features) - checked.wanted
            return float(np.nansum(errors**2))

        def lags(columns: int, *counts: int) -> list[int]:
            return up_to(min(layout.window, _MOST_LAG_FEATURES // max(1, columns)), *counts)

        others = layout.readings - layout.own
        views: dict[str, Sequence[Any]] = {
            "changes": (True, False),
            "target_lags": lags(layout.own, 26, 3, 8, layout.window) if layout.own else [0],
            "other_lags": lags(others, 2, layout.window, 8, 0 if layout.own else 1)
            if others
            else [0],
        }
        self.choice = search(views | self.options, error)
        self._learn_all(task, self._examples(self.choice, windows, validation))

    def update(self, task: Task) -> None:
        self._learn_all(task, None)

    def forecast(self, windows: Windows, origins: Tensor) -> Tensor:
        features, start = self._features(self.choice, windows, origins)
        moves = torch.from_numpy(self._apply(self.choice, self.arrays, as_array(features)))
        return start + moves.view(len(origins), self.layout.steps, -1).to(start)

    def _learn_all(self, task: Task, validation: Examples | None) -> None:
        most_windows, most_values = self.most_learnt
        affordable = most_values // (self.layout.steps * self.layout.targets)
        origins = spread_out(task.train, min(most_windows, max(_FEWEST_WINDOWS, affordable)))
        train = self._examples(self.choice, task.windows, origins)
        self.arrays = self._learn(self.choice, train, validation)
        self.choice["windows"] = len(origins)

    def _learn(self, choice: Choice, train: Examples, validation: Examples | None) -> Arrays:
        centre, scale = _moments(train.features)
        offset, unit = _moments(train.wanted)

        def standardised(examples: Examples) -> Examples:
            return Examples((examples.features - centre) / scale, (examples.wanted - offset) / unit)

        learnt = self.learn(choice, standardised(train), validation and standardised(validation))
        return learnt | {"centre": centre, "scale": scale, "offset": offset, "unit": unit}

    def _apply(self, choice: Choice, arrays: Arrays, features: np.ndarray) -> np.ndarray:
        standardised = (features - arrays["centre"]) / arrays["scale"]
        return arrays["offset"] + arrays["unit"] * self.apply(choice, arrays, standardised)

    def _examples(
        self, choice: Choice, windows: Windows, origins: Tensor, outputs: Any = slice(None)
    ) -> Examples:
        pieces = []
        for chunk in windows.chunks(origins):
            features, start = self._features(choice, windows, chunk)
            pieces.append((features, (windows.actual(chunk) - start).flatten(1)[:, outputs]))
        return Examples(*(as_array(torch.cat(piece)) for piece in zip(*pieces, strict=True)))

    def _features(self, choice: Choice, windows: Windows, origins: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and the values from which the forecast moves: (origins, 1, targets)."""
        layout = self.layout
        past, ahead = windows.gather(origins)
        own, others = past[..., : layout.own], past[..., layout.own : layout.readings]
        stride = 1 + layout.steps * layout.known // _MOST_KNOWN_FEATURES
        features = [ahead[:, ::stride, : layout.known], ahead[:, 0, layout.known :]]
        for rows, lags in ((own, choice["target_lags"]), (others, choice["other_lags"])):
            rows = rows[layout.window - lags :]
            if choice["changes"]:
                rows = torch.cat([rows[:-1] - rows[-1:], rows[-1:]])
            features.append(rows.transpose(0, 1))
        start = past.new_zeros(len(origins), 1, layout.targets)
        if choice["changes"] and layout.own:
            start = own[-1, :, None]
        return torch.cat([values.flatten(1) for values in features], dim=1), start


class Ridge(Regression):
    """scikit-learn's ridge regression."""

    module = "sklearn.linear_model"
    options: ClassVar = {"penalty": (1e-3, 1e-10, 1e-7, 1e-5, 1e-2, 1e-1, 1.0, 10.0)}
    most_searched = (8_192, 32 * 8_192)
    most_learnt = (32_768, 32_000_000)

    def learn(self, choice: Choice, train: Examples, validation: Examples | None) -> Arrays:
        weights = np.zeros((train.features.shape[1], train.wanted.shape[1]))
        bias = np.zeros(train.wanted.shape[1])
        for rows, outputs in read_together(train.wanted):
            ridge = self.library().Ridge(alpha=choice["penalty"] * rows.sum())
            ridge.fit(train.features[rows], train.wanted[rows][:, outputs])
            weights[:, outputs] = ridge.coef_.reshape(len(outputs), -1).T
            bias[outputs] = ridge.intercept_
        return {"weights": weights, "bias": bias}

    def apply(self, choice: Choice, arrays: Arrays, features: np.ndarray) -> np.ndarray:
        return features @ arrays["weights"] + arrays["bias"]


class SupportVectors(Regression):
    """scikit-learn's SVR with a Gaussian kernel, which all outputs share."""

    module = "sklearn.svm"
    options: ClassVar = {"gamma": (0.2, 0.03, 1.0), "C": (3.0, 0.5, 20.0), "epsilon": (0.1, 0.01)}
    most_searched = (2_000, 3 * 2_000)
    most_learnt = (6_000, 100_000)

    def learn(self, choice: Choice, train: Examples, validation: Examples | None) -> Arrays:
        kernel = _gaussian(train.features, train.features, choice["gamma"])
        weights, bias = np.zeros(train.wanted.shape), np.zeros(train.wanted.shape[1])
        svr = self.library().SVR(kernel="precomputed", C=choice["C"], epsilon=choice["epsilon"])
        for read, outputs in read_together(train.wanted):
            rows = np.flatnonzero(read)
            among_read = kernel if read.all() else kernel[np.ix_(rows, rows)]
            for output in outputs:
                svr.fit(among_read, train.wanted[rows, output])
                weights[rows[svr.support_], output] = svr.dual_coef_[0]
                bias[output] = svr.intercept_[0]
        support = weights.any(axis=1)
        return {"support": train.features[support], "weights": weights[support], "bias": bias}

    def apply(self, choice: Choice, arrays: Arrays, features: np.ndarray) -> np.ndarray:
        kernel = _gaussian(features, arrays["support"], choice["gamma"])
        return kernel @ arrays["weights"] + arrays["bias"]


class BoostedTrees(Regression):
    """XGBoost. Validation rows stop each output's boosting; trees are saved in its own format."""

    module = "xgboost"
    options: ClassVar = {"max_depth": (4, 2, 6)}
    most_searched = (3_000, 2 * 3_000)
    most_learnt = (32_768, 1_000_000)

    def learn(self, choice: Choice, train: Examples, validation: Examples | None) -> Arrays:
        xgboost = self.library()
        parameters = {
            "max_depth": choice["max_depth"],
            "eta": 0.1,
            "min_child_weight": 8,
            "subsample": 0.8,
            "colsample_bytree": 0.6,
            "max_bin": 64,
            "base_score": 0.0,
            "seed": self.settings.seed,
            "nthread": torch.get_num_threads(),
            "verbosity": 0,
        }
        matrix = xgboost.DMatrix(train.features, nthread=parameters["nthread"])
        checked = validation and xgboost.DMatrix(validation.features)
        arrays = {"rounds": np.ones(train.wanted.shape[1], int)}
        for output, wanted in enumerate(train.wanted.T):
            _label(matrix, wanted)
            if validation:
                _label(checked, validation.wanted[:, output])
                stopping = {"evals": [(checked, "validation")], "early_stopping_rounds": 20}
                trees = xgboost.train(parameters, matrix, 600, verbose_eval=False, **stopping)
                trees = trees[: trees.best_iteration + 1]
            else:
                trees = xgboost.train(parameters, matrix, int(self.arrays["rounds"][output]))
            arrays["rounds"][output] = trees.num_boosted_rounds()
            arrays[f"trees.{output}"] = np.frombuffer(trees.save_raw("ubj"), np.uint8)
        return arrays

    def apply(self, choice: Choice, arrays: Arrays, features: np.ndarray) -> np.ndarray:
        def predict(output: int) -> np.ndarray:
            saved = bytearray(arrays[f"trees.{output}"])
            threads = {"nthread": torch.get_num_threads()}
            return self.library().Booster(threads, model_file=saved).inplace_predict(features)

        return np.stack([predict(output) for output in range(len(arrays["rounds"]))], axis=1)


def _spread_outputs(windows: Windows, validation: Tensor, limit: int) -> Tensor:
    """At most `limit` of the outputs that validation rows can judge, from first to last."""
    read = windows.actual(validation).flatten(1).isfinite().any(dim=0).nonzero()[:, 0]
    return read[np.linspace(0, len(read) - 1, min(limit, len(read))).round().astype(int).tolist()]


def _moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    masked = np.ma.masked_invalid(values) if np.isnan(values).any() else values
    centre, scale = (np.ma.filled(moment, 0.0) for moment in (masked.mean(0), masked.std(0)))
    return centre, np.where(scale > 1e-7, scale, 1.0)


def _gaussian(left: np.ndarray, right: np.ndarray, gamma: float) -> np.ndarray:
    """exp(-gamma × the mean squared difference), in place, since it can be 300 MB."""
    kernel = left @ right.T
    kernel -= (left**2).sum(axis=1, keepdims=True) / 2
    kernel -= (right**2).sum(axis=1) / 2
    kernel *= 2 * gamma / left.shape[1]
    return np.exp(kernel, out=kernel)


def _label(matrix: Any, wanted: np.ndarray) -> None:
    """A row without a reading has no weight."""
    matrix.set_label(np.nan_to_num(wanted))
    matrix.set_weight(np.isfinite(wanted).astype(float))
