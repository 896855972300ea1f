"""What a ROCm trace holds, through roctracer and through rocprofiler-sdk."""

import json
import textwrap

import pytest
from support import health_counts, only, rocm, rows, run_python
from support.perfetto import import_cleanly, read_export
from support.processes import OUTPUT
from support.rocm import both_back_ends, device_work, kernel_names

import marey

pytestmark = pytest.mark.one_python

WAYS_TO_LAUNCH = ["hipLaunchKernel", "hipModuleLaunchKernel", "hipExtModuleLaunchKernel"]

PRELUDE = """
import json, threading, time
import marey, simulated_hip, stop_scenarios
from simulated_hip import TO_DEVICE, TO_HOST, WITHIN_DEVICE

gpu = stop_scenarios.start_gpu()
"""


def run_on_gpu(back_end, source, **env):
    """Returns what the program printed, as JSON."""
    result = run_python(PRELUDE + textwrap.dedent(source), env=rocm.install(back_end) | env)
    return json.loads(result.stdout or "null")


def traced(back_end, source, **env):
    body = textwrap.indent(textwrap.dedent(source), "    ")
    run_on_gpu(back_end, f"with marey.profile({OUTPUT!r}, python='off'):\n{body}", **env)
    return marey.load(OUTPUT)


def parent_of(trace, row):
    return only(trace, id=row["parent_id"])


@both_back_ends
def test_kernels_copies_and_fills_hang_from_their_calls_and_spans(back_end):
    trace = traced(
        back_end,
        """
        stream = gpu.stream()
        marey.step()
        with marey.span("outer"):
            with marey.span("inner"):
                gpu.launch("_Z5scaleIfEvPT_i", stream, duration_ns=41_000, delay_ns=2_000_000)
            gpu.copy(4096, TO_DEVICE, stream, duration_ns=2000)
            gpu.copy(512, TO_HOST, stream, duration_ns=3000)
            gpu.copy(256, WITHIN_DEVICE, stream, duration_ns=4000)
            gpu.fill(128, stream, duration_ns=5000)
        marey.step()
        gpu.call("hipSetDevice", 0)
        gpu.make_wait(None, stream)
        gpu.synchronise()
        """,
    )
    work = device_work(trace)
    calls = [parent_of(trace, row) for row in work]
    assert [(row["category"], call["name"]) for row, call in zip(work, calls, strict=True)] == [
        ("kernel", "hipLaunchKernel"),
        *[("gpu_memcpy", "hipMemcpyAsync")] * 3,
        ("gpu_memset", "hipMemsetAsync"),
    ]
    assert [parent_of(trace, call)["name"] for call in calls] == ["inner", *["outer"] * 4]
    assert [row["duration_ns"] for row in work] == [41_000, 2000, 3000, 4000, 5000]
    assert work[0]["name"] == "void scale<float>(float*, int)"
    assert [row["name"][:11] for row in work[1:3]] == ["Memcpy HtoD", "Memcpy DtoH"]
    # The sdk sees a copy within a device only as one of HIP's own kernels.
    assert work[3]["name"].startswith("Memcpy DtoD" if back_end == "roctracer" else "Memcpy")
    assert [row["args"]["bytes"] for row in work[1:]] == [4096, 512, 256, 128]
    for row, call in zip(work, calls, strict=True):
        assert call["category"] == "cuda_runtime"
        assert row["correlation"] == call["correlation"] is not None
        assert row["step"] == call["step"] is not None
    assert len({row["stream"] for row in work}) == 1
    assert only(trace, "inner", category="gpu_user_annotation")["stream"] == work[0]["stream"]
    assert [call["name"] for call in rows(trace, category="cuda_runtime")] == [
        "hipStreamCreateWithFlags",
        *(call["name"] for call in calls),
        "hipEventCreate",
        "hipEventRecord",
        "hipStreamWaitEvent",
        "hipDeviceSynchronize",
    ]
    assert health_counts(trace) == {}

    trace.export("trace.json")
    [[(arrows,)]] = import_cleanly("trace.json", "select count(*) from flow")
    assert arrows == 5
    events = read_export("trace.json")["traceEvents"]
    kernel, launch, span = (
        next(each for each in events if each.get("cat") == category and each["name"] == name)
        for category, name in [
            ("kernel", work[0]["name"]),
            ("cuda_runtime", "hipLaunchKernel"),
            ("user_annotation", "inner"),
        ]
    )
    assert (kernel["pid"], kernel["tid"]) == (0, work[0]["stream"])
    assert kernel["args"]["External id"] == span["args"]["External id"]
    assert launch["args"]["External id"] == span["args"]["External id"]
    flow = [each for each in events if each.get("id") == kernel["args"]["correlation"]]
    assert sorted((each["cat"], each["ph"], each["tid"]) for each in flow) == [
        ("ac2g", "f", kernel["tid"]),
        ("ac2g", "s", launch["tid"]),
    ]


