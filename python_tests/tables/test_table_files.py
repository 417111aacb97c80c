"""One clean table, saved in the ways people save it, reads the same."""

import bz2
import datetime as dt
import gzip
import io
import lzma
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from cwt_ext.tables import InputError, as_table, read_table

TIMES = pd.date_range("2024-03-13", periods=48, freq="h", unit="us", name="time")
FLOW = 1234.5 + 7.25 * np.arange(48)
TEMP = -3.5 + (np.arange(48) * 37 % 11) / 2
CLEAN = pd.DataFrame({"flow": FLOW, "temp": TEMP}, TIMES)
HEADER, *ROWS = CLEAN.to_csv().splitlines()
TEXT = CLEAN.to_csv()


def lines(*parts):
    return "\n".join(parts) + "\n"


def spelled(number, separator=";"):
    return CLEAN.map(number).to_csv(sep=separator)


def assert_clean(frame):
    pd.testing.assert_frame_equal(frame, CLEAN, check_freq=False)


SAVED = {
    "plain": TEXT,
    "semicolons": TEXT.replace(",", ";"),
    "tabs": TEXT.replace(",", "\t"),
    "bars": TEXT.replace(",", "|"),
    "padded": TEXT.replace(",", " , "),
    "aligned with spaces": TEXT.replace(",", "   "),
    "spaces and decimal commas": TEXT.replace(",", " ").replace(".", ","),
    "decimal commas": CLEAN.to_csv(sep=";", decimal=","),
    "quoted decimal commas": CLEAN.to_csv(decimal=","),
    "all quoted": CLEAN.to_csv(quoting=1),
    "quoted after spaces": CLEAN.to_csv(quoting=1).replace(",", ", "),
    "thousands": spelled("{:,.2f}".format, ","),
    "thousands points": spelled(lambda x: f"{x:_.2f}".replace(".", ",").replace("_", ".")),
    "thousands spaces": spelled(lambda x: f"{x:_.2f}".replace(".", ",").replace("_", "\xa0")),
    "typographic minus": spelled(lambda x: str(x).replace("-", "−")),
    "bracketed negatives": spelled(lambda x: f"({-x})" if x < 0 else x),
    "trailing minus": spelled(lambda x: f"{-x}-" if x < 0 else x),
    "units in cells": spelled("{} kW".format),
    "per cent": spelled("{}%".format),
    "padded signs": spelled("{:=+9.2f}".format),
    "fortran": spelled(lambda x: f"{x:.6E}".replace("E", "D")),
    "logger's own events": lines("tag," + HEADER, *(f"T1,{row}" for row in ROWS))
    + "$RT_OFF$,2024-03-14 23:00:00,0,0\n",
    "exponents": spelled("{:.6E}".format),
    "windows": TEXT.replace("\n", "\r\n"),
    "old mac": TEXT.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + TEXT,
    "sep line": "sep=;\n" + TEXT.replace(",", ";"),
    "title": lines("Kiln 2, daily export", "", HEADER, *ROWS),
    "title with a stray quote": lines('"12 inch pipe', HEADER, *ROWS),
    "dated title": lines("2024-03-20,,", HEADER, *ROWS),
    "details": lines("Site,Plant A,", "Interval,60,min", "Start,2024-03-13,", HEADER, *ROWS),
    "long preamble": lines(*(f"# setting {n}: {n}" for n in range(150)), HEADER, *ROWS),
    "commented header": "# " + TEXT,
    "units": lines(HEADER, "yyyy-mm-dd,m3/h,°C", *ROWS),
    "units and statistics": lines("TOA5,st,CR1000,12", HEADER, "TS,l/s,Deg C", ",Avg,Smp", *ROWS),
    "groups": lines(",Kiln,Kiln", HEADER, *ROWS),
    "empty rows": lines(HEADER, *ROWS[:5], ",,", "", "  ", *ROWS[5:], ",,", ",,"),
    "empty columns": lines(*(f",{row},," for row in (HEADER, *ROWS))),
    "separator after rows only": lines(HEADER, *(row + "," for row in ROWS)),
    "totals": lines(HEADER, *ROWS, "Total,1,2", "Average,3,4", "Printed by the logger"),
    "unlabelled totals": lines(HEADER, *ROWS, ",1,2"),
    "comment": lines(HEADER, ROWS[0], "# sensor 2 cleaned", *ROWS[1:]),
    "joined exports": lines(HEADER, *ROWS[:30], HEADER, *ROWS[10:]),
    "newest first": lines(HEADER, *ROWS[::-1]),
    "row names": lines(HEADER, *(f'"{n}",{row}' for n, row in enumerate(ROWS))),
    "zeros after a power cut": TEXT + "\0" * 300,
    "cut inside a quote": TEXT + '2024-03-15 00:00:00,1582.5,"1',
    "some rows longer": lines(HEADER, *(row + "," * (n % 7 == 3) for n, row in enumerate(ROWS))),
    "spaces and totals": lines(HEADER, *ROWS, "Total,1,2").replace(",", "  "),
    "time last": CLEAN.assign(time=TIMES).to_csv(index=False),
}


