"""Forecasts as tables, their intervals and their scores."""