@pytest.mark.parametrize(
    ("back_end", "shape"), [("roctracer", (None, None)), ("sdk", ([7, 3, 2], [32, 4, 1]))]
)
def test_only_the_sdk_gives_a_grid_and_it_is_in_blocks_for_every_launch(back_end, shape):
    launch = "gpu.launch('shaped', through=way, grid=(7, 3, 2), block=(32, 4, 1))"
    kernels = rows(traced(back_end, f"for way in {WAYS_TO_LAUNCH}: {launch}"), "shaped")
    shapes = [(kernel["args"].get("grid"), kernel["args"].get("block")) for kernel in kernels]
    assert shapes == [shape] * 3


@both_back_ends
def test_work_has_its_own_stream_and_device_although_hardware_queues_are_shared(back_end):
    trace = traced(
        back_end,
        f"""
        for lane, stream in enumerate([None, *(gpu.stream() for _ in range(5))]):
            for way in {WAYS_TO_LAUNCH}:
                gpu.launch(f"lane{{lane}}", stream, through=way)
            gpu.copy(lane + 1, TO_DEVICE, stream, through="hipMemcpyWithStream")
        gpu.launch("per_thread", through="hipLaunchKernel_spt")
        gpu.launch("per_thread", simulated_hip.PER_THREAD_STREAM)
        gpu.call("hipSetDevice", 1)
        gpu.launch("elsewhere")
        gpu.copy(99, TO_HOST)
        """,
    )
    copies = {row["args"]["bytes"]: row for row in rows(trace, category="gpu_memcpy")}
    streams = []
    for lane in range(6):
        kernels = rows(trace, f"lane{lane}")
        assert [parent_of(trace, kernel)["name"] for kernel in kernels] == WAYS_TO_LAUNCH
        [(device, stream)] = {
            (row["device"], row["stream"]) for row in [*kernels, copies[lane + 1]]
        }
        assert device == 0
        streams.append(stream)
    [per_thread] = {row["stream"] for row in rows(trace, "per_thread")}
    assert streams[0] == 0
    assert len({*streams, per_thread}) == 7
    assert only(trace, "elsewhere")["device"] == copies[99]["device"] == 1


@pytest.mark.parametrize(
    ("back_end", "timestamp_is_zero"), [("roctracer", False), ("roctracer", True), ("sdk", False)]
)
def test_kernels_are_on_our_clock_after_a_suspend(back_end, timestamp_is_zero):
    slept_ns, starts = run_on_gpu(
        back_end,
        f"""
        gpu.set(timestamp_is_zero={timestamp_is_zero})

        def read_both_clocks():
            before, vendor, after = time.time_ns(), simulated_hip.vendor_now(), time.time_ns()
            return after - before, (before + after) // 2, vendor

        starts = []
        with marey.profile({OUTPUT!r}, python="off"):
            for _ in range(3):
                _, unix, vendor = min(read_both_clocks() for _ in range(50))
                gpu.launch("timed", start_ns=vendor + 20_000_000)
                starts.append(unix + 20_000_000)
                gpu.synchronise()
        print(json.dumps([simulated_hip.vendor_now() - time.monotonic_ns(), starts]))
        """,
    )
    assert slept_ns > 3600e9
    kernels = rows(marey.load(OUTPUT), "timed")
    errors = [kernel["start_ns"] - start for kernel, start in zip(kernels, starts, strict=True)]
    assert max(map(abs, errors)) < 500_000


