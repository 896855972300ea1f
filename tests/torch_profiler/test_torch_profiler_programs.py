"""marey.torch_profiler beside other profilers, the compiler, threads and workers."""

import tempfile
import threading
from pathlib import Path

import pytest
from support import rows, run_marey, write_script

import marey
from marey.torch_profiler import profile, record_function

pytestmark = pytest.mark.torch


def top_level(finished):
    return [event.name for event in finished.events() if event.cpu_parent is None]


def test_nested_profiles_each_get_their_own_window_and_options():
    import torch

    with profile() as outer:
        torch.ones(1)
        with profile(record_shapes=True, profile_memory=True) as inner:
            kept = torch.zeros(4)
        torch.neg(kept)
    assert top_level(outer) == ["aten::ones", "aten::zeros", "aten::neg"]
    assert top_level(inner) == ["aten::zeros"]
    assert (inner.events()[0].cpu_memory_usage, inner.events()[0].concrete_inputs[0]) == (16, [4])
    assert not any(event.cpu_memory_usage or event.input_shapes for event in outer.events())
    assert not torch.autograd.profiler._is_profiler_enabled


def test_torchs_profiler_can_run_inside_and_the_gap_is_reported():
    import torch

    with profile(profile_memory=True) as outer, torch.profiler.profile() as inner:
        torch.ones(1)
    assert top_level(inner) == ["aten::ones"]
    with pytest.warns(RuntimeWarning, match="torch_slot_gap"):
        assert top_level(outer) == ["aten::ones"]


def test_under_marey_run_both_get_their_events_and_workers_do_no_harm():
    script = write_script("""
        import torch
        from marey.torch_profiler import profile, schedule

        def report(finished):
            counts = {item.key: item.count for item in finished.key_averages()}
            print(counts["ProfilerStep*"], counts.get("aten::neg", 0), "aten::stack" in counts)

        loader = torch.utils.data.DataLoader([torch.ones(1)] * 6, num_workers=1)
        with profile(schedule=schedule(wait=0, warmup=1, active=2), on_trace_ready=report) as run:
            run.step()
            for batch in loader:
                torch.neg(batch)
                run.step()
    """)
    # Not under tmp_path, which is too long for the socket that a worker makes there.
    with tempfile.TemporaryDirectory() as temporary:
        result = run_marey("run", "-o", "out.marey", script, env={"TMPDIR": temporary})
        assert not list(Path(temporary).glob("marey-*"))
    assert result.stdout.splitlines() == ["2 2 False", "2 2 False", "1 0 False"]
    assert "Warning" not in result.stderr
    assert len(rows(marey.load("out.marey"), "aten::neg")) == 6


def test_other_threads_are_recorded():
    import torch

    with profile() as finished:
        thread = threading.Thread(target=torch.ones, args=(1,))
        thread.start()
        thread.join()
    assert (finished.events()[0].name, finished.events()[0].thread) == (
        "aten::ones",
        thread.native_id,
    )


def test_modules_are_named_in_the_export(tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.ReLU())
    with profile(with_modules=True) as finished:
        model(torch.ones(1))
    finished.export_chrome_trace("trace.json")
    assert '"Module Hierarchy":"Sequential_' in (tmp_path / "trace.json").read_text()
    assert not any(event.input_shapes or event.flops for event in finished.events())


def test_torchs_experimental_config_is_read_by_name(recwarn):
    import torch

    for name in marey.torch_profiler._ExperimentalConfig._fields:
        value = {"custom_profiler_config": "x"}.get(name, True)
        value = ["x"] if name in ("profiler_metrics", "performance_events") else value
        recwarn.clear()
        profile(experimental_config=torch._C._profiler._ExperimentalConfig(**{name: value}))
        is_honoured = name in (
            "verbose",
            "profile_all_threads",
            "trace_only",
            "enable_cuda_sync_events",
        )
        assert [name in str(each.message) for each in recwarn] == [True] * (not is_honoured)


def test_a_torch_future_ends_a_range():
    import torch

    future = torch.futures.Future()
    with profile() as finished:
        with record_function("request") as request:
            result = request._call_end_callbacks_on_future(future)
        future.set_result(7)
    assert (result.wait(), finished.events()[0].is_async) == (7, True)


def test_record_function_does_not_break_the_graph():
    import torch

    @record_function("decorated")
    def helper(tensor):
        return tensor.cos()

    def function(tensor):
        with record_function("inside", args="a"):
            return helper(tensor.sin())

    compiled, tensor = torch.compile(function, fullgraph=True, backend="eager"), torch.ones(2)
    assert torch.equal(compiled(tensor), function(tensor))
    with profile() as finished, record_function("around"):
        compiled(tensor)
    assert top_level(finished) == ["around"]


def test_a_graph_break_inside_record_function_still_compiles_both_halves():
    import torch

    def function(tensor):
        with record_function("inside"):
            tensor = tensor.sin()
            torch._dynamo.graph_break()
            return tensor.cos()

    graphs = []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    assert len(graphs) == 2


def test_record_function_records_where_the_compiler_gives_up():
    import torch

    def function(tensor):
        for _ in range(2):
            torch._dynamo.graph_break()  # Inside a loop, this leaves the whole frame to Python.
            with record_function("inside"):
                tensor = tensor.sin()
        return tensor

    compiled = torch.compile(function, backend="eager")
    compiled(torch.ones(2))
    with profile() as finished:
        compiled(torch.ones(2))
    parents = [event.cpu_parent.name for event in finished.events() if event.name == "aten::sin"]
    assert parents == ["inside"] * 2