@pytest.mark.parametrize("way", SAVED)
def test_text(read, way):
    frame = read(SAVED[way])
    assert_clean(frame.iloc[:, 1:] if way in ("row names", "logger's own events") else frame)


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("utf-8", "二次风温 °C"),
        ("utf-8", "Preis €"),
        ("cp1252", "Temp °C"),
        ("utf-16-le", "Temp °C"),
        ("utf-8-sig", "Füllstand"),
        ("utf-16", "二次风温"),
        ("cp1252", "Füllstand [m³] °C"),
        ("cp1252", "Außentemperatur"),
        ("gbk", "二次风温度"),
        ("gbk", "温度"),
        ("utf-16-be", "temp"),
    ],
)
def test_encodings(read, encoding, name):
    frame = read(TEXT.replace("temp", name).encode(encoding))
    assert_clean(frame.rename(columns={name: "temp"}))


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("utf-8", "故障"), ("utf-8", "Größe"), ("utf-8", "°C"), ("cp1252", "Störung")],
)
def test_the_only_word_that_shows_the_encoding_comes_late(read, encoding, word):
    text = "x,state\n" + "1034.5,run\n" * 120_000 + f"2,{word}\n"
    frame = read(text.encode(encoding))
    assert frame["state"].value_counts().to_dict() == {"run": 120_000, word: 1}


def test_a_separator_inside_quotes_is_not_one(read):
    span = CLEAN.index.strftime("%Y-%m-%d %H:00 - %Y-%m-%d %H:59")
    frame = read(CLEAN.assign(area="BZN|DE")[["area", "flow"]].set_axis(span).to_csv(quoting=1))
    assert frame.to_dict("list") == {"area": ["BZN|DE"] * 48, "flow": FLOW.tolist()}


def test_encoding_can_be_named(read):
    data = TEXT.replace("temp", "температура").encode("cp1251")
    assert list(read(data, encoding="cp1251")) == ["flow", "температура"]
    for wrong in ("utf-8", "klingon", "hex"):
        with pytest.raises(InputError, match="`encoding`"):
            read(data, encoding=wrong)


def zipped(data, beside=()):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in beside:
            archive.writestr(name, b"")
        archive.writestr("log.csv", data)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("ZIP", zipped)],
)
def test_packed(read, suffix, pack):
    data = pack(TEXT.encode())
    assert_clean(read(data, f"log.csv.{suffix}"))
    with pytest.raises(InputError, match="Cannot read"):
        read(data[:-30], f"log.csv.{suffix}")


def test_a_zip_holds_one_file_besides_what_finder_adds(read):
    added = ["logs/", "logs/.DS_Store", "__MACOSX/", "__MACOSX/._log.csv"]
    assert_clean(read(zipped(TEXT, added), "log.zip"))
    with pytest.raises(InputError, match="2 files"):
        read(zipped(TEXT, [*added, "other.csv"]), "log.zip")


