"""The summary and the questions about time, on other people's traces."""

import json
from collections import Counter

import polars as pl
import pytest
from support import PUBLIC, needs_public_traces
from support.timelines import load_public, public_folders

from marey import analyze
from marey.analysis.questions.steps import PARTS

# They are heavy, and do not depend on the version of Python.
pytestmark = [needs_public_traces, pytest.mark.one_python]

HTA_CAUSES = {
    "late_launch": "host_wait",
    "sync": "host_wait",
    "launch_overhead": "kernel_wait",
    "other_stream": "other",
    "unknown": "other",
}
# HTA drops work that has no launch, and subtracts the overlaps of kernels from their gaps.
FAULTS_OF_HTA = {"a100-16rank-graphs", "mi300-ddp-rccl", "b200-eager"}
# For such work in these ranks, it takes the first event of the file as the launch.
WITHOUT_LAUNCHES = {"v100-dlrm-8rank": (1, 3)}

DEVICE_BEHIND = {"a100-16rank-graphs", "mi300-ddp-rccl"}


def assert_totals_are_met(summary, expected):
    assert [each["rank"] for each in summary["ranks"]] == [each["rank"] for each in expected]
    for found, wanted in zip(summary["ranks"], expected, strict=True):
        events = wanted["gpu"]["events"]
        assert found["gpu"]["events"] == events
        assert found["gpu"] == pytest.approx(wanted["gpu"], abs=events, rel=0)
        [process] = [
            it for it in summary["processes"] if it["rank"] == wanted["rank"] and it["gpu"]
        ]
        on_device = {it["name"]: it for it in process["top"] if it["category"] != "cpu_op"}
        for row in wanted["top"]:
            assert row["name"] in {it["name"] for it in summary["top"]}
            assert on_device[row["name"]]["count"] == row["count"]
            assert abs(on_device[row["name"]]["total_ns"] - row["total_ns"]) <= row["count"]


def assert_idle_agrees(trace, hta, left_out):
    ours, theirs = Counter(), Counter()
    for row in analyze.idle(trace).to_dicts():
        ours[row["rank"], row["stream"], HTA_CAUSES[row["cause"]]] += row["stream_idle_ns"] / 1000
    for row in hta.get("unrounded_all_steps", hta["default"])["idle_time_breakdown"]:
        theirs[row["rank"], row["stream"], row["idle_category"]] += row["idle_time"]
    for key in ours | theirs:
        assert key[0] in left_out or ours[key] == pytest.approx(theirs[key], abs=2), key


@pytest.mark.parametrize("folder", public_folders())
def test_each_trace_has_the_right_answers(folder):
    trace = load_public(folder)
    summary = trace.summary()
    assert "Findings" in str(summary)
    if (path := PUBLIC / folder / "expected.json").exists():
        assert_totals_are_met(summary, json.loads(path.read_text())["ranks"])
    if (path := PUBLIC / folder / "hta-expected.json").exists() and folder not in FAULTS_OF_HTA:
        assert_idle_agrees(trace, json.loads(path.read_text()), WITHOUT_LAUNCHES.get(folder, ()))

    paths = analyze.critical_path(trace).group_by("rank", "step").agg(pl.col("time_ns").sum())
    if paths["step"].count():
        steps = analyze.steps(trace)
        assert steps.select(PARTS).sum_horizontal().equals(steps["duration_ns"])
        assert steps.select(PARTS).min_horizontal().min() >= 0
        both = paths.join(steps, on=["rank", "step"])
        assert (both["time_ns"] == both["duration_ns"]).all() != (folder in DEVICE_BEHIND)
        assert both.height


@pytest.mark.parametrize(
    ("folder", "kind", "share"),
    [("rocm-vllm-piecewise", "compute", 0.5), ("h100-bert", "operator", 0.4)],
)
def test_the_critical_path_is_on_the_busier_side(folder, kind, share):
    assert analyze.critical_path(load_public(folder)).filter(kind=kind)["share"].sum() > share
