"""From a logger's file, or any data frame, to a table on a regular time grid."""

from cwt_ext.errors import InputError
from cwt_ext.tables.io.export import write_csv
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.steps import Grid, local_time
from cwt_ext.tables.summary import column_kind
from cwt_ext.tables.table import Source, Table, as_table, read_table

__all__ = [
    "Grid",
    "InputError",
    "Source",
    "Spec",
    "Table",
    "as_table",
    "column_kind",
    "local_time",
    "read_table",
    "write_csv",
]
