"""An operator that Python passes on to the dispatcher is one call, wherever it is counted."""

import polars as pl
import pytest
from support import rows
from support.analysis import US, Kineto, by_name, cli_json

import marey
from marey import analyze, torch_profiler

pytestmark = pytest.mark.one_python

MM_FLOPS = 2 * 8**3


def summary_count(path, name):
    [count] = [row["count"] for row in cli_json("summary", path)["top"] if row["name"] == name]
    return count


@pytest.fixture
def multiply(request):
    """One product as the program sees it, and how many are computed for it."""
    import torch
    from torch.testing._internal.two_tensor import TwoTensor
    from torch.utils._python_dispatch import TorchDispatchMode

    class Checking(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            with marey.span("checked"):
                result = function(*args, **(kwargs or {}))
            torch.isnan(result)
            return result

    plain = torch.ones(8, 8)
    pair = TwoTensor(plain, plain)

    def under_two_modes():
        with Checking(), Checking():
            torch.mm(plain, plain)

    return {"modes": (under_two_modes, 1), "subclass": (lambda: torch.mm(pair, pair), 2)}[
        request.param
    ]


each_kind = pytest.mark.parametrize("multiply", ["modes", "subclass"], indirect=True)


@pytest.mark.torch
@each_kind
@pytest.mark.parametrize(("python", "calls"), [("off", 3000), ("calls", 7)])
def test_in_a_recording(multiply, python, calls):
    """Thousands of calls fill several chunks, so some calls lie across two batches."""
    function, products = multiply
    function()
    with marey.profile("out.marey", shapes=True, python=python):
        for _ in range(calls):
            function()
    flops = calls * products * MM_FLOPS
    table = analyze.operators("out.marey").filter(name="aten::mm")
    assert table.select("count", "flops").rows() == [(calls, flops)]
    assert sum(row["args"].get("flops", 0) for row in rows(marey.load("out.marey"))) == flops
    assert summary_count("out.marey", "aten::mm") == calls


@pytest.mark.torch
@each_kind
@pytest.mark.parametrize("with_stack", [False, True])
def test_in_the_drop_in(multiply, with_stack):
    function, products = multiply
    function()
    with (
        torch_profiler.profile(with_flops=True, with_stack=with_stack) as profile,
        torch_profiler.record_function("all"),
    ):
        for _ in range(7):
            function()
    totals = {each.key: each for each in profile.key_averages()}
    mm = totals["aten::mm"]
    assert (mm.count, mm.flops) == (7, 7 * products * MM_FLOPS)
    assert mm.self_cpu_time_total < mm.cpu_time_total < totals["all"].cpu_time_total
    events = [each for each in profile.events() if each.name == "aten::mm"]
    assert len(events) == 7
    for event in events:
        assert "aten::resolve_conj" in [child.name for child in event.cpu_children]
        assert self_time_within(event) == pytest.approx(event.cpu_time_total)


def self_time_within(event):
    return event.self_cpu_time_total + sum(map(self_time_within, event.cpu_children))


@pytest.mark.quick
def test_a_sharded_product_has_the_programs_shapes_and_the_shards_flops():
    trace = Kineto()
    trace.operator("aten::mm", 0, 100, {"Input Dims": [[8, 8], [8, 64]]})
    trace.operator("PythonSubclass", 5, 90)
    trace.operator("aten::mm", 20, 50, {"Input Dims": [[8, 8], [8, 8]]})
    trace.work("gemm", 200, 6, trace.call(25))
    table = analyze.operators(trace.write()).filter(name="aten::mm")
    assert table.select("shapes", "count", "self_ns", "device_ns", "flops").rows() == [
        ("[[8,8],[8,64]]", 1, 59 * US, 6 * US, MM_FLOPS)
    ]
    assert table.select("total_ns", "total_device_ns").rows() == [(100 * US, 6 * US)]


@pytest.mark.quick
def test_real_recursion_keeps_its_calls():
    trace = Kineto()
    walk, handler = "tree::walk", "PythonDispatchMode"
    for depth, name in enumerate([walk, handler, walk, walk, walk, "aten::sum", handler, walk]):
        trace.operator(name, depth, 100 - 2 * depth)
    path = trace.write()
    assert by_name(analyze.operators(path), "count")[walk] == summary_count(path, walk) == 4
    assert analyze.diff(path, path).filter(pl.col("name") == walk)["a_count"].to_list() == [4]
