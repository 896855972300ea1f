"""A real program with known answers, as marey and as torch.profiler record it."""

import json
import os
from pathlib import Path

import polars as pl
import pytest
from support import run_python
from support.analysis import by_name, cli

from marey import analyze

pytestmark = [pytest.mark.torch, pytest.mark.one_python]

MB = 1 << 20
PAUSE_NS = 20_000_000
STEPS = 3
# Forward, and once more for each gradient. The batch needs none. torch's FlopCounterMode agrees.
FLOPS_OF_A_STEP = 2 * (2 * 2 * 9 * 4 * 27) + 3 * (2 * 2 * 36 * 5)

PROGRAM = f"""
    import time, marey, torch
    from torch import nn

    class SlowBackward(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: time.sleep({PAUSE_NS / 1e9}) or gradient)

    class Slow(nn.Module):
        def forward(self, x):
            return SlowBackward.apply(x)

    class Hungry(nn.Module):
        def forward(self, x):
            torch.full([{MB}], 1.0)
            kept, more = torch.zeros({MB}), [torch.ones({MB // 2}) for _ in range(3)]
            return x

    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2), nn.Flatten(), Slow(), Hungry(), nn.Linear(36, 5)
    )
    batch = torch.randn(2, 3, 8, 8)
    model(batch).sum().backward()

    def train(step, model=model):
        for _ in range({STEPS}):
            model(batch).sum().backward()
            step()

    for name, python in (("recording", "off"), ("calls", "calls")):
        with marey.profile(f"{{name}}.marey", python=python, shapes=True, memory=True):
            train(marey.step)
    marey.load("recording.marey").export("exported.json")
    with marey.profile("faster.marey", python="off", shapes=True):
        train(marey.step, nn.Sequential(model[0], model[1], model[4]))

    options = dict(record_shapes=True, profile_memory=True, with_stack=True)
    with torch.profiler.profile(**options) as profiler:
        train(profiler.step)
    profiler.export_chrome_trace("kineto.json")
"""

SOURCES = ["recording.marey", "calls.marey", "exported.json", "kineto.json", "no-flows.json"]


@pytest.fixture(scope="module")
def made():
    return []


@pytest.fixture(autouse=True)
def in_folder_of_traces(made, isolated):
    """Runs the program once, in the first test's folder."""
    if not made:
        run_python(PROGRAM)
        made.append(Path.cwd())
        trace = json.loads(Path("kineto.json").read_text())
        trace["traceEvents"] = [e for e in trace["traceEvents"] if e.get("cat") != "fwdbwd"]
        Path("no-flows.json").write_text(json.dumps(trace))
    os.chdir(made[0])


@pytest.mark.parametrize("path", SOURCES)
def test_flops_add_up_to_those_of_the_model(path):
    table = analyze.operators(path).filter(pl.col("flops") > 0, pl.col("name") != "aten::add")
    assert table["flops"].sum() == STEPS * FLOPS_OF_A_STEP
    [linear] = table.filter(name="aten::addmm").to_dicts()
    assert (linear["count"], json.loads(linear["shapes"])[:3]) == (STEPS, [[5], [2, 36], [36, 5]])
    assert linear["flops_per_second"] == pytest.approx(linear["flops"] * 1e9 / linear["total_ns"])


@pytest.mark.parametrize("path", SOURCES)
def test_a_slow_backward_pass_is_found_in_its_module(path):
    table = analyze.modules(path).with_columns(pl.col("name").str.replace_all(r"_\d+", ""))
    backward = by_name(table, "backward_ns")
    whole = backward.pop("Sequential")
    assert set(backward) == {
        f"Sequential/{name}" for name in ("Conv2d", "Flatten", "Slow", "Hungry", "Linear")
    }
    assert backward["Sequential/Slow"] >= STEPS * PAUSE_NS and sum(backward.values()) == whole
    assert [name for name, time_ns in backward.items() if not time_ns] == ["Sequential/Hungry"]
    totals = analyze.operators(path).filter(pl.col("name").str.contains("evaluate_function"))
    nodes = totals.filter(~pl.col("name").str.contains("AccumulateGrad|SumBackward"))
    assert whole == nodes["total_ns"].sum()


@pytest.mark.parametrize("path", SOURCES)
def test_the_tensors_that_were_alive_at_the_peak_are_named(path):
    table = analyze.memory(path)
    [peak] = table.filter(kind="peak").to_dicts()
    live = table.filter(kind="live")
    assert live.select("name", "bytes", "count").head(2).rows() == [
        ("aten::ones", 6 * MB, 3),
        ("aten::zeros", 4 * MB, 1),
    ]
    assert live["module"].head(2).str.contains("/Hungry_").all() and peak["name"] == "aten::ones"
    assert live["bytes"].sum() == peak["bytes"] and 10 * MB <= peak["bytes"] < 10.1 * MB


def test_a_diff_names_the_module_that_was_added():
    table = analyze.diff("faster.marey", "recording.marey").filter(kind="module")
    [slow] = table.filter(pl.col("name").str.contains("Slow")).to_dicts()
    assert slow["a_ns"] == 0 and slow["b_ns"] >= PAUSE_NS
    shared = table.filter(pl.col("name").str.contains("Conv2d"))
    assert shared.height == 1
    cli("diff", "recording.marey", "recording.marey", "--fail-over", "0%")