def test_parquet_keeps_a_table_and_its_notes(read):
    first = read(SAVED["newest first"])
    again = read(first.to_parquet(), "log.parquet")
    assert_clean(again)
    assert "Sorted the rows by time." in as_table(again).notes
    ((key, saved),) = first.attrs.items()
    for damaged in (saved[:-5], 7, saved.replace('"na": []', '"na": 1')):
        first.attrs[key] = damaged
        with pytest.raises(InputError, match="attrs are damaged"):
            read(first.to_parquet(), "log.parquet")


def test_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this export"])
    book.create_sheet("Details").append(["Meter", 1234])
    sheet = book.create_sheet("Data")
    for row in (["Kiln 2"], [], ["Date", "Time", "flow", "temp"]):
        sheet.append(row)
    for time, flow, temp in CLEAN.itertuples():
        sheet.append([time.date(), dt.time(time.hour), flow, temp])
    sheet.append(["Total", None, 1, 2])
    other = book.create_sheet("Other")
    for row in (["x"], [1], [3]):
        other.append(row)
    book.save(path := tmp_path / "log.xlsx")

    assert_clean(read_table(path))
    assert read_table(path, sheet="Other")["x"].tolist() == [1, 3]
    with pytest.raises(InputError, match=r"no sheet 'Nope'.*'Data'"):
        read_table(path, sheet="Nope")
    sheet["XFD1048576"] = "stray"
    book.save(path)
    with pytest.raises(InputError, match="1,048,576 rows and 16,384 columns"):
        read_table(path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,2\n3,5\n", {"column_1": [1, 3], "column_2": [2, 5]}),
        ("\n  1.5e-1  -2\n  3  4\n", {"column_1": [0.15, 3], "column_2": [-2, 4]}),
        ("temp\n1,5\n2,25\n3\n", {"temp": [1.5, 2.25, 3]}),
        ('x\n1\n""\n3\n', {"x": [1, np.nan, 3]}),
        ("0,1,2\n5,6,7\n8,9,3\n", {"0": [5, 8], "1": [6, 9], "2": [7, 3]}),
        (",0,1\n0,5,6\n1,8,9\n", {"column_1": [0, 1], "0": [5, 8], "1": [6, 9]}),
        (",0\n0,5.5\n1,8.5\n", {"column_1": [0, 1], "0": [5.5, 8.5]}),
        ('a,b\n"1,23,456",1\n"99,000",2\n', {"a": [123456, 99000], "b": [1, 2]}),
        ("a,b\n500K,1\n1.5M,2\n2.5M,3\n", {"a": [0.5, 1.5, 2.5], "b": [1, 2, 3]}),
        ("a,a\n1,2\n3,4\n", {"a": [1, 3], "a.1": [2, 4]}),
        ("a,a.1,a,a\n1,2,3,4\n", {"a": [1], "a.1": [2], "a.1.1": [3], "a.2": [4]}),
        ("A,,B\nx,y,x\n1,2,3\n", {"A x": [1], "y": [2], "B x": [3]}),
        ("a,b\n1,2\n3\n5,6\n", {"a": [1, 3, 5], "b": [2, np.nan, 6]}),
        (
            'a,b\n1,2\n\n3\nnote\n"5\n",6\n7\n8,9\n',
            {"a": [1, 3, 5, 7, 8], "b": [2, np.nan, 6, np.nan, 9]},
        ),
        ("a,b\n1,2\n3,4\nTotal,6\n", {"a": [1, 3], "b": [2, 4]}),
        ("a,b\n1,2\n3,4\n5,1\n2,2\n11,9\n", {"a": [1, 3, 5, 2], "b": [2, 4, 1, 2]}),
        ("a,b\nStop,Stop\n1,2\n3,4\n", {"a": [np.nan, 1, 3], "b": [np.nan, 2, 4]}),
        ("oil temp   fan speed\n1   2\n3   4\n", {"oil temp": [1, 3], "fan speed": [2, 4]}),
        ('"oil\ntemp",b\n1,2\n3,4\n', {"oil temp": [1, 3], "b": [2, 4]}),
        ("a;b\n1,234;0,5\n2,345;1\n", {"a": [1.234, 2.345], "b": [0.5, 1]}),
        ("a;b\n1.234;0,5\n345;1\n", {"a": [1234, 345], "b": [0.5, 1]}),
        ("a\tb\n1.234\t5\n2.345\t1\n", {"a": [1.234, 2.345], "b": [5, 1]}),
    ],
)
def test_rows_are_steps_without_times(read, text, expected):
    frame = read(text)
    np.testing.assert_equal(frame.to_dict("list"), expected)
    assert frame.index.tolist() == list(range(len(frame)))


