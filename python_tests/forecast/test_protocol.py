"""The back-test is honest: the right rows, the past only, and nothing seen before."""

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_cases import fleet, plant, small

from cwt_ext.forecast import InputError


def test_every_origin_whose_horizon_lies_in_the_last_fifth_is_scored():
    table = plant(605)
    table.iloc[[500, 501, 550], 0] = np.nan
    result = small(horizon=3, model="persistence").fit(table, "y").backtest(table)

    y, times = table["y"], table.index
    expected = [
        (times[o], times[o + s], s, y.iloc[o + s], y.ffill().iloc[o], y.ffill().iloc[o + s - 24])
        for o in range(483, 602)
        for s in (1, 2, 3)
        if not np.isnan(y.iloc[o + s])
    ]
    columns = ["origin", "time", "step", "actual", "persistence", "seasonal"]
    assert list(result[columns].itertuples(index=False, name=None)) == expected
    assert list(result.columns[:6]) == ["origin", "time", "step", "target", "actual", "forecast"]
    assert result["forecast"].equals(result["persistence"])


def test_seasonal_naive_never_looks_past_the_origin():
    table = plant()
    result = small(horizon=7, season=3, model="seasonal").fit(table, "y").backtest(table)
    back = pd.to_timedelta(3 * np.ceil(result["step"] / 3), unit="h")
    np.testing.assert_array_equal(result["seasonal"], table["y"][result["time"] - back])
    np.testing.assert_allclose(result["forecast"], result["seasonal"], rtol=1e-6)


@pytest.mark.parametrize(
    ("split", "first", "last"),
    [
        ((0.7, 0.1), 480, 599),
        ("0.6,0.2,0.2", 480, 599),
        ((0.5, 0.1, 0.2), 360, 479),
        ("300,100", 400, 599),
        ((300, 100, 50), 400, 449),
        ("2021-03-11,2021-03-16T12:00", 372, 599),
    ],
)
def test_splits(split, first, last):
    table = plant()
    result = small(model="persistence", split=split).fit(table, "y").backtest(table)
    assert list(result["time"]) == list(table.index[first : last + 1])


@pytest.mark.parametrize(
    "split", ["0.7", "0.7,0.3", "0.7,0.2,0.2", "0.7,100", "500,200", "x,y", "2030-01-01,2031-01-01"]
)
def test_impossible_splits_are_refused(split):
    with pytest.raises(InputError, match="split"):
        small(split=split).fit(plant(), "y")


@pytest.mark.slow
@pytest.mark.parametrize("horizon", [0, 1, 4])
@pytest.mark.parametrize("series", [None, "site"])
def test_corrupting_all_after_an_origin_changes_nothing_up_to_it(horizon, series):
    table = fleet(600) if series else plant().reset_index()
    random = np.random.default_rng(3)
    table["mode"] = random.choice(["run", "idle"], len(table))
    table[["y", "lead"]] = table[["y", "lead"]].mask(random.random((len(table), 2)) < 0.05)
    origin = pd.Timestamp("2021-03-22 12:00")
    # A gap across the origin catches filling from the future.
    table.loc[(table["time"] - origin).abs() <= pd.Timedelta("1h"), "lead"] = np.nan
    corrupted, later = table.copy(), table["time"] > origin
    corrupted.loc[later, ["y", "lead", "plan"]] = random.normal(0, 1e4, (later.sum(), 3))
    corrupted.loc[later, "mode"] = "new"

    clean, dirty = (
        small(horizon=horizon).fit(t, "y", series=series).backtest(t) for t in (table, corrupted)
    )
    both = clean.merge(dirty, on=["origin", "step", *(["series"] if series else [])])
    early = both["origin"] <= origin
    assert early.sum() > 20
    for name in ("forecast", "lower_80", "upper_95", "persistence", "seasonal"):
        np.testing.assert_allclose(both[f"{name}_x"][early], both[f"{name}_y"][early], rtol=1e-6)
    assert (both["forecast_x"] != both["forecast_y"])[~early].all()


