"""Other tools' Chrome trace JSON becomes the same table as a recording."""

import json
from pathlib import Path

import pytest
from support import PUBLIC, health_counts, only, rows, run_marey

import marey
from marey.formats.opening import open_trace

pytestmark = [pytest.mark.one_python, pytest.mark.quick]


def span(name, start, duration, category="cpu_op", pid=1, tid=1, **args):
    place = {"pid": pid, "tid": tid, "ts": start, "dur": duration}
    return {"ph": "X", "cat": category, "name": name, **place, "args": args}


def point(phase, name, time, **fields):
    return {"ph": phase, "name": name, "pid": 1, "tid": 1, "ts": time, **fields}


def write(events, path="trace.json", **facts):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps({**facts, "traceEvents": events}))
    return path


def load(*events, **facts):
    return marey.load(write(list(events), **facts))


@pytest.mark.parametrize(
    ("written", "nanoseconds"),
    [
        ("1790857026123456.789", 1790857026123456789),
        ('"1790857026123456.789"', 1790857026123456789),
        ("1.790857026123456789e15", 1790857026123456789),
        ("0.0005", 1),
        ("-2.5", -2500),
        ("12345678901234567890123456789e-14", 123456789012345679),
    ],
)
def test_times_are_exact(written, nanoseconds):
    Path("t").write_text(f'[{{"ph":"X","name":"a","pid":1,"tid":1,"ts":{written},"dur":0.001}}]')
    assert marey.load("t").events.select("start_ns", "duration_ns").row(0) == (nanoseconds, 1)


def test_a_base_that_follows_the_events_is_added():
    Path("t").write_text(
        json.dumps(
            {"traceEvents": [span("a", 1.001, 1)], "baseTimeNanoseconds": 1790857026 * 10**9}
        )
    )
    assert only(marey.load("t"))["start_ns"] == 1790857026000001001


def test_events_in_any_order_get_parents_self_times_and_lanes():
    trace = load(
        span("inner", 2, 3),
        span("crossing", 8, 5),
        span("outer", 0, 10),
        span("next", 10, 1),
        span("elsewhere", 1, 1, tid=2),
    )
    found = {row["name"]: (row["parent_id"], row["self_ns"], row["lane"]) for row in rows(trace)}
    assert found == {
        "outer": (None, 7000, 0),
        "inner": (only(trace, "outer")["id"], 3000, 0),
        "crossing": (None, 4000, 1),
        "next": (only(trace, "crossing")["id"], 1000, 0),
        "elsewhere": (None, 1000, 0),
    }


def test_beginnings_and_ends_are_paired_and_their_arguments_joined():
    trace = load(
        point("E", "", 5, args={"rows": 2}),
        point("B", "outer", 1),
        point("B", "inner", 2, args={"batch": 1}),
        point("E", "", 0),
        point("b", "request", 3, id="0x1", cat="net"),
        point("i", "mark", 4),
        point("e", "request", 9, id="0x1", cat="net", tid=2),
        point("C", "queue", 6, args={"depth": 7}),
        point("O", "object", 6),
    )
    assert only(trace, "inner")["args"] == {"batch": 1, "rows": 2}
    assert [(row["name"], row["duration_ns"], row["finished"]) for row in rows(trace)] == [
        ("outer", 8000, False),
        ("inner", 3000, True),
        ("request", 6000, True),
        ("mark", 0, True),
        ("queue", 0, True),
    ]
    assert only(trace, category="counter")["args"] == {"depth": 7}
    assert health_counts(trace) == {
        "unfinished_events": 1,
        "unmatched_ends": 1,
        "unknown_records": 1,
    }


def test_text_and_huge_ids_stay_apart():
    ids = ["worker", 2**64 - 1, 2**64 - 2, 2**62, "7", -3]
    tids = [
        row["tid"] for row in rows(load(*(span("a", at, 1, tid=tid) for at, tid in enumerate(ids))))
    ]
    assert len(set(tids)) == len(ids)
    assert tids[3:] == [2**62, 7, -3]


@pytest.mark.parametrize(
    ("operator", "call", "kernel", "tid"),
    [("cpu_op", "cuda_runtime", "kernel", 7), ("Operator", "Runtime", "Kernel", "stream 7")],
)
def test_a_kernel_is_linked_and_has_its_launchs_step(operator, call, kernel, tid):
    trace = load(
        span("gemm", 25, 3, kernel, pid=0, tid=tid, device=0, stream="7", correlation=5),
        span("ProfilerStep#3", 0, 20, operator),
        span("ProfilerStep#4", 20, 20, operator),
        span("aten::mm", 1, 10, operator, stream=7),
        span("cudaLaunchKernel", 2, 1, call, correlation=5),
    )
    work, launch, mm = (only(trace, name) for name in ("gemm", "cudaLaunchKernel", "aten::mm"))
    assert [work[key] for key in ("category", "device", "stream", "step")] == ["kernel", 0, 7, 3]
    assert (work["parent_id"], launch["parent_id"]) == (launch["id"], mm["id"])
    assert (mm["parent_id"], mm["stream"]) == (None, None)