def test_multiples_of_a_unit_are_brought_to_one(read):
    def power(*cells, **options):
        return read(lines("power,n", *(f"{cell},1" for cell in cells)), **options)

    first = power("950 W", "1.25 kW", "800 W", "5 °C")
    np.testing.assert_equal(first["power"].tolist(), [950, 1250, 800, np.nan])
    later = power("1.5 kW", "2 kW", "990 W", like=as_table(first).settings)
    assert later["power"].tolist() == [1500, 2000, 990]


def test_doubtful_comma_asks(read):
    text = "a;b\n1,234;5\n2,345;1\n"
    with pytest.raises(InputError, match=r"'1,234'.*`decimal"):
        read(text)
    for beside_hundreds in ("1.020;1", "1,020;0,5"):
        with pytest.raises(InputError, match=r"'1.020'.*`decimal"):
            read(f"a;b\n850;5\n970;4\n{beside_hundreds}\n")
    assert read(text, decimal=",")["a"].tolist() == [1.234, 2.345]
    assert read(text, decimal=".")["a"].tolist() == [1234, 2345]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (HEADER, "no rows"),
        (lines(HEADER, *ROWS[:9], ROWS[9] + ",5", *ROWS[10:]), "Line 11 has 4 cells"),
        (TEXT.replace(".", ","), "Line 2 has 5 cells"),
        (lines(HEADER, *ROWS[:9], ROWS[9].replace(",", ',"', 1), *ROWS[10:]), "never closed"),
        (np.random.default_rng(0).bytes(5000), "`encoding`"),
        ("a  b  c\n1  2  3\n4     6\n7  8  9\n", "Line 3 has 2 cells"),
        (lines(HEADER, *ROWS[:9], "time,temp,flow", *ROWS[9:]), "'temp' in the place of 'flow'"),
    ],
    ids=[
        "empty",
        "header only",
        "long row",
        "bare decimal commas",
        "open quote",
        "binary",
        "gap",
        "swapped",
    ],
)
def test_refusals_name_the_cause(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_an_open_quote_in_a_large_file(read):
    with pytest.raises(InputError, match="never closed"):
        read(TEXT + '"' + lines(*ROWS) * 10_000)


def test_missing_file_and_folder(tmp_path):
    for path in (tmp_path / "absent.csv", tmp_path):
        with pytest.raises(InputError, match="Cannot read"):
            read_table(path)


def test_size_limit_counts_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr("cwt_ext.tables.draft.MOST_BYTES", 1000)
    with pytest.raises(InputError, match="limit"):
        read(gzip.compress(b"1,2\n" * 1000), "log.gz")


@pytest.mark.slow
def test_a_frame_needs_no_file_formats():
    code = "import sys, cwt_ext.tables; print({'chardet', 'python_calamine'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"


def test_the_frame_can_be_edited(read):
    frame = read(TEXT)
    frame.iloc[0, 0] = 7
    assert frame["flow"].iloc[0] == 7
