"""Titles, comments and header rows; files that could be read in two ways; limits."""

import gzip
import json
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cwt_ext.tables import InputError, as_table, read_table

LEVELS = [round(50 + k * 37 % 100 / 100, 2) for k in range(120)]
DAYS = pd.bdate_range("2022-01-03", periods=30, name="Date")


def rows(line):
    return "".join(line(k, level) + "\n" for k, level in enumerate(LEVELS))


@pytest.mark.parametrize(
    ("above", "names"),
    [
        ("# monthly means\n#      date    level ppm\n", None),
        ("\tUnit 4 data (a,b,c) of May\n", None),
        ("# year month date level\n", ["date", "level"]),
        (
            "Values from the new sensor are marked, and no others.\nyear month at co2\n  ppm\n",
            ["at", "co2"],
        ),
    ],
)
def test_spaced_words_are_a_header_only_with_one_for_each_column(read, above, names):
    frame = read(above + rows(lambda k, a: f" {1990 + k // 12} {k % 12 + 1:3} {k / 8} {a}"))
    assert list(frame) == (names or [f"column_{n}" for n in (1, 2, 3, 4)])
    assert frame.iloc[:, -1].tolist() == LEVELS


@pytest.mark.parametrize("remarked", [3, 100])
def test_footnote_marks_and_remarks_after_numbers(read, remarked):
    def line(k, level):
        return f"{2015 + k // 12} {k % 12 + 1} {level}{'#*'[k % 2] * (k > 40)}"

    frame = read("yyyy mm sun\n" + rows(lambda k, a: line(k, a) + " New" * (k >= 120 - remarked)))
    assert frame.to_dict("list") == {"sun": LEVELS}
    assert frame.index[-1] == pd.Timestamp("2024-12-01")


def prices(*tickers, measures=("Close", "High", "Low", "Open")):
    columns = {(m, t): ord(t[0]) + np.arange(30.0) / 8 for m in measures for t in tickers}
    return pd.DataFrame(columns, DAYS).rename_axis(columns=["Price", "Ticker"]).to_csv()


@pytest.mark.parametrize("measures", [("Close", "High", "Low", "Open"), ("Close", "Low")])
def test_a_second_header_row_tells_repeated_names_apart(read, measures):
    first = as_table(read(prices("AAA", "CCC", measures=measures)))
    assert list(first.frame)[:2] == ["Close AAA", "Close CCC"]
    later = read(prices("AAA", "BBB", "CCC", measures=measures), like=first.settings)
    assert later["Close CCC"].equals(first.frame["Close CCC"])


@pytest.mark.parametrize("title", ["Until,01/31/2024,,\n,,,\n", "Site,Example,Until,01/31/2024\n"])
def test_a_title_never_enters_the_names(read, title):
    body = "".join(f"{day:%Y-%m-%d},7,1.5,2.5\n" for day in DAYS)
    first = read(f"{title}Time,Meter,Use,Use\n{body}")
    assert list(first) == ["Meter", "Use", "Use.1"]
    with pytest.raises(InputError, match="3 columns named 'Use' and the earlier one had 2"):
        read(f"Time,Use,Use,Use\n{body}", like=as_table(first).settings)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a:b\n1:20\n3:40\n", {"sep": ":"}, {"a": [1, 3], "b": [20, 40]}),
        ("a b\tc\n1 000\t2\n", {"sep": "tab"}, {"a b": [1000], "c": [2]}),
        ("10,50\n1.5,2\n3,4\n", {"header": 1}, {"10": [1.5, 3], "50": [2, 4]}),
        ("Mast 4\n10,50\n1,2\n", {"skip_rows": 1, "header": 1}, {"10": [1], "50": [2]}),
        ("7,8\n9,9\n\na,b\n1,2\n", {"skip_rows": 3}, {"a": [1], "b": [2]}),
        ("Kiln 2,daily\n1,2\n", {"header": 0}, {"column_1": [1], "column_2": [2]}),
        ("A,,B\nx,y,z\n1,2,3\n", {"header": 2}, {"A x": [1], "A y": [2], "B z": [3]}),
        ("Title\nx,y\nm,s\n1,2\n", {"header": 2}, {"x m": [1], "y s": [2]}),
        ("x,y\nm,s\n1,2\n", {"header": 1}, {"x": [1], "y": [2]}),
    ],
)
def test_the_layout_can_be_told_and_is_remembered(read, text, options, expected):
    frame = read(text, **options)
    assert frame.to_dict("list") == expected
    assert read(text, like=as_table(frame).settings).to_dict("list") == expected


def test_a_layout_that_was_inferred_is_inferred_again(read):
    first = as_table(read("Kiln 2\n\na;b\n1,5;2\n2,5;3\n"))
    assert (first.spec.sep, first.spec.skip_rows, first.spec.header) == (";", 2, 1)
    assert read("b,a\n4,3.5\n", like=first.settings).to_dict("list") == {"b": [4], "a": [3.5]}


def test_a_sheet_s_rows_are_skipped_as_it_numbers_them(tmp_path):
    book = openpyxl.Workbook()
    for row, cells in enumerate([(1, 2), (10, 50), (1.5, 2.5)], start=3):
        book.active.cell(row, 1, cells[0]), book.active.cell(row, 2, cells[1])
    book.save(path := tmp_path / "log.xlsx")
    assert read_table(path, skip_rows=3, header=1).to_dict("list") == {"10": [1.5], "50": [2.5]}


