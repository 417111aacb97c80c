"""Spellings of time, and the grids they make."""

import numpy as np
import pandas as pd
import pytest

from cwt_ext.tables import InputError, as_table, local_time

HOURS = pd.date_range("2024-03-11 18:00", periods=72, freq="h")
BERLIN = "Europe/Berlin"


def log(times, header="time", separator=";"):
    rows = [f"{time}{separator}{row * 0.5}" for row, time in enumerate(times)]
    return "\n".join([f"{header}{separator}x", *rows])


def frame_at(times):
    return pd.DataFrame({"x": np.arange(len(times)) * 0.5}, pd.DatetimeIndex(times))


def assert_on(frame, times):
    assert list(frame.index) == list(times)
    assert frame["x"].tolist() == [row * 0.5 for row in range(len(times))]


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("when", "%Y-%m-%dT%H:%M:%S.000"),
        ("when", "%Y/%m/%d %H:%M"),
        ("when", "%d.%m.%Y %H:%M"),
        ("when", "%d/%m/%y %H.%M.%S"),
        ("when", "%y/%m/%d %H:%M"),
        ("when", "%m/%d/%Y %I:%M:%S %p"),
        ("when", "%m/%d/%Y, %I %p"),
        ("when", "%d-%b-%y %H:%M:%S"),
        ("when", "%a, %d %b %Y %H:%M"),
        ("when", "%B %d, %Y %I:%M%p"),
        ("when", "%a %b %d %H:%M:%S %Y"),
        ("when", "%H:%M %d.%m.%Y"),
        ("when", "%d. März %Y %H:%M Uhr"),
        ("when", "%Y年%m月%d日 %H时%M分"),
        ("when", "%d %m %Y %H:%M"),
        ("when", "%Y%m%dT%H%M%S"),
        ("when", "%Y%m%d %H:%M"),
        ("when", "%Y-%m-%d %H"),
        ("when", "%d.%m.%Y %H:%M - %d.%m.%Y %H:59"),
        ("when", "%Y%m%d%H"),
        ("when", '="%Y-%m-%d %H:%M"'),
        ("when", "[%Y-%m-%d %H:%M:%S]"),
        ("when", "DT#%Y-%m-%d-%H:%M:%S"),
        ("when", "%Y_%m_%d_%H_%M_%S"),
        ("when", "%Y. %m. %d. %H:%M"),
        ("when", "Di, %d.%m.%Y %H:%M"),
        ("when", "%Y/%m/%d 星期二 %H:%M"),
        ("when", "%d/%m/%Y %H:%M (CET) - %d/%m/%Y %H:59"),
        ("MESS_DATUM", "%Y%m%d%H:%M"),
        ("date;hours", "%Y-%m-%d;%H\xa0-\xa0%H"),
        ("date;Hr_End", "%Y-%m-%d;%H"),
        ("Data;Hora UTC", "%Y/%m/%d;%H%M UTC"),
        ("date", "%Y%m%d%H%M%S"),
        ("Date;Time", "%d/%m/%Y;%H.%M.%S"),
        ("Date;Time", "%Y-%m-%d 00:00:00;1899-12-30 %H:%M:%S"),
        ("Time;Date", "%I:%M %p;%Y-%m-%d"),
        ("日期;时间", "%Y/%m/%d;%H:%M"),
        ("date;hour", "%Y-%m-%d;%H:00-%H:59"),
        ("date;hours", "%Y-%m-%d;%H - %H"),
        ("date;from;to", "%Y-%m-%d;%H:00;%H:59"),
        ("year;month;day;hour", "%Y;%B;%d;%H"),
        ("date;hour", "%Y-%m-%d;%H"),
        ("date;time", "%Y%m%d;%H%M"),
        ("year;month;day;hour", "%Y;%m;%d;%H"),
        ("YY;MM;DD;hh;mm", "%y;%m;%d;%H;%M"),
        ("Year;DOY;Hour", "%Y;%j;%H"),
    ],
)
def test_spellings(read, header, pattern):
    frame = read(log(HOURS.strftime(pattern), header))
    assert_on(frame, HOURS)
    assert list(frame) == ["x"]


