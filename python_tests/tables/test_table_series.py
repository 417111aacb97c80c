"""Several keys, tags, sparse counts, sums, numbered periods and told patterns."""

import numpy as np
import pandas as pd
import pytest

from cwt_ext.tables import InputError, as_table

DAYS = pd.date_range("2020-01-01", periods=60, unit="us")
SIZES = {("north", "rice"): 10, ("north", "tea"): 1, ("south", "rice"): 50, ("south", "tea"): 5}
SALES = pd.concat(
    pd.DataFrame({"date": DAYS, "store": store, "item": item, "sold": size + np.arange(60) / 64})
    for (store, item), size in SIZES.items()
).sample(frac=1, random_state=0)


def test_several_keys():
    table = as_table(SALES, series=["store", "item"])
    firsts = {name: table.frame["sold"].iloc[span.start] for name, span in table.spans.items()}
    assert firsts == {"/".join(key): size for key, size in SIZES.items()}
    assert list(table.frame) == ["store", "item", "sold"] and table.series == "store/item"
    for again in (as_table(table.frame), as_table(SALES, like=table.settings)):
        assert again.spans == table.spans and again.frame.equals(table.frame)


@pytest.mark.parametrize(
    "options", [{}, {"resample": "1W"}, {"aggregate": "mean"}, {"unused": "item"}]
)
@pytest.mark.parametrize("items", [{}, {"rice": 7, "tea": 8}], ids=["named", "numbered"])
def test_rows_that_a_further_column_tells_apart_are_never_averaged(items, options):
    sales = SALES.assign(item=SALES["item"].map(items)) if items else SALES
    for series in ("store", None):
        with pytest.raises(InputError, match=r"`series=\['store', 'item'\]`"):
            as_table(sales, series=series, **options)


def test_nor_are_they_when_the_second_series_is_short_or_comes_later():
    north = SALES[SALES["store"] == "north"]
    rice = north[north["item"] == "rice"]
    both = north[(north["item"] == "rice") | (north["date"] >= DAYS[-5])]
    for like in (None, as_table(rice).settings):
        with pytest.raises(InputError, match="'item'"):
            as_table(both, like=like)


def test_the_last_of_each_period_drops_no_series():
    options = {"resample": "1W", "aggregate": "last"}
    with pytest.raises(InputError, match=r"`series=\['store', 'item'\]`"):
        as_table(SALES, series="store", **options)
    table = as_table(SALES, series=["store", "item"], **options)
    lasts = [table.frame["sold"].iloc[span.stop - 1] for span in table.spans.values()]
    assert lasts == [size + 59 / 64 for size in SIZES.values()]


@pytest.mark.parametrize("series", [["store", "item"], ["store", "store"]])
def test_a_key_that_is_named_twice(series):
    with pytest.raises(InputError, match="named twice"):
        as_table(SALES, series=series, pivot="item")


def test_a_slip_in_a_series_name_is_mended_unless_the_key_is_named():
    tea = SALES[SALES["item"] == "tea"].sort_values(["store", "date"]).reset_index(drop=True)
    tea.loc[5, "store"] = "North."
    assert list(as_table(tea).spans) == ["north", "south"]
    assert list(as_table(tea, series="store").spans) == ["North.", "north", "south"]


def test_items_can_be_summed_to_their_store():
    frame = as_table(SALES, series="store", aggregate="sum").frame
    assert frame["sold"].tolist() == SALES.groupby(["store", "date"])["sold"].sum().tolist()


@pytest.mark.parametrize("how", ["mean", "sum", "last"])
@pytest.mark.parametrize("step", ["1h", "1D"])
def test_aggregates_match_pandas(how, step):
    rng = np.random.default_rng(0)
    times = DAYS[0] + pd.to_timedelta(np.sort(rng.integers(0, 9000, 900)), "min")
    frame = pd.DataFrame({"x": np.where(rng.random(900) < 0.1, np.nan, rng.random(900))}, times)
    table = as_table(frame, resample=step, aggregate=how)
    periods = frame["x"].resample(step)
    np.testing.assert_allclose(table.frame["x"], periods.agg(how).where(periods.count() > 0))
    assert as_table(table.frame, like=table.settings).frame.equals(table.frame)


