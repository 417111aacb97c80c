"""When a difference between two models counts as more than noise."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

from cwt_ext.forecast.evaluation.noise import block_errors, margin_of_mean, ratio, time_blocks


def blocks_of(errors, horizon=1):
    origin, step = np.divmod(np.arange(len(errors)), horizon)
    columns = {"origin": origin, "step": step + 1, "time": origin + step + 1}
    return block_errors(time_blocks(pd.DataFrame(columns)), errors)


@pytest.mark.parametrize("count", [2, 3, 5, 6, 9, 15, 20, 200])
def test_the_margin_is_student_s(count):
    values = np.random.default_rng(count).normal(size=count)
    expected = stats.t.ppf(0.975, count - 1) * stats.sem(values)
    assert margin_of_mean(values) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("factor", "low", "high"), [(1.0, 0.01, 0.1), (1.5, 0.9, 1.0)])
@pytest.mark.slow
def test_equal_models_seldom_differ_though_their_errors_come_in_runs(factor, low, high):
    random = np.random.default_rng(0)
    errors = signal.lfilter([1], [1, -0.9], random.normal(size=(200, 2, 1000)))
    verdicts = [ratio([blocks_of(factor * a)], [blocks_of(b)]).verdict for a, b in errors]
    assert low <= np.mean(np.array(verdicts) != "within noise") <= high
    assert factor == 1 or "better" not in verdicts


def test_the_spread_of_seeds_can_hide_a_steady_difference():
    errors = np.random.default_rng(0).normal(size=1000)
    reference = [blocks_of(errors)]
    steady, unsteady = (
        ratio([blocks_of(factor * errors) for factor in factors], reference)
        for factors in [(0.89, 0.9, 0.91), (0.8, 0.9, 1.0)]
    )
    assert (steady.value, unsteady.value) == pytest.approx((0.9, 0.9))
    assert (steady.verdict, unsteady.verdict) == ("better", "within noise")


def test_overlapping_horizons_make_fewer_blocks_and_too_few_tell_nothing():
    assert len(blocks_of(np.ones(100))) == 20
    short = blocks_of(np.ones(100 * 24), horizon=24)
    assert len(short) == 1
    assert ratio([short], [blocks_of(np.zeros(100 * 24), 24)]).verdict == "cannot tell"


@pytest.mark.parametrize(("in_the_worse", "in_the_better"), [(10, 1), (1, 12)])
def test_one_very_bad_block_does_not_hide_a_steady_loss(in_the_worse, in_the_better):
    better, worse = np.random.default_rng(0).normal(size=(2, 1000)) * [[1], [15]]
    worse[:50] *= in_the_worse
    better[:50] *= in_the_better
    assert ratio([blocks_of(worse)], [blocks_of(better)]).verdict == "worse"


def test_errors_of_zero():
    perfect, other = blocks_of(np.zeros(100)), blocks_of(np.ones(100))
    assert ratio([perfect], [perfect]).verdict == "within noise"
    assert ratio([perfect], [other]).verdict == "better"