def test_a_folder_is_a_job_whose_bad_rank_is_named_and_whose_other_files_are_passed_over():
    for name, rank in (("a", 3), ("b", 3), ("c", 0)):
        write([span(name, 0, 1)], f"job/{name}.json", distributedInfo={"rank": rank})
    write([span("d", 0, 1)], "job/d.json")
    Path("job/e.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("job/notes.txt").write_text("run 7")
    Path("job/config.json").write_text('{"lr": 1}')

    trace = marey.load("job")

    assert sorted(trace.events.select("name", "rank").rows()) == [
        ("a", 3),
        ("b", 3),
        ("c", 0),
        ("d", 1),
    ]
    assert trace.events["id"].is_unique().all()
    assert health_counts(trace) == {"file_unreadable": 1, "rank_repeated": 1, "rank_assumed": 1}
    result = run_marey("summary", "job", "--json")
    summary = json.loads(result.stdout)
    assert [each["rank"] for each in summary["ranks"]] == [0, 1, 3, 3]
    assert "e.json is a Git LFS pointer" in str(summary["health"])
    assert "config.json, notes.txt" in result.stderr


def test_a_file_of_many_blocks_keeps_each_events_own_arguments():
    count = 140_000
    events = [span("a", at, 1, pid=1 + at % 2, number=at) for at in range(count)]
    found = load(*events).events
    assert found["args"].to_list() == [f'{{"number":{at}}}' for at in range(count)]
    assert found["pid"].to_list() == [1 + at % 2 for at in range(count)]


def public(name):
    if not (PUBLIC / name).exists():
        pytest.skip(f"needs the public trace {name}")
    return marey.load(PUBLIC / name)


@pytest.mark.parametrize(
    ("name", "unlaunched"),
    [("a100-16rank-graphs", 872), ("cuda-2021-01", 794), ("mi300-ddp-rccl", 968), ("h100-bert", 0)],
)
def test_real_work_finds_its_launch_wherever_the_file_has_it(name, unlaunched):
    events = public(name).events
    work = events.filter(events["category"].is_in(["kernel", "gpu_memcpy", "gpu_memset"]))
    assert work["parent_id"].null_count() == unlaunched
    assert events["pid"].n_unique() == 1


def test_jax_kernels_count_once_though_other_rows_repeat_them():
    trace = public("mi300-jax-xplane")
    kernels = rows(trace, category="kernel")
    assert {row["device"] for row in kernels} == set(range(8))
    assert all("kernel_details" in row["args"] and row["parent_id"] is not None for row in kernels)
    assert {row["self_ns"] for row in rows(trace, category="gpu_user_annotation")} == {0}


def test_clangs_totals_take_no_time_of_their_own():
    totals = rows(public("clang19-time-trace"), category="total")
    assert (len(totals), {row["self_ns"] for row in totals}) == (148, {0})


@pytest.mark.parametrize("written", ["1735632360000000001.0", '"1.735632360000000001e18"'])
def test_a_base_with_a_point_is_exact(written):
    events = json.dumps([span("a", 1, 1)])
    Path("t").write_text(f'{{"baseTimeNanoseconds": {written}, "traceEvents": {events}}}')
    assert only(marey.load("t"))["start_ns"] == 1735632360000001001


def test_jaxs_folder_gives_its_trace_once_and_with_its_steps():
    steps = [span("train", 10 * at, 10, "", step_num=str(7 + at)) for at in range(2)]
    folder = Path("log/plugins/profile/2026_01_01")
    folder.mkdir(parents=True)
    for name in ("host.trace.json.gz", "perfetto_trace.json.gz"):
        write([*steps, span("dot", 12, 1, "")], folder / name)
    assert only(marey.load("log"), "dot")["step"] == 8
    assert marey.analyze.steps("log").select("rank", "step").rows() == [(0, 7), (0, 8)]


def test_folders_beside_files_are_not_entered_but_suggested():
    Path("log/run").mkdir(parents=True)
    write([span("a", 0, 1)], "log/run/trace.json")
    Path("log/notes.txt").write_text("run 7")
    with pytest.raises(marey.TraceError, match="a folder such as run/"):
        marey.load("log")


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["job/rank12_trace.json", "job/rank4_trace.json"], [12, 4]),
        (["job/rank-3/trace.json", "job/rank-9/trace.json"], [3, 9]),
        (["job/rank5.a.json", "job/rank5.b.json"], [0, 1]),
        (["job/rank5.json"], [0]),
    ],
)
def test_files_that_hold_no_rank_take_it_from_their_paths_if_that_tells_them_apart(paths, expected):
    Path("job").mkdir()
    for at, path in enumerate(paths):
        write([span("a", at, 1)], path)
    assert marey.load("job").events["rank"].to_list() == expected


def test_a_repeated_rank_is_told_once_however_the_trace_is_reached():
    for name in "ab":
        write([span(name, 0, 1)], f"job/{name}.json", distributedInfo={"rank": 3})
    marey.load("job").export("job.parquet")
    for path in ("job", "job.parquet"):
        assert [each["code"] for each in marey.load(path).summary()["health"]] == ["rank_repeated"]


def test_a_large_thread_id_keeps_its_steps_through_an_export():
    tid = 1_248_062_131
    load(span("ProfilerStep#1", 0, 10, tid=tid), span("a", 1, 5, tid=tid)).export("again.json")
    assert [only(marey.load("again.json"), name)["tid"] for name in ("ProfilerStep#1", "a")] == [
        tid,
        tid,
    ]


def test_the_events_of_unwanted_ranks_are_let_go():
    for rank in range(3):
        write([span("a", 0, 1)], f"job/{rank}.json", distributedInfo={"rank": rank})
    stream = open_trace([Path("job")], is_wanted=lambda rank: rank == 1)
    found = {each.rank: len(list(stream.batches(each))) for each in stream.processes}
    assert found == {0: 0, 1: 1, 2: 0}