@pytest.mark.parametrize(
    ("back_end", "release", "tracer", "library", "version"),
    [
        ("roctracer", 6, "roctracer", "libroctracer64", 4.1),
        ("sdk", 7, "rocprofiler-sdk", "librocprofiler-sdk", 1.0),
    ],
)
def test_versions_are_read_at_run_time(back_end, release, tracer, library, version):
    rocm.place(rocm.build("librccl.so.1", "rccl.c"))
    run_on_gpu(
        back_end,
        f"""
        simulated_hip.load("librccl.so.1")
        with marey.profile({OUTPUT!r}, python="off"):
            pass
        """,
    )
    marey.load(OUTPUT).export("trace.json")
    exported = read_export("trace.json")
    assert exported[f"{tracer}_version"] == version
    assert f"/rocm/lib/{library}.so" in exported[f"{tracer}_path"]
    assert exported["hip_runtime_version"] == rocm.HIP_VERSIONS[release]
    assert exported["hip_driver_version"] == rocm.HIP_VERSIONS[release] + 1
    assert exported["nccl_version"] == "2.26.6"
    assert "cupti_version" not in exported
    first, second = exported["deviceProperties"]
    assert (
        first.items()
        >= {
            "id": 0,
            "name": "Simulated Instinct",
            "totalGlobalMem": 192 << 30,
            "computeMajor": 9,
            "computeMinor": 4,
            "maxThreadsPerBlock": 1024,
            "maxThreadsPerMultiprocessor": 2048,
            "regsPerBlock": 65536,
            "warpSize": 64,
            "sharedMemPerBlock": 32768,
            "numSms": 304,
        }.items()
    )
    assert (second["id"], second["numSms"]) == (1, 303)


@both_back_ends
def test_odd_records_are_counted_and_spoil_no_other(back_end):
    trace = traced(
        back_end,
        """
        gpu.launch("hidden", nameless=True, duration_ns=7000)
        gpu.launch("untimed", untimed=True)
        gpu.launch("early", start_ns=simulated_hip.vendor_now() - 50_000_000)
        gpu.launch("plain")
        gpu.launch("novel", unheard_of=True)
        gpu.synchronise()
        """,
        MAREY_GPU_WAIT="200ms",
    )
    nameless = only(trace, category="kernel", duration_ns=7000)
    assert nameless["name"]
    assert kernel_names(trace) == sorted([nameless["name"], "early", "plain"])
    counts = health_counts(trace)
    assert counts.pop("gpu_work_missing") == 1  # The launch that the unknown record answers.
    assert counts == {"gpu_untimed": 1, "gpu_before_launch": 1, "gpu_unknown_records": 1}


def test_the_sdks_running_total_of_drops_is_counted_once():
    trace = traced(
        "sdk",
        """
        gpu.set(records_dropped=5)
        for _ in range(3):
            gpu.launch("kept", fills_buffer=True)
            gpu.wait_until_idle()
        """,
    )
    assert health_counts(trace) == {"gpu_dropped": 5}


@both_back_ends
def test_many_threads_fill_many_buffers_and_lose_nothing(back_end):
    trace = traced(
        back_end,
        """
        def work(name):
            stream = gpu.stream()
            with marey.span(name):
                for _ in range(2500):
                    gpu.launch(name, stream)

        threads = [threading.Thread(target=work, args=(f"worker{n}",)) for n in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        """,
    )
    events = trace.events
    calls = events.select(parent_id="id", span_id="parent_id")
    spans = events.select(span_id="id", span="name")
    kernels = events.filter(category="kernel").join(calls, on="parent_id").join(spans, on="span_id")
    lanes = kernels.group_by("name", "span", "stream").len().drop("stream")
    assert sorted(lanes.rows()) == [(f"worker{n}", f"worker{n}", 2500) for n in range(4)]
    assert health_counts(trace) == {}