@pytest.mark.slow
def test_the_back_test_is_what_predict_would_have_said():
    table = plant()
    model = small(horizon=3).fit(table, "y")
    then = model.backtest(table).query("origin == @table.index[520]")
    for history in (table.iloc[:521], table.iloc[509:521]):
        now = model.predict(history)
        assert list(now["time"]) == list(then["time"])
        # The intervals follow earlier errors, which one window does not hold.
        for name in ["forecast", *["lower_95", "upper_80"] * (len(history) > 12)]:
            np.testing.assert_allclose(now[name], then[name], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("freq", ["h", None])
def test_rows_that_were_trained_on_are_never_scored(freq):
    longer = plant(700, freq=freq)
    table = longer.iloc[:600]
    model = small().fit(table, "y")

    def scored(frame):
        return list(model.backtest(frame if freq else frame.reset_index(drop=True))["actual"])

    assert scored(longer) == list(longer["y"].iloc[480:])
    assert scored(longer.iloc[300:]) == list(longer["y"].iloc[480:])
    with pytest.raises(InputError, match="has trained on"):
        scored(table.iloc[100:400])

    model.update(table)
    assert scored(longer) == list(longer["y"].iloc[600:])
    with pytest.raises(InputError, match="has trained on"):
        scored(table)

    model.update(table.iloc[:300])
    assert scored(longer) == list(longer["y"].iloc[600:])


def test_rows_that_were_trained_on_are_known_with_offsets_too():
    table = plant()
    model = small(model="persistence").fit(table, "y")
    with_offsets = table.tz_localize("Asia/Tokyo")
    assert list(model.backtest(with_offsets)["time"]) == list(with_offsets.index[480:])
    assert len(model.update(with_offsets[:550]).backtest(table)) == 50


def test_a_short_table_borrows_validation_rows_from_training():
    table = plant(120, freq="MS")
    model = small(horizon=12, split=np.array([0.7, 0.1])).fit(table, "y")
    assert [part["rows"] for part in model.describe()["split"].values()] == [72, 24, 24]
    assert model.backtest(table)["time"].min() == table.index[96]


@pytest.mark.slow
def test_intervals_from_a_few_errors_still_cover_about_what_they_claim():
    held = []
    for seed in range(40):
        table = pd.DataFrame({"y": np.random.default_rng(seed).normal(size=130).cumsum()})
        result = small(model="persistence", split=(40, 4)).fit(table, "y").backtest(table)
        assert (result["upper_95"] > result["upper_80"]).all()
        held.append(result["actual"].between(result["lower_95"], result["upper_95"]).mean())
    assert np.mean(held) > 0.87  # the largest of four errors alone would hold 0.8


def test_a_new_table_without_times_is_scored_whole():
    model = small(model="linear").fit(plant(freq=None), "y")
    assert len(model.backtest(plant(100, seed=9, freq=None))) == 100 - 12


def test_a_table_that_repeats_itself_keeps_its_test_rows():
    table = pd.DataFrame({"y": np.tile([1.0, 4, 2, 8, 5], 100)})
    result = small(model="linear").fit(table, "y").backtest(table)
    assert list(result["time"]) == list(range(400, 500))
    np.testing.assert_array_equal(result["seasonal"], result["actual"])


@pytest.mark.slow
def test_the_seed_alone_decides_the_result():
    table = plant()

    def weights(seed):
        torch.rand(1)
        before = torch.get_rng_state()
        tensors = small(seed=seed).fit(table, "y").fitted.model.tensors()
        assert torch.equal(before, torch.get_rng_state())
        return torch.cat([tensor.flatten() for tensor in tensors.values()])

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def test_intervals_are_ordered_and_cover_what_they_claim():
    random = np.random.default_rng(0)
    rough = 1 + 3 * (np.arange(12_000) // 200 % 2)
    table = pd.DataFrame({"y": (rough * random.normal(size=12_000)).cumsum()})
    result = small(24, 4, model="persistence", split=(0.3, 0.3)).fit(table, "y").backtest(table)

    ordered = result[["lower_95", "lower_80", "forecast", "upper_80", "upper_95"]].to_numpy()
    assert (np.diff(ordered) > 0).all()
    for level in (80, 95):
        held = result["actual"].between(result[f"lower_{level}"], result[f"upper_{level}"])
        np.testing.assert_allclose(held.groupby(result["step"]).mean(), level / 100, atol=0.03)
    width = (result["upper_80"] - result["lower_80"]).groupby(rough[result["origin"]]).median()
    assert width[4] > 1.8 * width[1]


@pytest.mark.parametrize("hours", [780, 1100, 1700, -400, -1000])
@pytest.mark.parametrize("series", [None, "site"])
def test_a_stray_date_that_would_decide_the_split_is_named(hours, series):
    table = fleet(600) if series else plant().reset_index()
    table.loc[300, "time"] = stray = table["time"][0] + pd.Timedelta(hours=hours)
    with pytest.raises(InputError, match=f"{stray}.*1 reading .*stray dates"):
        small(model="persistence").fit(table, "y", series=series)
    small(model="persistence", split=("2021-03-18", "2021-03-21")).fit(table, "y", series=series)


def test_an_outage_before_the_last_rows_is_no_stray_date():
    for table in (plant(700).drop(plant(680).index[580:]), plant().drop(plant(599).index[570:])):
        small(model="persistence").fit(table, "y")


def test_a_target_of_ones_with_absent_rows_is_asked_about():
    table = plant(freq="D").assign(y=1).query("lead > 0")
    with pytest.raises(InputError, match="`absent='zero'`"):
        small(model="persistence").fit(table, "y")
    result = small(model="persistence").fit(table, "y", absent="zero").backtest(table)
    assert (result["actual"] == result["time"].isin(table.index)).all()
