"""The `cwt` command. Each command imports what it needs when it runs, so `--help` is quick."""

import atexit
import gc
import io
import sys

from cwt_ext.cli.attention import attention
from cwt_ext.cli.compare import compare
from cwt_ext.cli.explain import explain
from cwt_ext.cli.fit import demo, fit
from cwt_ext.cli.forecast import forecast
from cwt_ext.cli.info import info
from cwt_ext.cli.inspect import inspect
from cwt_ext.cli.root import app
from cwt_ext.cli.score import score
from cwt_ext.cli.sweep import sweep
from cwt_ext.cli.update import update
from cwt_ext.cli.wording import for_terminal
from cwt_ext.errors import InputError

for command in (
    demo,
    info,
    inspect,
    fit,
    forecast,
    score,
    update,
    explain,
    compare,
    sweep,
    attention,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A mistake that the user can mend ends in one line, not a traceback."""
    # Collecting among torch's objects, as it loads and at exit, is a third of a short command.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that it cannot show is no error
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="cwt")
    except (InputError, OSError) as error:
        print("error:", for_terminal(error), file=sys.stderr)
        sys.exit(1)