@both_back_ends
def test_overlapping_captures_get_their_own_work_and_the_last_stop_disables_tracing(back_end):
    states = run_on_gpu(
        back_end,
        """
        states = [gpu.is_traced()]
        with marey.profile("process.marey", python="off"):
            gpu.launch("before")
            with marey.profile("thread.marey", python="off", scope="thread"):
                gpu.launch("during", delay_ns=5_000_000)
                other = threading.Thread(target=gpu.launch, args=("other_thread",))
                other.start()
                other.join()
            states.append(gpu.is_traced())
            gpu.launch("after")
        states.append(gpu.is_traced())
        print(json.dumps(states))
        """,
    )
    assert states == [False, True, False]
    assert kernel_names(marey.load("thread.marey")) == ["during"]
    assert kernel_names(marey.load("process.marey")) == [
        "after",
        "before",
        "during",
        "other_thread",
    ]


@both_back_ends
def test_stop_synchronises_only_to_release_records_that_are_held_back(back_end):
    all_delivered, held_back = run_on_gpu(
        back_end,
        """
        syncs = []
        for holds_records_back in (False, True):
            gpu.set(holds_records_back=holds_records_back)
            with marey.profile(f"{holds_records_back}.marey", python="off"):
                gpu.launch("any")
                gpu.wait_until_idle()
            syncs.append(gpu["syncs"])
        print(json.dumps(syncs))
        """,
    )
    assert (all_delivered, held_back > 0) == (0, back_end == "roctracer")


@both_back_ends
def test_a_flush_that_never_returns_cannot_block_stop(back_end):
    trace = traced(
        back_end,
        """
        gpu.set(flush_blocks=True)
        with marey.span("cpu_work"):
            gpu.launch("never_reported")
        """,
        MAREY_GPU_WAIT="50ms",
    )
    assert only(trace, "cpu_work", category="user_annotation")["finished"]
    assert {"gpu_stuck", "gpu_unflushed"} == health_counts(trace).keys()


@both_back_ends
def test_key_averages_has_the_device_time_of_each_cycle(back_end):
    cycles = run_on_gpu(
        back_end,
        """
        import marey.torch_profiler as profiler

        def ready(profile):
            averages = profile.key_averages()
            cycles.append({row.key: row.self_device_time_total for row in averages}["slow"])

        cycles = []
        schedule = profiler.schedule(wait=0, warmup=1, active=1, repeat=2)
        activities = [profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.CUDA]
        profile = profiler.profile(activities=activities, schedule=schedule, on_trace_ready=ready)
        with profile:
            for step in range(1, 5):
                gpu.launch("slow", delay_ns=10_000_000, duration_ns=step * 100_000)
                profile.step()
        print(json.dumps(cycles))
        """,
    )
    assert cycles == pytest.approx([200, 400], abs=0.1)


@both_back_ends
def test_devices_have_hips_numbers_when_they_are_reordered(back_end):
    trace = traced(back_end, "gpu.launch('any'); gpu.copy(8, TO_HOST)", HIP_VISIBLE_DEVICES="1,0")
    assert [row["device"] for row in device_work(trace)] == [0, 0]


@both_back_ends
def test_a_forked_child_leaves_its_parents_gpu_alone(back_end):
    trace = traced(
        back_end,
        """
        import os, sys
        gpu.launch("before", delay_ns=20_000_000)
        if (child := os.fork()) == 0:
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        gpu.launch("after")
        """,
    )
    assert (kernel_names(trace), health_counts(trace)) == (["after", "before"], {})