@pytest.mark.parametrize(
    "options",
    [
        {"sep": ";;"},
        {"header": -1},
        {"header": 9},
        {"skip_rows": 1.5},
        {"skip_rows": 9},
        {"absent": 0},
        {"aggregate": "max"},
    ],
)
def test_unusable_options_are_named(read, options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}`"):
        read("a,b\n1,2\n", **options)


@pytest.mark.parametrize(
    ("text", "asked", "answer", "last"),
    [
        ("Temperatur, C\n" + rows(lambda k, a: f"{a:.1f}".replace(".", ",")), "decimal", ",", [50]),
        (rows(lambda k, a: f"{a:.2f}".replace(".", ",")), "decimal", ",", [50.03]),
        (rows(lambda k, a: f"{a:.2f}".replace(".", ",")), "sep", ",", [50, 3]),
        ("0,1\n" + rows(lambda k, a: f"{a},{k}"), "header", 1, [50.03, 119]),
        ("x;y\n" + rows(lambda k, a: f"1;2.{k:03}"), "decimal", ",", [1, 2119]),
        ("x;y\n" + rows(lambda k, a: f"1;2.{k:03}"), "decimal", ".", [1, 2.119]),
    ],
    ids=range(6),
)
def test_a_question_names_the_option_that_settles_it(read, text, asked, answer, last):
    with pytest.raises(InputError, match=f"`{asked}"):
        read(text)
    frame = read(text, **{asked: answer})
    assert (len(frame), frame.iloc[-1].tolist()) == (120, last)
    assert read(text, like=as_table(frame).settings).equals(frame)


@pytest.mark.parametrize(("header", "blank"), [("y", ""), ("y,x", ",")])
def test_without_times_an_empty_row_is_a_missing_reading(read, header, blank):
    text = rows(lambda k, a: blank if k % 10 == 5 else f"{a}{blank and ',1'}")
    frame = read(f"{header}\n{text}{blank}\n\n")
    assert (len(frame), np.flatnonzero(frame["y"].isna()).tolist()) == (120, [*range(5, 120, 10)])


def test_double_spacing_is_not_missing_readings(read):
    assert read("y\r\r\n" + rows(lambda k, a: f"{a}\r\r"))["y"].tolist() == LEVELS


@pytest.mark.parametrize("number", ["{:.2f}", "{:.0f}", "{:.3e}"])
def test_a_half_written_number_is_left_out(read, number):
    whole = "x,y\n" + rows(lambda k, a: f"{k % 7},{number.format(a + 923)}").rstrip()
    assert len(read(whole)) == 120
    for cut in range(1, len(number.format(973))):
        table = as_table(read(whole[:-cut]))
        assert len(table.frame) == 119 and "cut short" in " ".join(table.notes)


@pytest.mark.parametrize("last", ["0", "99", "973", "973.5"])
def test_a_whole_last_number_needs_no_line_break(read, last):
    assert read("y\n" + rows(lambda k, a: f"{a + 70:g}") + last)["y"].iloc[-1] == float(last)


def test_records_of_several_kinds_are_not_a_table(read):
    day = "300,202401{:02}," + ",".join(map(str, LEVELS[:48])) + "\n"
    days = "".join(day.format(n) for n in range(1, 8))
    with pytest.raises(InputError, match=r"kinds of record.*not supported"):
        read(f"200,ID1,E1,KWH,30\n{days}200,ID2,E1,KWH,30\n{days}")


def ods(path, height, width):
    empty = '<table:table-cell table:number-columns-repeated="1000"/></table:table-row>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml",
            '<office:spreadsheet><table:table table:name="S">'
            f'<table:table-row table:number-rows-repeated="{height}"><table:table-cell '
            f'office:value-type="float" office:value="7" table:number-columns-repeated="{width}"/>'
            f'{empty}<table:table-row table:number-rows-repeated="1000000">{empty}'
            "</table:table></office:spreadsheet>",
        )


def test_empty_repeats_do_not_count_against_a_sheet(tmp_path):
    ods(path := tmp_path / "log.ods", 5, 3)
    assert read_table(path).shape == (5, 3)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -d")
@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.ods", "wide.csv"])
def test_limits_are_checked_before_the_memory_is_spent(tmp_path, name):
    path = tmp_path / name
    if name == "a.csv.gz":
        path.write_bytes(gzip.compress(b"1,2,3,4\n" * 2**20, 1) * 62)
    elif name == "a.parquet":
        block = pa.table(dict.fromkeys("abcdefghij", pa.nulls(2**20, pa.float64())))
        with pq.ParquetWriter(path, block.schema) as writer:
            for _ in range(25):
                writer.write_table(block)
    elif name == "a.ods":
        ods(path, 90_000, 1000)
    else:
        path.write_text(("1," * 200_000 + "1\n") * 3)
    command = [
        "sh",
        "-c",
        'ulimit -d 2000000 && exec "$@"',
        "-",
        sys.executable,
        "-m",
        "cwt_ext.cli",
    ]
    done = subprocess.run([*command, "inspect", path], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "limit" in done.stderr


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_names_and_labels_lose_their_control_characters(read, name):
    frame = pd.DataFrame({"a\x1b]0;x\x07b": 1.5, "k": pd.Categorical(["c\x9bd"] * 30)}, DAYS)
    frame = frame.rename_axis("da\x1bte")
    table = as_table(read(frame.to_csv() if name == "log.csv" else frame.to_parquet(), name))
    assert [table.frame.index.name, *table.frame, table.frame["k"].iloc[0]] == [
        "da te",
        "a ]0;x b",
        "k",
        "c d",
    ]
    assert "\\u001b" not in json.dumps(table.settings)