@pytest.mark.parametrize(
    ("header", "pattern", "step"),
    [
        ("Monat", "%m.%Y", "MS"),
        ("date", "%Y.%m", "MS"),
        ("when", "%Y %b", "MS"),
        ("week", "%G-W%V", "W-MON"),
        ("date", "%Y-%j", "D"),
        ("date", "%d%m%Y", "D"),
        ("date", "%m%d%Y", "D"),
    ],
)
def test_spellings_of_longer_steps(read, header, pattern, step):
    times = pd.date_range("2020-12-01", periods=40, freq=step)
    assert_on(read(log(times.strftime(pattern), header)), times)


def test_years_and_quarters(read):
    times = pd.date_range("2015", periods=20, freq="QS")
    assert_on(read(log([f"{t.year};{t.quarter}" for t in times], "year;quarter")), times)


def test_dates_that_a_spreadsheet_half_converted(read):
    days = pd.date_range("2024-01-01", periods=70)
    for early in ("%Y-%d-%m", "%Y-%m-%d"):
        cells = [day.strftime(early if day.day <= 12 else "%d/%m/%Y") for day in days]
        assert_on(read(log(cells)), days)


def test_times_that_a_spreadsheet_filled_down_keep_a_round_step():
    drift = pd.to_timedelta(np.arange(len(HOURS)) * 5, unit="ms")
    assert_on(as_table(frame_at(HOURS - drift)).frame, HOURS)


def test_fields_with_any_names_are_taken_in_the_order_given(read):
    assert_on(read(log(HOURS.strftime("%H;%d;%m;%Y"), "a;b;c;d"), time=list("dcba")), HOURS)


def test_two_digit_years_lie_in_the_past(read):
    months = pd.date_range("1962", periods=500, freq="ME")
    assert_on(read(log(months.strftime("%m/%d/%y"))), months)