@pytest.mark.torch
def test_kernels_find_their_operator_and_module():
    run_on_gpu(
        "sdk",
        f"""
        import torch

        def scale(x):
            gpu.launch("scale_kernel")
            return x.clone()

        library = torch.library.Library("simulated", "DEF")
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", scale, "CPU")

        class Scale(torch.nn.Module):
            def forward(self, x):
                return torch.ops.simulated.scale(x)

        model = torch.nn.Sequential(Scale())
        with marey.profile({OUTPUT!r}, python="off", shapes=True):
            model(torch.ones(1))
        """,
    )
    trace = marey.load(OUTPUT)
    kernel = only(trace, "scale_kernel")
    assert parent_of(trace, parent_of(trace, kernel))["name"] == "simulated::scale"
    assert kernel["args"]["Module Hierarchy"] == "Sequential_0/Scale_0"


@both_back_ends
def test_launches_with_no_device_work_are_named_but_not_those_of_a_graph_capture(back_end):
    trace = traced(
        back_end,
        """
        stream = gpu.stream()
        gpu.begin_graph(stream)
        gpu.launch("node", stream)
        graph = gpu.end_graph(stream)
        gpu.launch_graph(graph, stream)
        gpu.set(loses_graph_work=True, kernels_to_lose=2)
        for _ in range(3):
            gpu.launch_graph(graph, stream)
            gpu.launch("plain", stream)
        """,
    )
    assert kernel_names(trace) == ["node", "plain"]
    assert health_counts(trace) == {"gpu_work_missing": 5}


@both_back_ends
def test_a_capture_wholly_inside_a_graph_capture_misses_nothing(back_end):
    source = f"""
        stream = gpu.stream()
        gpu.begin_graph(stream)
        with marey.profile({OUTPUT!r}, python="off"):
            gpu.launch("node", stream)
        gpu.end_graph(stream)
    """
    run_on_gpu(back_end, source)
    assert health_counts(marey.load(OUTPUT)) == {}


def test_a_copy_that_a_kernel_makes_has_the_direction_of_its_call():
    trace = traced(
        "sdk",
        """
        gpu.set(copies_with_kernels=True)
        for direction in (TO_DEVICE, TO_HOST, WITHIN_DEVICE):
            gpu.copy(64, direction)
        """,
    )
    assert [row["name"] for row in device_work(trace)] == [
        "Memcpy HtoD (Host -> Device)",
        "Memcpy DtoH (Device -> Host)",
        "Memcpy DtoD (Device -> Device)",
    ]


@pytest.mark.parametrize(
    ("back_end", "is_for_sdk"), [("roctracer", False), ("sdk", False), ("sdk", True)]
)
def test_roctx_ranges_and_marks_are_recorded_and_own_their_kernels(back_end, is_for_sdk):
    library = rocm.place(rocm.roctx_library(back_end, is_for_sdk))
    source = f"""
        roctx = simulated_hip.load({library.name!r})
        roctx.roctxRangePushA(b"before")
        with marey.profile({OUTPUT!r}, python="off"):
            started = roctx.roctxRangeStartA(b"started")
            roctx.roctxRangePushA(b"outer")
            roctx.roctxRangePushA(b"inner")
            gpu.launch("any")
            roctx.roctxRangePop()
            roctx.roctxMarkA(b"mark")
            roctx.roctxRangePop()
            roctx.roctxRangePop()
            thread = threading.Thread(target=roctx.roctxRangeStop, args=[started])
            thread.start()
            thread.join()
    """
    run_on_gpu(back_end, source)
    trace = marey.load(OUTPUT)
    spans = rows(trace, category="user_annotation")
    assert [row["name"] for row in spans] == ["started", "outer", "inner"]
    assert parent_of(trace, parent_of(trace, only(trace, "any"))) == spans[2]
    assert parent_of(trace, spans[2]) == parent_of(trace, only(trace, "mark")) == spans[1]
    assert health_counts(trace) == {}
