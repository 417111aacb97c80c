"""One numeric column of a table, with how old and how still each of its values is."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cwt_ext.forecast.data.rows import last_marked


@dataclass(frozen=True)
class Trace:
    readings: np.ndarray  # in the table's units, NaN where missing
    values: np.ndarray  # scaled and filled from the past, as a model reads them
    zero: np.ndarray  # for each row, what a reading of 0 is when scaled
    start: np.ndarray  # for each row, the first row of its series
    is_open: np.ndarray  # False at the times of day and week that never have a reading

    @cached_property
    def present(self) -> np.ndarray:
        return ~np.isnan(self.readings)

    @cached_property
    def last_read(self) -> np.ndarray:
        return last_marked(self.present)

    @cached_property
    def before(self) -> np.ndarray:
        """The row before each; a series' first row stands for itself."""
        return np.maximum(np.arange(len(self.start)) - 1, self.start)

    @cached_property
    def run_start(self) -> np.ndarray:
        """The row since which the value has stood still."""
        filled = self.readings[self.last_read]
        return np.maximum(last_marked(filled != filled[self.before]), self.start)

    @cached_property
    def run(self) -> np.ndarray:
        """How many readings in a row have had the same value."""
        count = np.cumsum(self.present)
        return count - count[self.run_start] + 1

    @cached_property
    def missed(self) -> np.ndarray:
        """How many open rows have passed since the last reading; infinite before the first."""
        clock = np.cumsum(self.is_open)
        return np.where(self.last_read >= self.start, clock - clock[self.last_read], np.inf)

    def age(self, since: np.ndarray) -> np.ndarray:
        """The rows that have passed since these; infinite where the series has none."""
        return np.where(since >= self.start, np.arange(len(since)) - since, np.inf)
