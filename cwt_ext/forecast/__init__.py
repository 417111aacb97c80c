"""Forecasts from a table, with intervals and an honest back-test."""

from cwt_ext.errors import ForecastWarning, InputError
from cwt_ext.forecast.data.simulated import simulate_grate_cooler
from cwt_ext.forecast.evaluation.scores import score
from cwt_ext.forecast.forecaster import Forecaster
from cwt_ext.forecast.settings import Settings
from cwt_ext.forecast.training.run import training_run
from cwt_ext.tables import read_table

__all__ = [
    "ForecastWarning",
    "Forecaster",
    "InputError",
    "Settings",
    "read_table",
    "score",
    "simulate_grate_cooler",
    "training_run",
]