def test_counts_since_an_epoch(read):
    seconds = (HOURS - pd.Timestamp("1970")).total_seconds().astype(int)
    assert_on(read(log(seconds, "timestamp")), HOURS.tz_localize("UTC"))
    assert_on(read(log(seconds * 1000, "timestamp")), HOURS.tz_localize("UTC"))
    serial = (HOURS - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    assert_on(read(log(serial.to_numpy().round(5))), HOURS)


def test_a_meter_or_a_duration_is_not_the_time(read):
    meter = 1_700_000_000 + np.arange(30) * 60
    assert read(log(meter, "energy"))["energy"].tolist() == meter.tolist()
    cycles = np.random.default_rng(0).integers(40_000, 50_000, 30)
    assert read(log(cycles, "cycle time"))["cycle time"].tolist() == cycles.tolist()


def test_midnight_in_its_other_forms(read):
    before = HOURS - pd.Timedelta(hours=1)
    assert_on(read(log([f"{t:%Y%m%d};{t.hour + 1}" for t in before], "YYYYMMDD;HH")), HOURS)
    assert_on(read(log([f"{t:%d.%m.%Y} {t.hour + 1}:00" for t in before])), HOURS)
    assert_on(read(log([f"{t:%d.%m.%Y %H:%M}".removesuffix(" 00:00") for t in HOURS])), HOURS)
    closing = [f"{t:%d.%m.%Y} {(t.hour + 1) % 24}:00" for t in before]
    assert_on(read(log(closing)), HOURS)
    short = [f"{t:%Y-%m-%d;%I:%M %p}".lower().removesuffix("m") for t in HOURS]
    assert_on(read(log(short, "Date;Time")), HOURS)


def test_a_date_written_once_a_day(read):
    cells = [f"{t:%Y-%m-%d}" * (t.hour == 0 or t == HOURS[0]) + f";{t:%H:%M}" for t in HOURS]
    assert_on(read(log(cells, "Date;Time")), HOURS)


def test_a_clock_without_dates_passes_midnight(read):
    frame = read(log(HOURS.strftime("%H:%M")))
    assert_on(frame, pd.date_range("1970-01-01 18:00", periods=72, freq="h"))


def test_elapsed_time_keeps_its_gaps(read):
    table = as_table(read(log([0.0, 0.1, 0.2, 0.3, 0.6, 0.7], "time [s]")))
    np.testing.assert_equal(table.frame["x"].tolist(), [0, 0.5, 1, 1.5, np.nan, np.nan, 2, 2.5])
    assert table.grid.after(0.7, 2).tolist() == [0.8, 0.9]


@pytest.mark.parametrize("pattern", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"])
def test_an_even_step_settles_day_or_month(read, pattern):
    hours = pd.date_range("2024-03-04", periods=72, freq="h")
    assert_on(read(log(hours.strftime(pattern))), hours)
    months = pd.date_range("2020-01-01", periods=30, freq="MS")
    assert_on(read(log(months.strftime(pattern))), months)


def test_day_or_month_is_asked_when_both_fit(read):
    days = pd.date_range("2024-03-01", periods=10)
    text = log(days.strftime("%d/%m/%Y"))
    with pytest.raises(InputError, match="`dayfirst=True` or `dayfirst=False`"):
        read(text)
    assert_on(first := read(text, dayfirst=True), days)
    assert_on(read(text, like=as_table(first).settings), days)
    assert read(text, dayfirst=False).index[-1] == pd.Timestamp("2024-10-03")


@pytest.mark.parametrize(
    ("start", "step", "zone", "seconds"),
    [
        ("2024-01-01", "100ms", None, 0.1),
        ("2024-01-01 00:07", "90min", None, 5400),
        ("2024-03-29 12:00", "h", BERLIN, 3600),
        ("2024-10-25 12:00", "h", BERLIN, 3600),
        ("2024-10-01", "6h", BERLIN, 21600),
        ("2024-03-01", "D", BERLIN, 86400),
        ("2024-02-20", "D", BERLIN, 86400),
        ("2024-01-01", "B", None, 86400),
        ("2024-01-01", pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"), None, 86400),
        ("2024-01-01", "W", None, 7 * 86400),
        ("2024-01-01", "28D", None, 28 * 86400),
        ("2020-01-01", "MS", BERLIN, 2629746),
        ("2020-01-01", "ME", None, 2629746),
        ("2020-01-15 06:00", pd.DateOffset(months=1), None, 2629746),
        ("2000-01-01", "QE", None, 3 * 2629746),
        ("1950-01-01", "YS", None, 12 * 2629746),
    ],
)
def test_grids_go_on_as_pandas_does(read, start, step, zone, seconds):
    times = pd.date_range(start, periods=70, freq=step, tz=zone)
    seen = times[:40]
    if zone is None or seen[0].utcoffset() != seen[-1].utcoffset():
        assert_on(read(log(seen)), seen)
    table = as_table(frame_at(seen))
    assert table.grid.step_seconds == seconds
    assert list(table.grid.after(seen[-1], 30)) == list(times[40:])
    if table.grid.unit != "weekday":
        gapped = as_table(frame_at(seen).drop(seen[[5, 6, 20]])).frame
        assert list(gapped.index) == list(seen)
        assert np.flatnonzero(gapped["x"].isna()).tolist() == [5, 6, 20]


@pytest.mark.parametrize("zone", [BERLIN, "America/New_York", "Australia/Adelaide"])
def test_mixed_offsets_keep_local_time(read, zone):
    times = pd.date_range("2023-01-01", "2024-01-31", freq="h", tz=zone)
    frame = read(log(times))
    assert_on(frame, times)
    assert (local_time(frame.index) == times.tz_localize(None)).all()


def test_local_times_without_offsets(read):
    times = pd.date_range("2024-10-26", periods=60, freq="h", tz=BERLIN)
    text = log(times.tz_localize(None))
    assert_on(read(text, timezone=BERLIN), times)
    assert "Averaged 1 row with another at the same step." in as_table(read(text)).notes
    with pytest.raises(InputError, match="skip 2024-03-31 02:00"):
        read(log(pd.date_range("2024-03-31", periods=9, freq="h")), timezone=BERLIN)
    with pytest.raises(InputError, match="`timezone`"):
        read(text, timezone="Mars/Olympus")


def test_an_empty_row_for_the_hour_that_clocks_skip(read):
    times = pd.date_range("2024-03-31", periods=9, freq="h", tz=BERLIN)
    text = log(times.tz_localize(None)).replace(
        "2024-03-31 03", "2024-03-31 02:00:00;\n2024-03-31 03"
    )
    assert_on(read(text, timezone=BERLIN), times)


def test_each_series_has_its_own_repeated_hour():
    times = pd.date_range("2024-10-26", periods=60, freq="h", tz=BERLIN)
    long = pd.concat([frame_at(times.tz_localize(None)).assign(site=site) for site in "ab"])
    table = as_table(long, series="site", timezone=BERLIN)
    for span in table.spans.values():
        assert_on(table.frame.iloc[span], times)


def test_holidays_are_not_gaps_but_a_long_halt_is():
    days = pd.bdate_range("2024-01-01", periods=80)
    frame = as_table(frame_at(days.delete([7, 8, *range(40, 60)]))).frame
    assert list(frame.index) == list(days.delete([7, 8]))
    assert frame["x"].isna().sum() == 20


def test_repeats_are_averaged_and_counted():
    table = as_table(frame_at(HOURS[[0, 1, 1, 2, 5, 6]]))
    np.testing.assert_equal(table.frame["x"].tolist(), [0, 0.75, 1.5, np.nan, np.nan, 2, 2.5])
    assert "Added 2 empty rows in 1 gap, the longest of 2 steps." in table.notes


def test_jitter_snaps_to_the_step():
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(-200, 200, len(HOURS)), unit="s")
    assert_on(as_table(frame_at(HOURS + jitter)).frame, HOURS)


def test_an_uneven_reading_never_moves_far_into_the_past():
    seconds = np.random.default_rng(0).exponential(80, 500).cumsum().round()
    start = pd.Timestamp("2024-01-01")
    table = as_table(pd.DataFrame({"x": seconds}, start + pd.to_timedelta(seconds, unit="s")))
    lateness = table.frame["x"] - (table.frame.index - start).total_seconds()
    assert table.grid.step_seconds == 60
    assert lateness.min() > -45 and lateness.max() <= 15


@pytest.mark.parametrize("step", ["30min", "1h", "1D", "1MS", "1ME"])
@pytest.mark.parametrize("zone", [None, BERLIN, "Asia/Kolkata"])
def test_resampling_matches_pandas(step, zone):
    frame = frame_at(pd.date_range("2024-03-01 05:10", periods=10_000, freq="10min", tz=zone))
    frame = frame.drop(frame.index[1000:1400])
    table = as_table(frame, resample=step)
    expected = frame.resample(step).mean()
    assert list(table.frame.index) == list(expected.index)
    np.testing.assert_allclose(table.frame["x"], expected["x"])
    for again in (frame, table.frame):
        pd.testing.assert_frame_equal(as_table(again, like=table.settings).frame, table.frame)


@pytest.mark.parametrize("step", ["10min", "often", "0h"])
def test_unusable_resampling(step):
    with pytest.raises(InputError, match="resample"):
        as_table(frame_at(HOURS), resample=step)


@pytest.mark.parametrize("stray", ["1970-01-01", "2042-03-12", "9999-12-31", "0001-01-01"])
def test_a_stray_date_is_named(read, stray):
    with pytest.raises(InputError, match=stray):
        read(log([*HOURS, f"{stray} 00:00:00"]))


def test_a_grid_of_mostly_nothing_is_refused():
    bursts = [pd.date_range(year, periods=50, freq="s") for year in ("2000", "2024")]
    with pytest.raises(InputError, match="longest gap"):
        as_table(frame_at(bursts[0].append(bursts[1])))


def test_unreadable_times(read):
    table = as_table(read(log([*HOURS[:9], "2024-02-31 03:00:00", *HOURS[10:]])))
    assert np.flatnonzero(table.frame["x"].isna()).tolist() == [9]
    assert any("2024-02-31" in note for note in table.notes)
    text = log(HOURS.strftime("%Y~%m~%d~%H"))
    with pytest.raises(InputError, match="`time='none'`"):
        read(text)
    assert read(text, time="none").index.tolist() == list(range(72))
    with pytest.raises(InputError, match="no column 'when'"):
        read(text, time="when")