def meter(step="h", zone=None):
    times = pd.date_range("2024-01-01", "2024-07-01", freq=step, tz=zone, inclusive="left")
    return pd.DataFrame({"kwh": 1.5}, times)


@pytest.mark.parametrize("lost", [[0], [30, 31], [47], [-3, -2, -1]])
@pytest.mark.parametrize("blank", [False, True])
@pytest.mark.parametrize(
    ("step", "zone", "period"),
    [("h", None, "1D"), ("h", "Europe/Berlin", "1D"), ("D", None, "1ME")],
)
def test_a_sum_that_lacks_readings_is_missing(step, zone, period, blank, lost):
    whole, frame = meter(step, zone), meter(step, zone)
    frame.iloc[lost] = np.nan
    table = as_table(frame if blank else frame.dropna(), resample=period, aggregate="sum")
    sums, right = (each["kwh"].resample(period).sum() for each in (frame, whole))
    np.testing.assert_equal(table.columns["kwh"], right.where(sums == right).to_numpy())
    assert any("lack readings" in note for note in table.notes)
    assert table.is_unfinished("kwh", None, -1) == (-1 in lost)
    again = as_table(table.frame, like=table.settings)
    assert again.frame.equals(table.frame) and again.unfinished == table.unfinished
    # An absent row is 0 only between the table's ends, and an empty cell never is.
    zeros = as_table(
        frame if blank else frame.dropna(), resample=period, aggregate="sum", absent="zero"
    )
    expected = table.columns["kwh"] if blank or {0, -1} & {*lost} else sums.to_numpy()
    np.testing.assert_equal(zeros.columns["kwh"], expected)
    assert zeros.unfinished == table.unfinished


def test_absent_zeros_stop_at_the_last_time_where_series_have_other_weekdays():
    mondays, fridays = (pd.date_range("2024-01", "2024-02", freq=f"W-{d}") for d in ("MON", "FRI"))
    sales = pd.DataFrame({"date": [*mondays, *fridays[:2]], "shop": [*"aaaaabb"], "sold": 2.5})
    table = as_table(sales, series="shop", absent="zero")
    assert list(table.frame.index) == [*mondays, *fridays]
    assert as_table(table.frame).frame.equals(table.frame)


def test_with_absent_zeros_every_series_ends_with_the_table():
    sales = SALES[(SALES["item"] == "tea") | (SALES["date"] < DAYS[20])]
    options = {"series": ["store", "item"], "resample": "1MS", "aggregate": "sum", "absent": "zero"}
    whole, cut = (as_table(sales[sales["date"] <= last], **options) for last in DAYS[[-1, -3]])
    assert whole.columns["sold"][whole.spans["north/rice"]].tolist() == [200 + 190 / 64, 0]
    assert not whole.unfinished
    for name, span in cut.spans.items():
        assert cut.is_unfinished("sold", name, span.stop - 1)
        assert np.isnan(cut.columns["sold"][span]).tolist() == [False, True]


@pytest.mark.parametrize("period", ["1D", "1MS"])
def test_closing_times_and_holidays_lack_no_readings(period):
    shop = meter().between_time("9:00", "17:00")
    shop = shop[(shop.index.day_of_week < 5) | (shop.index.hour < 13)]
    for frame in (shop, meter("B").drop(pd.Timestamp("2024-05-09"))):
        for absent in (None, "zero"):
            sums = as_table(frame, resample=period, aggregate="sum", absent=absent).frame["kwh"]
            assert sums.sum() == frame["kwh"].sum()


def test_a_store_that_lacks_an_item_has_no_total():
    totals = as_table(SALES[1:], series="store", aggregate="sum").frame["sold"]
    assert list(totals.index[totals.isna()]) == [SALES["date"].iloc[0]]


def historian(late=0):
    times = pd.date_range("2024-03-01", periods=50, freq="min")
    tags = {"TI101": np.arange(50) / 4, "PI200": 990 + np.arange(50), "FAN": ["ON", "OFF"] * 25}
    parts = [
        pd.DataFrame({"Tag": tag, "Time": times + pd.Timedelta(seconds=n * late), "Value": values})
        for n, (tag, values) in enumerate(tags.items())
    ]
    parts[0].loc[7, "Value"] = -999
    return pd.concat(parts).sort_values("Time").assign(Quality=192).iloc[:-1]


