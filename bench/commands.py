"""Time each command and call of the forecaster on simulated files of 20 columns.

    python bench/commands.py --rows 1000 10000 100000 1000000
    python bench/commands.py --reading --rows 1000 100000 1000000

A command runs in a new process with default settings, so its time includes the imports.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

COLUMNS = 20


def write(path: Path, rows: int, columns: int = COLUMNS) -> None:
    """Minute readings with a daily cycle. `x0` follows two of the others, a little later."""
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    import pyarrow.csv

    values = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, columns))).ewm(9).mean()
    values[0] += np.sin(np.arange(rows) * np.pi / 720) + np.roll(values[1] * values[2], 3) * 10
    frame = (100 + 30 * values).round(3).add_prefix("x")
    frame.insert(0, "time", pd.date_range("2020", periods=rows, freq="min", unit="s"))
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame), path)


def time_command(*arguments: str | Path) -> None:
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "cwt_ext.cli", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as command:
        log = "".join(command.stdout or ())
        _, status, usage = os.wait4(command.pid, 0)
    if status:
        sys.exit(log)
    seconds, peak = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
    print(f"  cwt {arguments[0]}: {seconds:.2f} s, peak memory {peak:.2f} GB", flush=True)


def show(name: str, call: Callable[[], object], repeats: int = 3) -> None:
    seconds = statistics.median(timeit.repeat(call, number=1, repeat=repeats))
    print(f"  {name}: {1000 * seconds:,.1f} ms", flush=True)


def time_reading(path: Path) -> None:
    """Beside readers that are told the layout, and that neither check nor repair."""
    import pandas as pd
    import pyarrow.csv

    from cwt_ext.tables import read_table

    show("read_table", lambda: read_table(path))
    show("pandas.read_csv", lambda: pd.read_csv(path, index_col=0, parse_dates=True))
    show("pyarrow.csv.read_csv", lambda: pyarrow.csv.read_csv(path).to_pandas())
    path.write_bytes(path.read_bytes().translate(bytes.maketrans(b",.", b";,")))
    show("read_table, decimal commas", lambda: read_table(path))


def time_calls(path: Path, folder: Path) -> None:
    from cwt_ext.forecast import Forecaster, read_table

    table, model = read_table(path), Forecaster(epochs=1)
    show("read_table", lambda: read_table(path))
    show("Forecaster.fit, one epoch", lambda: model.fit(table, "x0"), repeats=1)
    show("backtest", lambda: model.backtest(table), repeats=1)
    show("Forecaster.load", lambda: Forecaster.load(folder))
    recent = table.tail(model.describe()["window"])
    show("predict, from one window", lambda: model.predict(recent), repeats=100)
    show("predict, from the whole table", lambda: model.predict(table))


def in_new_process(work: Callable[..., None], *arguments: object) -> None:
    """This process stays small, because a child's peak memory starts at its parent's."""
    process = multiprocessing.get_context("spawn").Process(target=work, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(process.exitcode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000, 100_000, 1_000_000])
    parser.add_argument("--reading", action="store_true", help="the reader alone, on 10 columns")
    options = parser.parse_args()
    time_command("--help")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            path, folder = Path(scratch) / "log.csv", Path(scratch) / "run"
            in_new_process(write, path, rows, 10 if options.reading else COLUMNS)
            print(f"{rows:,} rows, {path.stat().st_size / 1e6:.1f} MB", flush=True)
            time_command("inspect", path)
            if options.reading:
                in_new_process(time_reading, path)
                continue
            time_command("fit", path, "--target", "x0", "--out", folder, "--no-update")
            for command in ("forecast", "score", "explain", "update"):
                time_command(command, folder, path)
            in_new_process(time_calls, path, folder)


if __name__ == "__main__":
    main()
