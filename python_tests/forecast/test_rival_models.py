"""The models that CWTLSTM is compared with, each against something independent."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_cases import fleet, plant, rmse, small
from sklearn.svm import SVR
from statsmodels.tsa.statespace.varmax import VARMAX
from torch import nn

from cwt_ext.forecast import Forecaster, InputError
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.data.windows import WindowLayout
from cwt_ext.forecast.models import MODELS
from cwt_ext.forecast.models.classical import search
from cwt_ext.forecast.models.regression import Examples
from cwt_ext.forecast.studies import attention_weights, plot_attention
from cwt_ext.tables import as_table

NETWORKS = ["lstm", "cwrnn", "tpa-bilstm", "tpa-cwtlstm"]
CLASSICAL = ["varmax", "svr", "xgboost", "ridge"]


def patchy(rows=400):
    """Two targets that miss different readings, and a long gap."""
    table = plant(rows).assign(z=lambda t: t["y"].shift(1) * 2)
    table.iloc[::17, 0] = table.iloc[::13, 3] = np.nan
    table.iloc[100:130] = np.nan
    return table


@pytest.mark.parametrize("name", NETWORKS + CLASSICAL)
@pytest.mark.slow
def test_a_model_learns_from_the_past_alone_and_survives_saving(name, tmp_path):
    table = patchy()
    model = small(6, 2, model=name).fit(table, ["y", "z"], known="plan")
    result = model.backtest(table)
    assert rmse(result) < 0.6 * rmse(result, "persistence")

    changed = table.copy()
    changed.iloc[360:, [0, 1, 3]] += 5
    earlier = result["origin"] < table.index[360]
    again = model.backtest(changed)["forecast"]
    np.testing.assert_array_equal(again[earlier], result["forecast"][earlier])
    assert (again[~earlier] != result["forecast"][~earlier]).any()

    model.save(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}
    loaded = Forecaster.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.backtest(table), result)

    future = plant(402)[["plan"]].tail(2)
    before = model.predict(table, future)
    after = loaded.update(table, trial=False).predict(table, future)
    pd.testing.assert_frame_equal(after, model.update(table, trial=False).predict(table, future))
    assert 0 < (after["forecast"] - before["forecast"]).abs().max() < 3


@pytest.mark.parametrize("name", CLASSICAL)
def test_test_rows_do_not_change_what_is_chosen(name):
    table = plant(200)
    changed = table.copy()
    changed.iloc[160:] *= -3
    first, second = (small(3, model=name).fit(t, "y").fitted.model for t in (table, changed))
    assert first.choices == second.choices
    torch.testing.assert_close(first.tensors(), second.tensors(), rtol=0, atol=0)


@pytest.mark.parametrize("name", CLASSICAL)
@pytest.mark.slow
def test_a_missing_target_is_not_learnt_as_a_reading(name):
    """Half of the readings are missing. To learn their fillings would halve the slope."""
    random = np.random.default_rng(0)
    cause = random.uniform(-1, 1, 800)
    table = pd.DataFrame({"cause": cause, "y": np.where(random.random(800) < 0.5, cause, np.nan)})
    result = small(2, model=name).fit(table, "y", known="cause").backtest(table)
    assert np.polyfit(result["actual"], result["forecast"], 1)[0] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["svr", "xgboost", "ridge", "tpa-bilstm"])
@pytest.mark.slow
def test_as_a_soft_sensor(name):
    table = plant(400)
    result = small(4, 0, model=name).fit(table, "y").backtest(table)
    assert rmse(result) < 0.4 * result["actual"].std()


@pytest.mark.parametrize("name", CLASSICAL)
def test_on_a_window_of_one_row_and_on_several_series(name):
    table = fleet(200)
    result = small(1, model=name).fit(table, "y", series="site", known="plan").backtest(table)
    assert rmse(result) < rmse(result, "persistence")


@pytest.mark.parametrize("name", ["svr", "xgboost"])
@pytest.mark.slow
def test_the_nonlinear_baselines_find_what_ridge_cannot(name):
    cause = np.random.default_rng(0).uniform(-1, 1, 500)
    table = pd.DataFrame({"cause": cause, "y": np.roll(cause, 1) ** 2})
    own, ridge = (rmse(small(2, model=m).fit(table, "y").backtest(table)) for m in (name, "ridge"))
    assert own < ridge / 3


def test_svr_predicts_what_scikit_learn_does():
    random = np.random.default_rng(0)
    features, new, wanted = (random.normal(size=size) for size in [(60, 5), (9, 5), (60, 2)])
    wanted[::4, 1] = np.nan
    model = MODELS["svr"](small().settings, WindowLayout(1, 2, 1, 1, 0, 0, 0, 0))
    choice = {"gamma": 1.0, "C": 3.0, "epsilon": 0.1}
    ours = model.apply(choice, model.learn(choice, Examples(features, wanted), None), new)
    for output, read in enumerate(np.isfinite(wanted).T):
        theirs = SVR(gamma=1 / 5, C=3.0, epsilon=0.1).fit(features[read], wanted[read, output])
        np.testing.assert_allclose(ours[:, output], theirs.predict(new), atol=2e-3)


@pytest.mark.slow
def test_varmax_comes_close_to_the_kalman_filter_of_the_true_process():
    random = np.random.default_rng(0)
    rows, horizon = 4000, 3
    a, m = np.array([[0.6, 0.3], [-0.4, 0.5]]), np.array([[0.7, 0.0], [0.3, 0.6]])
    b, x, shocks = np.array([1.0, -0.5]), random.normal(size=rows), random.normal(size=(rows, 2))
    y = np.zeros((rows, 2))
    for t in range(1, rows):
        y[t] = a @ y[t - 1] + b * x[t] + shocks[t] + m @ shocks[t - 1]
    table = pd.DataFrame({"y": y[:, 0], "other": y[:, 1], "x": x})
    model = small(24, horizon, model="varmax").fit(table, "y", known="x")
    assert model.describe()["choices"]["q"] > 0
    ours = model.backtest(table).set_index(["origin", "step"])["forecast"]

    parameters = np.r_[a.ravel(), m.ravel(), b, 1, 0, 1]
    for origin in range(3300, 3900, 100):
        seen, ahead = slice(origin - 99, origin + 1), slice(origin + 1, origin + 1 + horizon)
        with pytest.warns(match="not generically robust"):
            exact = VARMAX(y[seen], x[seen], order=(1, 1), trend="n").filter(parameters)
            theirs = exact.forecast(horizon, exog=x[ahead])[:, 0]
        np.testing.assert_allclose(ours[origin], theirs, atol=0.3)


def test_the_search_follows_one_option_after_another():
    tried = []

    def error(choice):
        tried.append(choice)
        return np.nan if choice["a"] == 9 else (choice["a"] - choice["b"]) ** 2 / 4 - choice["b"]

    assert search({"a": (9, 0, 1, 2, 3), "b": (0, 1, 2, 3)}, error) == {"a": 3, "b": 3}
    assert len(tried) == len({tuple(choice.values()) for choice in tried}) < 20


@pytest.mark.parametrize("name", CLASSICAL)
def test_a_missing_library_names_the_install_command(name, monkeypatch):
    monkeypatch.setitem(sys.modules, MODELS[name].module, None)
    with pytest.raises(InputError, match=r'pip install "\.\[baselines\]"'):
        small(model=name).fit(plant(200), "y")


@pytest.mark.parametrize("name", CLASSICAL)
def test_arrays_of_another_task_are_refused(name):
    one, other = (
        small(3, model=name).fit(plant(200), "y", known=k).fitted.model for k in ([], "plan")
    )
    with pytest.raises((ValueError, RuntimeError)):
        one.restore(other.tensors(), other.choices)


@pytest.mark.parametrize(
    ("model", "cause"),
    [(small(4, 0, model="varmax"), "horizon 0"), (small(1, model="tpa-bilstm"), "at least 2")],
)
def test_a_task_that_a_model_cannot_do(model, cause):
    with pytest.raises(InputError, match=cause):
        model.fit(plant(200), "y")


def test_the_clockwork_rnn_has_its_own_periods_unless_given_others():
    assert small(model="cwrnn").settings.periods == (1, 2, 4, 8)
    model = small(model="cwrnn", periods=(1, 3)).fit(plant(200), "y").fitted.model
    assert model.encoder().layer.periods == (1, 3)


def test_the_lstm_is_torch_s_whatever_the_periods():
    model = small(model="lstm", periods=(2, 4)).fit(plant(200), "y").fitted.model
    encoder, past = model.encoder(), torch.randn(12, 3, model.inputs)
    stock = nn.LSTM(model.inputs, 6)
    stock.load_state_dict(encoder.layer.state_dict())
    torch.testing.assert_close(encoder(past), stock(past)[0][-1])


@pytest.mark.slow
def test_attention_weights_follow_the_equations_on_torch_s_bilstm(tmp_path):
    table = plant(200)
    model = small(8, 2, model="tpa-bilstm", linear=False).fit(table, "y")
    weights = attention_weights(model, table, last=30, member=0)
    assert list(weights.index) == list(table.index[168:198])

    encoder = model.fitted.model.network.encoders[0]
    stock = nn.LSTM(encoder.layer.input_size, 6, bidirectional=True)
    stock.load_state_dict(encoder.layer.state_dict())
    inputs = Dataset(as_table(table), model.fitted.schema, torch.device("cpu")).windows.inputs
    states = stock(inputs[190:198])[0]
    patterns = states[:-1].T @ encoder.attention.filters.weight.T
    expected = torch.sigmoid(patterns @ encoder.attention.score.weight @ states[-1])
    np.testing.assert_allclose(weights.iloc[-1], expected.detach(), atol=1e-5)

    np.testing.assert_array_equal(plot_attention(weights).axes[0].images[0].get_array(), weights.T)


@pytest.mark.slow
def test_attention_weights_name_their_series_and_refuse_what_they_cannot_read():
    table = fleet(200)
    model = small(model="tpa-cwtlstm").fit(table, "y", series="site")
    weights = attention_weights(model, table)
    assert weights.groupby("series").size().to_dict() == {"north": 188, "south": 188}
    for arguments, cause in [
        ({"table": table.head(12)}, "too few"),
        ({"table": table, "member": 2}, "from 0 to 1"),
        ({"table": table, "last": 0}, "1 or more"),
    ]:
        with pytest.raises(InputError, match=cause):
            attention_weights(model, **arguments)
    with pytest.raises(InputError, match="no attention"):
        attention_weights(small(model="linear").fit(plant(), "y"), plant())


def test_attention_is_read_from_networks_that_have_no_share_in_the_blend():
    model = small(model="tpa-bilstm", linear=True).fit(plant(), "y")
    model.fitted.model.blend_weights.fill_(0.5)
    expected = attention_weights(model, plant())
    model.fitted.model.blend_weights.zero_()
    pd.testing.assert_frame_equal(attention_weights(model, plant()), expected)


def test_networks_that_were_never_trained_have_no_attention():
    model = small(model="tpa-bilstm", linear=True).fit(plant()[:60], "y")
    with pytest.raises(InputError, match="too short to train"):
        attention_weights(model, plant())