@pytest.mark.parametrize("late", [0, 1])
def test_tags_become_columns_each_of_its_own_kind(read, late):
    text = historian(late).query("not (Tag == 'PI200' and Value == 1010)").to_csv(index=False)
    table = as_table(read(text, pivot="Tag"))
    assert (list(table.frame), table.grid.step_seconds) == (["FAN", "PI200", "TI101"], 60)
    steps = np.arange(49.0)
    expected = [
        1 - steps % 2,
        np.where(steps == 20, np.nan, 990 + steps),
        np.where(steps == 7, np.nan, steps / 4),
    ]
    np.testing.assert_equal(table.frame.to_numpy()[:49].T, expected)
    assert read(text, like=table.settings).equals(table.frame)


def test_a_pivot_within_series_matches_pandas():
    table = as_table(SALES, series="store", pivot="item", resample="1W")
    wide = SALES.pivot(index=["store", "date"], columns="item", values="sold").reset_index("store")
    expected = wide.groupby("store").resample("W-MON", closed="left").mean()
    np.testing.assert_allclose(table.frame[["rice", "tea"]], expected)
    with pytest.raises(InputError, match="'store'"):
        as_table(SALES, pivot="item")
    with pytest.raises(InputError, match="no column 'tag'"):
        as_table(SALES, pivot="tag")


@pytest.mark.parametrize("share", [0.15, 0.5])
@pytest.mark.parametrize(
    ("step", "zone"), [("D", None), ("D", "Europe/Berlin"), ("h", None), ("MS", None)]
)
def test_a_sparse_table_of_counts(step, zone, share):
    rng = np.random.default_rng(0)
    times = pd.date_range("2000", periods=300, freq=step, tz=zone)
    counts = rng.integers(1, 9, (2, 300)) * (rng.random((2, 300)) < share)
    counts[:, 0], counts[0, -1], counts[1, -9:] = 2, 2, 0
    full = pd.concat(
        pd.DataFrame({"part": part, "n": n}, times) for part, n in zip("ab", counts, strict=True)
    )
    sparse = full[full["n"] > 0]
    with pytest.raises(InputError, match="`absent='zero'`"):
        as_table(sparse, series="part")
    table = as_table(sparse, series="part", absent="zero")
    assert table.frame["n"].tolist() == full["n"].tolist()
    assert list(table.frame.index) == list(full.index)
    assert as_table(sparse, like=table.settings).frame.equals(table.frame)
    assert as_table(sparse, series="part", absent="missing").frame["n"].min() >= 1


