"""The files that a repeating schedule writes are one process with several windows."""

import json
from pathlib import Path

import pytest
from support import run_python
from support.analysis import US, Kineto, cli, cli_json

import marey
from marey import analyze

pytestmark = [pytest.mark.one_python, pytest.mark.quick]

SECOND = 1_000_000


def cycle(path, start, step, *, rank=None, pid=4000, filler=0, **top):
    """It is 101 us long, and its device idles for 10 us."""
    trace = Kineto(rank)
    for at in range(filler):
        trace.operator("aten::view", start + at / filler, 0)
    if step is not None:
        trace.step(step, start, 100)
    trace.operator("aten::mm", start + 1, 20)
    trace.work("gemm", start + 20, 30, trace.call(start + 2))
    trace.work("gemm", start + 60, 40, trace.call(start + 4))
    trace.add("Trace", "PyTorch Profiler (0)", start, 101, pid="Spans", tid="PyTorch Profiler")
    events = [{**each, "pid": pid} if each["pid"] == 4000 else each for each in trace.events]
    top |= {} if rank is None else {"distributedInfo": {"rank": rank}}
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Path(path).write_text(json.dumps({**top, "traceEvents": events}))


def windows(path="job"):
    return [(each["rank"], each["windows"]) for each in cli_json("summary", path)["processes"]]


def test_the_time_between_cycles_is_neither_window_nor_idle():
    for number in range(3):
        cycle(f"job/trace_{number}.json", number * SECOND, 5 * number + 2)
    for output in ("all.parquet", "all.json"):
        cli("export", "job", "-o", output)
    for path in ("job", "all.parquet", "all.json"):
        summary = cli_json("summary", path)
        [process] = summary["processes"]
        assert (process["windows"], process["duration_ns"], summary["health"]) == (3, 303 * US, [])
        assert process["gpu"]["span_ns"] == (303 - 20 - 1) * US
        assert analyze.idle(path)["idle_ns"].sum() == 30 * US
        assert analyze.steps(path)["step"].to_list() == [2, 7, 12]
        assert analyze.operators(path).filter(name="aten::mm")["device_ns"].item() == 210 * US


def test_each_rank_gets_its_own_cycles_from_any_folder():
    for number in range(2):
        for rank in range(2):
            cycle(f"job/iteration_{number}/{rank}.json", number * SECOND, number + 1, rank=rank)
    assert windows() == [(0, 2), (1, 2)]
    assert marey.load("job").events["id"].is_unique().all()


def test_files_without_steps_are_joined_by_the_names_that_torch_gives_them():
    for number, host in enumerate("aab"):
        cycle(f"job/{host}_4000.170000000{number}000.pt.trace.json", number * SECOND, None)
    assert windows() == [(0, 2), (1, 1)]


@pytest.mark.parametrize("filler", [0, 1000], ids=["short", "steps after the first page"])
@pytest.mark.parametrize(
    "other",
    [{"pid": 4001}, {"host_name": "b"}, {"rank": 1}, {"start": 50}, {"step": 1}, {"step": None}],
    ids=str,
)
def test_files_of_other_processes_or_runs_stay_apart(other, filler):
    cycle("job/a.json", 0, 1, filler=filler)
    cycle("job/b.json", **{"start": SECOND, "step": 2, **other}, filler=filler)
    assert windows() == [(0, 1), (1, 1)]


@pytest.mark.torch
@pytest.mark.parametrize("profiler", ["torch.profiler", "marey.torch_profiler"])
def test_a_real_schedules_files_are_one_rank(profiler):
    run_python(f"""
        import torch, {profiler} as profiler
        schedule = profiler.schedule(wait=0, warmup=1, active=2, repeat=3)
        handler = profiler.tensorboard_trace_handler("job")
        with profiler.profile(schedule=schedule, on_trace_ready=handler) as profile:
            for _ in range(9):
                torch.ones(300, 300) @ torch.ones(300, 300)
                profile.step()
    """)
    assert windows() == [(0, 3)]
    assert analyze.steps("job")["step"].to_list() == [1, 2, 4, 5, 7, 8]
