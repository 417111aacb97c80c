"""From a table to scaled windows: roles, the split, the calendar and the training cutoff."""
