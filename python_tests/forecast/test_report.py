"""The report shows the back-test's own figures, and users' text only as text."""

import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from forecast_cases import fleet, plant

from cwt_ext.forecast import Forecaster, score
from cwt_ext.forecast.report import Line, Page, dot_chart, line_chart, write_report
from cwt_ext.tables import as_table

HOSTILE = '二次风温 <img src=x onerror="alert(1)"></svg>{{7*7}}'
ROWS = np.arange(400)
WAVE = np.sin(ROWS * np.pi / 12) + np.random.default_rng(0).normal(0, 0.1, 400)
HOURLY = pd.DataFrame({"y": WAVE}, pd.date_range("2024-03-17", periods=400, freq="h"))


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts, self.paths = set(), set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))
        if tag == "path":
            self.paths.append(dict(attributes)["d"])

    def handle_data(self, text):
        self.texts.append(text.strip())


def report(tmp_path, table, target="y", series=None, known=(), **settings):
    model = Forecaster(**{"window": 24, "model": "ridge"} | settings)
    backtest = model.fit(table, target, series=series, known=known).backtest(table)
    path = tmp_path / "report.html"
    write_report(
        path, model, as_table(table, series=series), backtest, score(backtest) | model.describe()
    )
    return Parsed(path), backtest


def corners(path):
    return np.array(re.findall(r"([-\d.]+),([-\d.]+)", path), float)


@pytest.mark.slow
def test_figures_and_repairs(tmp_path):
    table = HOURLY.assign(y=np.where(ROWS == 30, -999, WAVE))
    page, backtest = report(tmp_path, table, horizon=3, model="cwtlstm", epochs=2, hidden=8)
    for column in ("forecast", "persistence", "seasonal"):
        error = backtest[column] - backtest["actual"]
        assert f"{np.sqrt((error**2).mean()):.4g}" in page.texts
    assert {"RMSE by step", "Loss", "Autocorrelation", "95% interval"} <= set(page.texts)
    assert any(text.startswith("-999 means missing") for text in page.texts)


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    site = HOURLY.rename(columns={"y": HOSTILE}).assign(**{"<script>": ROWS % 7})
    long = pd.concat([site.assign(site=name) for name in ("<b>a", "</figure><iframe>")])
    page, _ = report(tmp_path, long, HOSTILE, series="site")
    assert HOSTILE in page.texts and "<script>" in page.texts
    assert not page.tags & {"script", "img", "b", "iframe", "link"}
    assert not page.attributes & {"src", "href", "onerror"}


def test_a_loss_is_said_plainly(tmp_path):
    page, _ = report(tmp_path, HOURLY, model="persistence", horizon=6)
    assert any(text.startswith("The model loses to seasonal naive") for text in page.texts)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (HOURLY.reset_index(drop=True), {}),
        (HOURLY.tz_localize("UTC").tz_convert("Europe/Berlin"), {"horizon": 2}),
        (HOURLY.set_axis(pd.bdate_range("2020", periods=400)), {}),
        (HOURLY.set_axis(pd.date_range("1980", periods=400, freq="ME")), {}),
        (HOURLY.assign(y=np.where(ROWS < 250, WAVE, 0)), {}),
        (HOURLY.assign(y=WAVE * 1e-12, z=WAVE * 1e12), {"target": ["y", "z"]}),
        (HOURLY.assign(x=WAVE * 2), {"horizon": 0}),
        (HOURLY, {"horizon": 24, "origin_time": "05:00"}),
        (HOURLY, {"horizon": 2, "intervals": ()}),
    ],
)
def test_every_kind_of_task_is_drawn(tmp_path, table, options):
    page, _ = report(tmp_path, table, **options)
    assert "forecast" in page.texts
    assert not any("nan" in path or "inf" in path for path in page.paths)


def test_a_line_is_to_scale_and_breaks_at_gaps():
    chart = line_chart("", [Line("", [0, 1, 2, 3, 4], [10, 20, np.nan, 40, 30], "red")])
    path = dict(chart.paths)["red"]
    x, y = corners(path).T
    assert path.count("M") == 2
    np.testing.assert_allclose((x - x[0]) / (x[1] - x[0]), [0, 1, 3, 4], atol=0.01)
    ticks = {label.text: label.y - 4 for label in chart.labels if label.anchor == "end"}
    np.testing.assert_allclose(y, [ticks[text] for text in ("10", "20", "40", "30")], atol=0.1)


def test_a_long_line_is_thinned_without_losing_its_spike():
    values = np.zeros(200_000)
    values[123_457] = 1
    chart = line_chart("", [Line("", np.arange(len(values)), values, "red")])
    y = corners(dict(chart.paths)["red thin"])[:, 1]
    assert len(y) <= 2000 and len(set(y)) == 2


def test_dots_show_each_value_and_the_mean(tmp_path):
    chart = dot_chart("RMSE", {"<i>": [1, 2, 6], "none": []})
    paths = dict(chart.paths)
    each, mean = corners(paths["ink each"]), corners(paths["blue mean"])
    np.testing.assert_allclose(each.mean(0), mean[0], atol=0.1)
    page = Page("Models")
    page.charts(chart)
    page.write(tmp_path / "page.html")
    assert "<i>" in Parsed(tmp_path / "page.html").texts


def test_it_opens_with_the_coming_forecast_then_the_verdict_and_the_drivers(tmp_path):
    table = plant()
    page, _ = report(tmp_path, table, horizon=6)
    places = [
        page.texts.index(t) for t in ("What is coming", "How far to trust it", "What drives it")
    ]
    assert places == sorted(places)
    coming = Forecaster(24, 6, model="ridge").fit(table, "y").predict(table)
    peak = coming.loc[coming["forecast"].idxmax()]
    opening = " ".join(page.texts[places[0] : places[1]])
    assert re.search(rf"highest is {peak['forecast']:.1f} .*? for {peak['time']:%F %R}", opening)
    assert {"lead", "2 steps"} <= set(page.texts[places[2] :])


def test_a_forecast_that_cannot_be_made_is_explained(tmp_path):
    page, _ = report(tmp_path, fleet(), series="site", known="plan")
    assert any(text.startswith("No forecast: 'plan' is known ahead") for text in page.texts)
    assert {"north", "south"} <= set(page.texts)


@pytest.mark.filterwarnings("ignore::cwt_ext.errors.ForecastWarning")
def test_many_series_have_a_total_a_table_the_largest_and_the_worst(tmp_path):
    parts = [HOURLY.assign(y=(20 + WAVE) * size, site=f"s{size}") for size in range(1, 13)]
    parts[1] = parts[1].assign(y=np.where(ROWS < 320, parts[1]["y"], 60 + 0.01 * WAVE))
    parts[2] = parts[2][:-5]  # it has stopped, so its forecast is for other times
    table = pd.concat(parts)
    page, _ = report(tmp_path, table, series="site")
    coming = Forecaster(24, model="ridge").fit(table, "y", series="site").predict(table)
    total = coming.loc[coming["series"] != "s3", "forecast"].sum()
    assert any(f"total of 11 series is {total:.4g} for" in text for text in page.texts)
    names = [text for text in page.texts if re.fullmatch(r"s\d+", text)]
    assert names[:5] == ["s12", "s11", "s10", "s9", "s2"]
    assert len(set(names[8:])) == 12
