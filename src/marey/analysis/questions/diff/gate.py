"""The verdict of `marey diff --fail-over`."""

from __future__ import annotations

from fractions import Fraction
from typing import Any, Literal, NamedTuple

from marey.analysis.questions.diff import IS_STEP, Comparison
from marey.base.units import format_duration


class Verdict(NamedTuple):
    outcome: Literal["passed", "slower", "undecided"]
    message: str


def judge(comparison: Comparison, allowed: Fraction) -> Verdict:
    rows = comparison.table.filter(IS_STEP).to_dicts()
    limit, changes = f"{float(100 * allowed):g}%", "; ".join(map(_change, rows))
    over = [row for row in rows if row["change_ns"] > allowed * row["a_ns"]]
    if comparison.gaps:
        return Verdict(
            "undecided",
            f"cannot tell whether B is slower, because {', and '.join(comparison.gaps)}. "
            f"Record both in the same way. As they are, {changes}.",
        )
    if not over:
        return Verdict("passed", f"B is not more than {limit} slower than A: {changes}.")
    if any(row["change_ns"] > row["noise_ns"] for row in over):
        return Verdict("slower", f"B is more than {limit} slower than A: {changes}.")
    # A stray slow step adds more to the mean's noise than to the mean, and must hide no slowdown.
    for row in over:
        rise_ns = row["b_median_ns"] - row["a_median_ns"]
        if rise_ns > max(allowed * row["a_median_ns"], row["median_noise_ns"]):
            return Verdict(
                "slower",
                f"B is more than {limit} slower than A: {changes}. The median of {row['name']} "
                f"grew by {format_duration(rise_ns)}, which is beyond its own noise.",
            )
    return Verdict(
        "undecided",
        f"cannot tell whether B is slower, because the change is over {limit} but within the "
        f"noise: {changes}. Record more steps, or give a folder of repeated runs for each side.",
    )


def _change(row: dict[str, Any]) -> str:
    a, b = format_duration(row["a_ns"]), format_duration(row["b_ns"])
    went = f"{row['name']} went from {a} to {b}"
    if row["change"] is None:
        return went
    return f"{went} ({row['change']:+.1%}, noise {row['noise_ns'] / row['a_ns']:.1%})"
