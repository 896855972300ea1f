"""The questions about time, on traces whose answers are known."""

import itertools

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.timelines import MAIN, OTHER, US, Timeline

import marey
from marey import analyze
from marey.analysis.engine import intervals
from marey.analysis.model.device_work import is_communication_kernel
from marey.analysis.questions.steps import PARTS

pytestmark = [pytest.mark.one_python, pytest.mark.quick]

ALL_REDUCE = "ncclKernel_AllReduce_RING_LL_Sum_float"


def in_us(table, *columns):
    return table.with_columns(pl.col("^.*_ns$") // US).select(columns).rows()


def times(pairs):
    rows = [(start, start + length) for start, length in pairs]
    return pl.DataFrame(rows, intervals.NOTHING.schema, orient="row")


def moments(table):
    return [
        each for start, end in table.select(intervals.TIMES).rows() for each in range(start, end)
    ]


some_times = st.lists(st.tuples(st.integers(-20, 20), st.integers(0, 9)), max_size=6).map(times)


@given(some_times, some_times)
@settings(deadline=None, database=None, max_examples=60)
def test_intervals_behave_like_sets_of_moments(windows, others):
    cover, covered = intervals.union(others), set(moments(others))
    assert moments(cover) == moments(intervals.outermost(others)) == sorted(covered)
    assert moments(intervals.inside(windows, cover)) == [
        t for t in moments(windows) if t in covered
    ]
    assert moments(intervals.outside(windows, cover)) == [
        t for t in moments(windows) if t not in covered
    ]
    assert intervals.overlap_ns(windows, cover).to_list() == [
        len(covered & set(range(*window))) for window in windows.rows()
    ]


def test_each_moment_goes_to_the_innermost_event():
    events = times([(0, 10), (0, 4), (1, 1), (4, 6), (12, 1), (12, 1)]).with_columns(
        name=pl.Series([*"abcdef"]), id=pl.Series([0, 1, 2, 3, 5, 4])
    )
    pieces = intervals.innermost(events).drop("id").rows()
    assert pieces == [(0, 1, "b"), (1, 2, "c"), (2, 4, "b"), (4, 10, "d"), (12, 13, "e")]


def test_a_step_on_a_gpu_is_split_by_what_the_device_did_first():
    trace = Timeline()
    trace.steps(0, 1000)
    trace.fetch(0, 100)
    trace.add("aten::mm", 100, 300)
    trace.work("Memcpy HtoD (Pinned -> Device)", 110, 150, 220, stream=8)
    trace.work("gemm", 120, 200, 500)
    trace.work(ALL_REDUCE, 130, 400, 700, stream=9)
    trace.span("log", 690, 900)
    trace.call("cudaDeviceSynchronize", 695, 720)
    assert in_us(analyze.steps(trace.write()), "step", *PARTS) == [(5, 300, 200, 50, 100, 230, 120)]


def test_a_step_on_the_cpu_is_split_by_its_operators():
    trace = Timeline()
    trace.steps(0, 1000)
    trace.fetch(0, 100)
    trace.add("aten::stack", 50, 90)
    trace.add("aten::copy_", 100, 130)
    trace.add("aten::addmm", 130, 400)
    trace.add("aten::copy_", 140, 150)
    trace.span("gloo:all_reduce", 300, 600, OTHER)
    trace.add("c10d::allreduce_", 400, 410)
    trace.span("log", 600, 750)
    trace.fetch(800, 1000, OTHER)
    assert in_us(analyze.steps(trace.write()), *PARTS) == [(270, 200, 30, 100, 150, 250)]


def test_what_was_not_recorded_is_null_and_not_zero():
    trace = Timeline()
    trace.steps(0, 100)
    trace.span("data", 0, 30)
    trace.span("solve", 30, 90)
    assert in_us(analyze.steps(trace.write()), *PARTS) == [(None, None, None, 30, 60, 10)]


def test_only_a_step_far_slower_than_the_others_is_an_outlier():
    trace = Timeline()
    trace.steps(*itertools.accumulate([0, 100, 104, 97, 115, 300, 101, 20]))
    assert analyze.steps(trace.write()).filter("is_outlier")["step"].to_list() == [9]


@pytest.mark.parametrize("second", [None, "Optimizer.step#Adam.step", "Optimizer.step#EMA.step"])
def test_without_marks_a_step_ends_with_its_last_optimizer(second):
    trace = Timeline()
    for start in range(0, 4000, 1000):
        trace.add("aten::mm", start, start + 800)
        trace.span("Optimizer.step#Adam.step", start + 800, start + (900 if second else 1000))
        trace.span("Optimizer.step#Inner.step", start + 810, start + 890)
        if second:
            trace.span(second, start + 905, start + 1000)
    table = analyze.steps(trace.write())
    assert in_us(table, "step", "duration_ns", "compute_ns") == [(n, 1000, 800) for n in range(4)]


@pytest.mark.parametrize(
    ("question", "missing"),
    [("steps", r"marey\.step"), ("gpu", "cuda"), ("idle", "cuda"), ("launches", "cuda")],
)
def test_a_question_without_its_data_says_what_to_record(question, missing):
    trace = Timeline()
    trace.add("aten::mm", 0, 10)
    with pytest.raises(marey.TraceError, match=missing):
        getattr(analyze, question)(trace.write())


def test_gpu_totals_are_given_for_the_rank_each_device_and_each_stream():
    trace = Timeline(rank=3)
    trace.work("gemm", 0, 100, 200)
    trace.work(ALL_REDUCE, 10, 150, 300, stream=9)
    trace.work("gemm", 20, 400, 500, device=1)
    columns = ("device", "stream", "span_ns", "idle_ns", "compute_ns", "communication_ns")
    assert in_us(analyze.gpu(trace.write()), "rank", *columns, "overlap_ns") == [
        (3, None, None, 400, 100, 200, 150, 50),
        (3, 0, None, 200, 0, 100, 150, 50),
        (3, 0, 7, 100, 0, 100, 0, 0),
        (3, 0, 9, 150, 0, 0, 150, 0),
        (3, 1, None, 100, 0, 100, 0, 0),
        (3, 1, 7, 100, 0, 100, 0, 0),
    ]


def test_each_gap_has_its_cause_and_what_the_host_was_doing():
    trace = Timeline()
    trace.work("first", 0, 10, 100)
    trace.work("queued", 10, 103, 200)
    trace.work(ALL_REDUCE, 20, 200, 500, stream=9)
    trace.work("after the collective", 30, 505, 600)
    trace.work("for no known reason", 40, 650, 1000)
    trace.add("aten::item", 50, 1010)
    trace.call("cudaStreamSynchronize", 55, 1005)
    trace.span("log", 1010, 1090)
    trace.work("after the sync", 1090, 1100, 1200)
    trace.fetch(1100, 2000)
    trace.add("aten::stack", 1300, 1900)
    trace.work("after the batch", 2000, 2010, 2100)
    trace.add("MmBackward0", 2100, 2300, tid=OTHER)
    trace.work("backward", 2290, 2300, 2400, tid=OTHER)
    table = analyze.idle(trace.write())
    assert table["idle_ns"].sum() == analyze.gpu("trace.json")["idle_ns"][0] == 1168 * US
    table = table.filter(pl.col("stream_idle_ns") > 0).sort(-pl.col("stream_idle_ns"))
    assert in_us(table, "stream", "cause", "host_activity", "stream_idle_ns") == [
        (7, "late_launch", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 810),
        (7, "other_stream", None, 305),
        (7, "late_launch", "MmBackward0", 200),
        (7, "sync", "log", 100),
        (7, "unknown", None, 50),
        (7, "launch_overhead", None, 3),
    ]


def test_a_single_kernel_has_no_gaps():
    trace = Timeline()
    trace.work("only", 0, 10, 20)
    assert analyze.idle(trace.write()).is_empty()


def test_launches_give_latency_and_queue_depth():
    trace = Timeline()
    trace.work("long", 0, 8, 100)
    trace.work("short", 10, 100, 102)
    trace.work("short", 20, 102, 104)
    trace.work("long", 30, 104, 200)
    trace.work("launched before the trace", None, 0, 50, stream=9)
    columns = ("stream", "launches", "call_ns", "shorter_than_call", "unqueued_latency_ns")
    table = analyze.launches(trace.write())
    assert in_us(table, *columns, "median_latency_ns", "max_latency_ns") == [
        (7, 4, 5, 2, 8, 74, 90)
    ]
    assert table.select("mean_queue_depth", "max_queue_depth").row(0) == (1.75, 3)


def test_work_without_any_launch_is_no_answer():
    trace = Timeline()
    trace.work("gemm", None, 0, 50)
    with pytest.raises(marey.TraceError, match="none of the calls"):
        analyze.launches(trace.write())


def path_of(trace, **options):
    table = analyze.critical_path(trace.write(), **options).sort("start_ns")
    return in_us(table, "kind", "name", "tid", "stream", "time_ns")


def test_the_critical_path_crosses_threads_streams_and_syncs():
    trace = Timeline()
    trace.steps(0, 1000)
    trace.add("aten::mm", 0, 100)
    trace.work("hidden", 10, 20, 90)
    trace.add("autograd::engine::evaluate_function: Mm", 100, 200, tid=OTHER)
    trace.work("backward", 180, 190, 400, tid=OTHER)
    trace.work(ALL_REDUCE, 190, 402, 700, stream=9, tid=OTHER)
    trace.add("aten::add_", 200, 250)
    trace.work("update", 210, 703, 800)
    trace.call("cudaDeviceSynchronize", 250, 810)
    trace.span("log", 810, 950)
    assert path_of(trace) == [
        ("operator", "aten::mm", MAIN, None, 100),
        ("operator", "autograd::engine::evaluate_function: Mm", OTHER, None, 85),
        ("queued", "backward", None, 7, 5),
        ("compute", "backward", None, 7, 210),
        ("queued", ALL_REDUCE, None, 9, 2),
        ("communication", ALL_REDUCE, None, 9, 298),
        ("queued", "update", None, 7, 3),
        ("compute", "update", None, 7, 97),
        ("sync", "cudaDeviceSynchronize", MAIN, None, 10),
        ("host", "log", MAIN, None, 140),
        ("host", None, MAIN, None, 50),
    ]


def test_the_path_stays_on_a_device_that_is_behind_the_host():
    trace = Timeline()
    trace.steps(0, 100, 200)
    trace.work("earlier", 10, 20, 160)
    trace.work("later", 110, 160, 400)
    assert path_of(trace, step=6) == [("compute", "later", None, 7, 240)]


def test_a_collective_on_the_host_is_on_the_path_only_while_it_is_awaited():
    trace = Timeline()
    trace.steps(0, 500)
    trace.span("gloo:all_reduce", 10, 50, OTHER)
    trace.add("aten::mm", 0, 100)
    trace.span("gloo:all_reduce", 80, 400, OTHER)
    trace.add("aten::add_", 400, 500)
    assert path_of(trace) == [
        ("operator", "aten::mm", MAIN, None, 100),
        ("communication", "gloo:all_reduce", OTHER, None, 300),
        ("operator", "aten::add_", MAIN, None, 100),
    ]


def test_a_step_that_is_not_there_is_refused_with_those_that_are():
    trace = Timeline()
    trace.steps(0, 100, 200)
    with pytest.raises(marey.TraceError, match=r"no step 9.*5 to 6"):
        path_of(trace, step=9)


some_work = st.tuples(
    *(st.integers(0, 8).map(lambda n: n * 20) for _ in range(3)), st.integers(7, 9)
)


@given(st.lists(some_work, max_size=6), st.lists(st.integers(0, 300), max_size=3))
@settings(deadline=None, database=None, max_examples=25)
def test_the_parts_add_up_however_odd_the_times(work, syncs):
    trace = Timeline()
    trace.steps(0, 100, 300)
    for launch, start, length, stream in work:
        trace.work("gemm", launch, start, start + length, stream)
    for start in syncs:
        trace.call("cudaDeviceSynchronize", start, start + 60)
    loaded = marey.load(trace.write())
    assert analyze.critical_path(loaded, step=6)["time_ns"].sum() == 200 * US
    table = analyze.steps(loaded).select(PARTS)
    assert table.sum_horizontal().to_list() == [100 * US, 200 * US]
    assert table.min_horizontal().min() >= 0


@pytest.mark.parametrize(
    ("name", "is_collective"),
    [
        ("ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)", True),
        ("_Z21ncclDevKernel_Generic24ncclDevKernelArgsStorage", True),
        ("mscclKernel_Sum_float_LL", True),
        ("void vllm::cross_device_reduce_1stage<half, 8>", True),
        ("void oneShotAllReduceKernel<half>", True),
        ("void deep_ep::intranode::dispatch<8, 768>(int4*)", True),
        ("void deep_ep::layout::get_dispatch_layout<256, 32, 8>(long const*)", False),
        ("void dpsk::ep::internode::cached_notify<false>(int)", True),
        ("_ZN7deep_ep12internode_ll7combineILi3EEEvPv", True),
        ("EpCombineIntraNodeKernel_bf16", True),
        ("kuserbuffers_pushrecv", True),
        ("_combined_routing_compute", False),
        ("triton_poi_fused_add_all_reduce_0", False),
        ("void asyncClearBuffer(float*)", False),
        ("small_reduce_kernel", False),
    ],
)
def test_a_kernel_is_a_collective_only_if_it_communicates(name, is_collective):
    trace = Timeline()
    trace.work(name, 0, 10, 20)
    assert analyze.gpu(trace.write())["communication_ns"][0] == 10 * US * is_collective
    assert is_communication_kernel(name) == is_collective


def test_data_loading_is_unknown_where_no_fetch_was_recognised():
    trace = Timeline()
    trace.steps(0, 100)
    trace.add("aten::mm", 0, 40)
    assert in_us(analyze.steps(trace.write()), "compute_ns", "data_loading_ns") == [(40, None)]


def test_the_stub_after_the_last_step_is_not_the_summarys_median():
    trace = Timeline()
    trace.steps(0, 9000, 9050)
    [process] = marey.load(trace.write()).summary()["processes"]
    assert process["steps"] == {"count": 1, "median_ns": 9000 * US}


def test_a_graph_is_one_call_however_many_kernels_it_launches():
    trace = Timeline()
    trace.work("a", 0, 10, 20)
    trace.work("b", 20, 30, 40)
    place = {"device": 0, "stream": 7, "correlation": trace.call("cudaGraphLaunch", 50, 950)}
    for start in range(1000, 1100, 10):
        trace.add("node", start, start + 5, "kernel", 7, 0, **place)
    assert in_us(analyze.launches(trace.write()), "launches", "call_ns") == [(12, 5)]
