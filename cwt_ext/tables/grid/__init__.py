"""Rows to series, and to their places on a regular grid."""
