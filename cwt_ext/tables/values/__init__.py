"""Columns of text to readings."""
