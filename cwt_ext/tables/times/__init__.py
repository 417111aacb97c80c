"""Columns to the time of each row."""
