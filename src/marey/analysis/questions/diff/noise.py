"""How far apart the typical steps of two sides may be when both ran the same job.

Repeated runs show it directly. With one run a side it is estimated from the steps, which are no
independent samples: a machine is busy for a while, and a job may stall on a schedule or drift. So a
period and a drift are taken out as properties of the job, and the rest is judged in long stretches.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

import polars as pl

# The share of A that counts as noise where a side is one step, which has no spread.
ASSUMED_NOISE = 0.1

_STRETCHES = 5
_SHORT_PERIODS, _LONG_PERIODS, _LEAST_REPEATS = range(1, 13), 3, 3
# A sudden change of speed, as on a busy machine, correlates with the step by 0.87 at most.
_DRIFT_CORRELATION, _FEWEST_DRIFTING = 0.95, 10
# Student's t, exceeded once in a hundred times, from these degrees of freedom on.
_T_99 = {1: 31.82, 2: 6.96, 3: 4.54, 4: 3.75, 5: 3.36, 6: 3.14, 8: 2.90, 12: 2.68, 30: 2.46}

_STEP, _TIME = pl.col("step"), pl.col("time_ns")
_JITTER = (_TIME - _TIME.median()).abs().median()
_DELAY = _TIME.median() - _TIME.min()


class RunScatter(NamedTuple):
    typical_ns: float  # The mean step, or the median.
    variance: float = 0  # Of that figure, by the run's stretches.
    freedom: int = 0
    jitter_ns: float = 0  # The steps' median distance from what is usual for them.
    delay_ns: float = 0  # How much slower the median step is than the fastest.
    cut_ns: float = 0  # How far the mean is off because the run ends in the middle of a period.
    drift_ns: float = 0  # How much each step differs from the one before, if that is steady.
    middle: float = 0  # The mean of the steps' numbers.


def scatter_of_mean(steps: pl.DataFrame) -> RunScatter:
    """Takes `step` and `time_ns`, in order."""
    mean_ns, count = steps.select(_TIME.mean()).item(), steps.height
    if count < 2:
        return RunScatter(mean_ns)
    steps, drift_ns, middle = _without_drift(steps)
    phase = _STEP % (period := _period_of(steps))
    rest = steps.select(_TIME - _TIME.mean().over(phase))
    means = _of_stretches(rest, _TIME.mean())
    of_whole_periods = fmean(steps.group_by(phase).agg(_TIME.mean())["time_ns"])
    return RunScatter(
        mean_ns,
        variance(means) / len(means) * (count - 1) / (count - period),
        min(len(means) - 1, count - period),
        rest.select(_JITTER).item(),
        rest.select(_DELAY).item(),
        abs(of_whole_periods - mean_ns),
        drift_ns,
        middle,
    )


def scatter_of_median(steps: pl.DataFrame) -> RunScatter:
    median_ns, *unrest = steps.select(_TIME.median(), jitter=_JITTER, delay=_DELAY).row(0)
    if len(medians := _of_stretches(steps, _TIME.median())) < 2:
        return RunScatter(median_ns)
    _, drift_ns, middle = _without_drift(steps)
    scatter = RunScatter(median_ns, variance(medians) / len(medians), len(medians) - 1, *unrest)
    return scatter._replace(drift_ns=drift_ns, middle=middle)


def _without_drift(steps: pl.DataFrame) -> tuple[pl.DataFrame, float, float]:
    """Also gives `drift_ns` and `middle`."""
    is_drift = (pl.corr(_STEP, _TIME).fill_nan(0).abs() > _DRIFT_CORRELATION) & (
        pl.len() >= _FEWEST_DRIFTING
    )
    slope = pl.when(is_drift).then(pl.cov(_STEP, _TIME) / _STEP.var()).otherwise(0)
    drift_ns, middle = steps.select(slope.alias("slope"), _STEP.mean()).row(0)
    return steps.with_columns(_TIME - drift_ns * (_STEP - middle)), abs(drift_ns), middle


def _of_stretches(steps: pl.DataFrame, figure: pl.Expr) -> list[float]:
    stretch = pl.int_range(pl.len()) * _STRETCHES // pl.len()
    return steps.group_by(stretch=stretch).agg(figure)["time_ns"].to_list()


def _period_of(steps: pl.DataFrame) -> int:
    """The one that explains most for its length, by the Bayesian information criterion, or 1."""
    gaps = steps.filter(_TIME.mean() + _TIME.std() < _TIME).select(_STEP.diff().drop_nulls())
    commonest = gaps.group_by("step").len().sort("len", "step")["step"].tail(_LONG_PERIODS)
    count = steps.height
    periods = sorted(
        period
        for period in {*_SHORT_PERIODS, *commonest}
        if 0 < _LEAST_REPEATS * period <= count + 1
    )

    def cost(period: int) -> float:
        squares = steps.select(((_TIME - _TIME.mean().over(_STEP % period)) ** 2).sum()).item()
        return float((squares + count) * count ** (period / count))  # A clock is off by 1 ns.

    return int(min(periods, key=cost))


def noise_ns(a: Sequence[RunScatter], b: Sequence[RunScatter]) -> float:
    """Each side has one or more runs."""
    # Runs of one job differ if they cover different parts of its period or of its drift.
    apart = abs(fmean(run.middle for run in a) - fmean(run.middle for run in b))
    unequal_ns = sum(fmean(run.cut_ns for run in runs) for runs in (a, b))
    unequal_ns += apart * max(run.drift_ns for run in (*a, *b))
    return unequal_ns + (_of_runs(a, b) if len(a) + len(b) > 2 else _of_steps(a[0], b[0]))


def _of_runs(a: Sequence[RunScatter], b: Sequence[RunScatter]) -> float:
    """A side of one run is taken to scatter as the other does."""
    of_each = [variance(run.typical_ns for run in runs) for runs in (a, b) if len(runs) > 1]
    return _margin(of_each[0] / len(a) + of_each[-1] / len(b), len(a) + len(b) - 2)


def _of_steps(a: RunScatter, b: RunScatter) -> float:
    margin_ns = _margin(a.variance + b.variance, a.freedom + b.freedom)
    if not (a.freedom and b.freedom):
        return max(margin_ns, ASSUMED_NOISE * a.typical_ns)
    # What moves single steps can as well move a whole run.
    return max(margin_ns, (a.jitter_ns + b.jitter_ns) / 2) + _extra_delay_ns(*sorted((a, b)))


def _extra_delay_ns(fast: RunScatter, slow: RunScatter) -> float:
    """A busy machine delays most steps but lets a few through, while slower code moves them all."""
    return max(slow.delay_ns - fast.delay_ns * slow.typical_ns / max(fast.typical_ns, 1), 0)


def _margin(variance_of_change: float, freedom: int) -> float:
    t = min((t for least, t in _T_99.items() if least <= freedom), default=0)
    return t * math.sqrt(variance_of_change)
