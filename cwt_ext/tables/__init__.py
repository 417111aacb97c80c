"""From a logger's file, or any data frame, to a table on a regular time grid."""

from cwt_ext.errors import InputError
from cwt_ext.tables.export import write_csv
from cwt_ext.tables.grid import Grid, local_time
from cwt_ext.tables.summary import column_kind
from cwt_ext.tables.table import Table, as_table, digest, read_table

__all__ = [
    "Grid",
    "InputError",
    "Table",
    "as_table",
    "column_kind",
    "digest",
    "local_time",
    "read_table",
    "write_csv",
]
