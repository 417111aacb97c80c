"""What a back-test's scores mean, in sentences."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from cwt_ext.errors import quoted
from cwt_ext.forecast.evaluation.baselines import BASELINES

Scores = Mapping[str, Any]

_TIE = 0.01  # of the baseline's RMSE
_COVERAGE_SLACK = 0.05


def outcome(scores: Scores) -> Literal["wins", "ties", "loses"]:
    """How one target fares against its best simple forecast. A gain that may be luck is a tie."""
    skill = scores["skill"]
    if scores["loses_to"] and (skill is None or skill < -_TIE):
        return "loses"
    return "wins" if skill and skill > _TIE and scores["significant"] is not False else "ties"


def has_narrow_intervals(scores: Scores) -> bool:
    return any(held < float(k) / 100 - _COVERAGE_SLACK for k, held in scores["coverage"].items())


def target_verdict(scores: Scores, series: int, is_soft_sensor: bool) -> str:
    sentences = [_against_baselines(scores, is_soft_sensor)]
    if (losing := scores["losing_series"]) and series > 1:
        name = BASELINES[scores["best_baseline"]]
        sentences.append(f"It trails {name} on {len(losing):,} of {series:,} series.")
    if bias := scores["bias"]:
        side = "high" if bias > 0 else "low"
        sentences.append(f"On average it is {number(abs(bias), 3)} too {side} (bias).")
    if coverage := scores["coverage"]:
        levels = _listed([f"{level}%" for level in coverage])
        held = _listed([f"{share:.0%}" for share in coverage.values()])
        narrow = ", which is too few" * has_narrow_intervals(scores)
        plural = "s" * (len(coverage) > 1)
        sentences.append(f"Its {levels} interval{plural} held {held} of the readings{narrow}.")
    return " ".join(sentences)


def pooled_verdict(targets: Mapping[str, Scores]) -> str:
    wins = [scores["skill"] for scores in targets.values() if outcome(scores) == "wins"]
    gains = " to ".join(dict.fromkeys(f"{pick(wins):.0%}" for pick in (min, max) if wins))
    sentences = [
        f"The model beats the best simple forecast on {len(wins)} of {len(targets)} targets"
        + (f", by {gains}." if wins else ".")
    ]
    if losing := [name for name, scores in targets.items() if scores["loses_to"]]:
        sentences.append(f"It loses to a simple forecast on {quoted(losing, len(losing))}.")
    if narrow := [name for name, scores in targets.items() if has_narrow_intervals(scores)]:
        sentences.append(f"Its intervals held too few of the readings of {quoted(narrow)}.")
    return " ".join(sentences)


def number(value: float | None, digits: int = 4) -> str:
    """A few significant digits, and no exponent for what a ledger would hold."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 10**digits - 1 <= abs(value) < 1e12 else f"{value:.{digits}g}"


def _against_baselines(scores: Scores, is_soft_sensor: bool) -> str:
    best, skill = scores["best_baseline"], scores["skill"]
    errors = f"RMSE {number(scores['rmse'])} against {number(scores['baselines'][best]['rmse'])}"
    rival = BASELINES[best] + ", the best simple forecast" * (not is_soft_sensor)
    if outcome(scores) == "loses":
        winners = _listed([BASELINES[name] for name in scores["loses_to"]])
        return f"The model loses to {winners}: {errors}."
    if outcome(scores) == "ties":
        if skill and skill > _TIE:
            return f"The model is not clearly better than {rival}: {errors}, which may be luck."
        return f"The model is no better than {rival}: {errors}."
    doubt = " The test is too short to rule out luck." * (scores["significant"] is None)
    return f"The model's RMSE is {skill:.0%} below that of {rival}.{doubt}"


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