@pytest.mark.parametrize("most", [1, 2])
@pytest.mark.parametrize("blank", [False, True])
def test_rare_sales_of_one_or_two(blank, most):
    units = np.random.default_rng(0).poisson(0.15, 730).clip(max=most).astype(float)
    units[[0, -1]] = 1, np.nan if blank else 1
    sparse = pd.DataFrame({"units": units}, pd.date_range("2023", periods=730))[units != 0]
    with pytest.raises(InputError, match="`absent='zero'`"):
        as_table(sparse)
    np.testing.assert_equal(as_table(sparse, absent="zero").frame["units"].to_numpy(), units)
    modes = sparse.assign(units=1 + np.arange(len(sparse)) // 30 % 2, status=1)
    assert as_table(modes).frame["units"].min() == 1


def test_an_empty_cell_is_not_an_absent_row():
    frame = pd.DataFrame({"n": [1, np.nan, 3]}, DAYS[[0, 1, 3]])
    np.testing.assert_equal(as_table(frame, absent="zero").frame["n"].tolist(), [1, np.nan, 0, 3])


def test_opening_hours_are_not_asked_about():
    times = pd.date_range("2024", periods=900, freq="h")
    frame = pd.DataFrame({"n": np.random.default_rng(0).integers(1, 30, 900)}, times)
    assert as_table(frame.between_time("9:00", "17:00")).grid.step_seconds == 3600


def settlement(times, name="PERIOD", first=1):
    frame = pd.DataFrame({"DATE": times.strftime("%Y-%m-%d"), "x": np.arange(len(times)) / 4})
    return frame.assign(**{name: frame.groupby("DATE").cumcount() + first}).to_csv(index=False)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("step", ["h", "30min", "15min"])
def test_a_date_and_the_number_of_its_period(read, step, first):
    times = pd.date_range("2021-01-01", periods=200, freq=step)
    assert list(read(settlement(times, first=first)).index) == list(times)
    frame = read(settlement(times, "k", first), time=["DATE", "k"])
    assert (list(frame.index), list(frame)) == (list(times), ["x"])
    morning = read(settlement(times[:5], "k", first), like=as_table(frame).settings)
    assert list(morning.index) == list(times[:5])


@pytest.mark.parametrize("start", ["2021-03-26", "2021-10-29"])
@pytest.mark.parametrize("step", ["30min", "15min", "h"])
def test_periods_on_a_day_when_the_clocks_change(read, start, step):
    times = pd.date_range(start, periods=400, freq=step, tz="Europe/London")
    with pytest.raises(InputError, match="`timezone`"):
        read(settlement(times))
    frame = read(settlement(times), timezone="Europe/London")
    assert list(frame.index) == list(times) and frame["x"].tolist() == [n / 4 for n in range(400)]


def test_a_named_time_column_is_used_or_refused(read):
    with pytest.raises(InputError, match="'x' cannot be used"):
        read(settlement(DAYS), time=["DATE", "x"])


@pytest.mark.parametrize(
    ("pattern", "zone"),
    [
        ("%y-%m-%d %H:%M", None),
        ("%Y~%j~%H%M", None),
        ("%y%m%d%H%M", None),
        ("%H%M/%d%m%y%z", "Asia/Tokyo"),
    ],
)
def test_a_time_format(read, pattern, zone):
    times = pd.date_range("2024-03-15", periods=90, freq="min", tz=zone)
    text = "x,at\n" + "".join(f"1.5,{time:{pattern}}\n" for time in times)
    frame = read(text, time_format=pattern)
    assert [*map(str, frame.index)] == [*map(str, times)]
    assert read(text, like=as_table(frame).settings).equals(frame)
    for wrong in ("%d %B", "%Q", "%d%d"):
        with pytest.raises(InputError, match="`time_format"):
            read(text, time_format=wrong)


def test_a_time_format_for_two_columns(read):
    times = pd.date_range("2024-03-15", periods=90, freq="h")
    text = "d,t,x\n" + "".join(f"{time:%j/%y,%Hh},1.5\n" for time in times)
    assert list(read(text, time=["d", "t"], time_format="%j/%y %Hh").index) == list(times)


def test_one_day_with_a_two_digit_year_is_asked_about(read):
    text = "time,y\n" + "".join(f"24-03-15 00:{minute:02},1\n" for minute in range(50))
    with pytest.raises(InputError, match=r"day or the year.*`time_format`"):
        read(text)
    assert read(text, dayfirst=True).index[0] == pd.Timestamp("2015-03-24")


@pytest.mark.parametrize("step", ["SMS", "SME", "SMS-16"])
def test_twice_a_month(step):
    times = pd.date_range("2015-01-01", periods=124, freq=step)
    table = as_table(pd.DataFrame({"x": np.arange(120) / 2}, times[:120]).drop(times[7]))
    assert list(table.frame.index) == list(times[:120])
    assert np.flatnonzero(table.frame["x"].isna()).tolist() == [7]
    assert list(table.grid.after(times[119], 4)) == list(times[120:])


def test_times_in_whole_seconds_stay_in_them():
    seconds = pd.to_timedelta([5 * k + k // 23 for k in range(66)], "s")
    table = as_table(pd.DataFrame({"x": np.arange(66) / 2}, pd.Timestamp("2023") + seconds))
    assert (len(table.frame), table.grid.step_seconds) == (66, 5)
    assert not table.frame.index.microsecond.any()


def test_a_value_that_later_readings_surround_is_no_certain_marker():
    later = np.random.default_rng(0).integers(-900, 900, 400)
    with pytest.raises(InputError, match="-99 could be a reading"):
        as_table(pd.DataFrame({"flow": [*np.arange(200) % 2, 400, 0, -99, -104, *later]}))
