"""Whatever is wrong with CUDA, the program runs on, and health and `marey doctor` say why."""

import ctypes.util
import os
from pathlib import Path

import pytest
from support import health_counts, only, rows, run_marey, run_python
from support.cuda import (
    CUPTI_VERSIONS,
    RELEASES,
    cupti_library,
    environment,
    message_of,
    real_cupti,
    record_on_gpu,
    run_on_gpu,
    skip_if_cupti_12_is_installed,
    version_library,
    work_names,
)

import marey

pytestmark = pytest.mark.one_python

WORK = """
    with capture(), marey.span("work"):
        gpu.launch()
    assert gpu.read("enabled_kinds") == gpu.read("subscribers") == 0
"""

# What is wrong, and a word that the explanation must hold.
FAULTS = {
    "a setting that names no file": ({"MAREY_CUPTI_LIBRARY": "/no/libcupti.so"}, "/no/libcupti.so"),
    "a version too old": ({"cupti_version": 12}, "version"),
    "a version too new": ({"cupti_version": 990000}, "990000"),
    "a version that can crash or hang": ({"cupti_version": 130000}, "13.0.85"),
    "another profiler": ({"has_other_subscriber": 1}, "another"),
    "an error on enabling": ({"enable_error": 35}, "privileges"),
}

without_driver = pytest.mark.skipif(
    ctypes.util.find_library("cuda") is not None, reason="this machine has a CUDA driver"
)


def assert_only_the_cpu_is_traced(result, word):
    trace = marey.load("out.marey")
    assert only(trace, "work")["finished"]
    assert work_names(trace) == []
    assert health_counts(trace) == {"gpu_unavailable": 1}
    assert word in message_of(trace, "gpu_unavailable").lower()
    assert result.stderr.count("RuntimeWarning") == 1


def doctors_verdict(env):
    Path("torch.py").write_text("raise ImportError('importing the real one takes seconds')")
    output = run_marey("doctor", env={**env, "PYTHONPATH": os.getcwd()}).stdout
    [line] = [line for line in output.splitlines() if line.startswith("cuda ")]
    return line


@pytest.mark.parametrize("fault", FAULTS)
def test_a_gpu_that_cannot_be_traced_is_explained(fault):
    variables, word = FAULTS[fault]
    assert_only_the_cpu_is_traced(run_on_gpu(WORK, **variables), word)
    assert word in doctors_verdict(environment(allows_cu_init=1, **variables)).lower()


def test_a_missing_library_is_explained():
    skip_if_cupti_12_is_installed()
    assert_only_the_cpu_is_traced(run_on_gpu(WORK, release=None, driver_version=12090), "cupti")
    verdict = doctors_verdict(environment(None, allows_cu_init=1, driver_version=12090))
    assert "pip install nvidia-cuda-cupti-cu12" in verdict


def test_a_library_that_is_not_cupti_is_explained():
    impostor = version_library("libcupti.so.13", "somethingElse", 0)
    assert_only_the_cpu_is_traced(run_on_gpu(WORK, MAREY_CUPTI_LIBRARY=impostor), "cupti")


def test_the_next_capture_tries_again():
    source = """
        with capture("refused"):
            gpu.configure(has_other_subscriber=0)
        with capture():
            gpu.launch()
    """
    trace = record_on_gpu(source, has_other_subscriber=1)
    assert (work_names(trace), health_counts(trace)) == (["kernel"], {})


@pytest.mark.parametrize("release", RELEASES)
def test_doctor_names_the_library_and_its_version(release):
    verdict = doctors_verdict(environment(release, allows_cu_init=1))
    assert str(cupti_library(release)) in verdict
    assert str(CUPTI_VERSIONS[release]) in verdict.replace(str(cupti_library(release)), "")


@without_driver
@pytest.mark.parametrize("release", ["12.9", "13.0", "13.2", "13.5"])
def test_the_real_library_without_a_driver_gives_a_cpu_trace_and_a_reason(release):
    source = """
        import ctypes, os, marey
        ctypes.CDLL(os.environ["MAREY_CUPTI_LIBRARY"])
        with marey.profile("out.marey", sources=["cuda"]), marey.span("work"):
            pass
    """
    env = {"MAREY_CUPTI_LIBRARY": str(real_cupti(release))}
    assert "driver" in run_python(source, env=env).stderr
    trace = marey.load("out.marey")
    assert only(trace, "work")["finished"]
    assert "driver" in message_of(trace, "source_unavailable")
    if release == "13.2":  # The one that crashes when it is asked anything.
        assert "driver" in doctors_verdict(env)


@without_driver
def test_a_machine_without_a_gpu_gets_no_warning():
    assert run_python("import marey\nwith marey.profile('out.marey'): pass").stderr == ""
    assert health_counts(marey.load("out.marey")) == {}


@pytest.mark.parametrize("release", RELEASES)
def test_a_record_of_a_kind_that_was_not_asked_for_is_skipped_and_counted(release):
    source = """
        with capture():
            gpu.launch("before")
            gpu.report_record_of_kind(12)
            gpu.launch("after")
    """
    trace = record_on_gpu(source, release)
    assert work_names(trace) == ["before", "after"]
    assert health_counts(trace) == {"gpu_unknown_records": 1}


@pytest.mark.parametrize("release", RELEASES)
def test_a_record_that_cupti_cannot_step_over_costs_only_itself(release):
    source = """
        with capture():
            with gpu.held(7):
                gpu.launch("before")
                gpu.report_record_of_kind(9999)
                gpu.launch("behind it")
            gpu.launch("next buffer")
            gpu.synchronize()
    """
    trace = record_on_gpu(source, release, records_per_buffer=3)
    assert work_names(trace) == ["before", "behind it", "next buffer"]
    assert health_counts(trace) == {"gpu_unknown_records": 1}


@pytest.mark.parametrize("release", RELEASES)
def test_finished_work_behind_an_incomplete_record_is_kept(release):
    source = """
        with gpu.held(20), capture():
            gpu.launch("hung", stream=20)
            gpu.launch("first")
            gpu.copy(8, stream=20)
            gpu.launch("hung", stream=20)
            gpu.copy(16)
            gpu.fill(32, stream=20)
            gpu.fill(64)
            gpu.launch("last")
            gpu.launch("hung", stream=20)
            gpu.synchronize(7)
    """
    trace = record_on_gpu(source, release, forces_incomplete_records=1, MAREY_GPU_WAIT="10ms")
    transfers = ["Memcpy HtoD (Pageable -> Device)", "Memset (Device)"]
    assert work_names(trace) == ["first", *transfers, "last"]
    assert health_counts(trace) == {"gpu_unflushed": 5}


def test_records_of_events_that_another_tool_left_on_are_no_loss():
    source = """
        import ctypes
        ctypes.CDLL(os.environ["MAREY_CUPTI_LIBRARY"]).cuptiActivityEnable(38)
        with capture():
            gpu.record_event(1, 7)
            gpu.launch()
            gpu.synchronize()
    """
    trace = record_on_gpu(source)
    assert (only(trace, category="cuda_sync")["name"], health_counts(trace)) == ("Context Sync", {})


def test_launches_that_left_no_record_are_named_but_not_those_of_a_graph_capture():
    source = """
        with capture():
            gpu.begin_capture(20)
            gpu.launch("node", stream=20)
            graph = gpu.end_capture(20)
            gpu.launch_graph(graph)
            gpu.configure(loses_graph_work=1, records_to_lose=2)
            for _ in range(3):
                gpu.launch_graph(graph)
                gpu.launch()
            gpu.synchronize()
    """
    trace = record_on_gpu(source, MAREY_GPU_WAIT="10ms")
    assert work_names(trace) == ["node", "kernel"]
    assert health_counts(trace) == {"gpu_work_missing": 5}


def test_lost_launches_are_all_counted_even_once_they_have_left_the_table():
    source = """
        with capture():
            gpu.launch_many([gpu.kernel(duration_ns=1)], 200_000)
    """
    trace = record_on_gpu(source, records_to_lose=200_000, MAREY_GPU_WAIT="10ms")
    assert health_counts(trace) == {"gpu_work_missing": 200_000}


def test_kernels_are_never_traced_without_copies_and_sets_and_cupti_is_never_finalised():
    source = (
        WORK + "    assert gpu.read('has_traced_kernels_alone') == gpu.read('finalisations') == 0"
    )
    assert work_names(record_on_gpu(source)) == ["kernel"]


def test_kernels_without_timestamps_are_counted_and_not_waited_for():
    source = "with capture():\n    for name in 'abc': gpu.launch(name)"
    trace = record_on_gpu(source, records_to_leave_untimed=2)
    assert (work_names(trace), health_counts(trace)) == (["c"], {"gpu_untimed": 2})


def test_drops_are_added_up_over_many_readings():
    source = """
        with capture():
            for round in range(1, 4):
                gpu.configure(records_to_drop=2)
                for name in ("dropped", "dropped", "kept"):
                    gpu.launch(name)
                gpu.wait_until(lambda: gpu.read("delivered_records") == round)
    """
    trace = record_on_gpu(source, records_per_buffer=1, MAREY_GPU_WAIT="10ms")
    assert work_names(trace) == ["kept"] * 3
    assert health_counts(trace)["gpu_dropped"] == 6


@pytest.mark.parametrize(("release", "version"), [("12.9", 26), ("12.9", 0), ("13.0", 0)])
def test_a_full_pool_is_bounded_counted_and_recovered_from(release, version):
    source = """
        with capture():
            with gpu.held(7):
                gpu.launch_many([gpu.kernel("crowd", duration_ns=10)], 2000)
            gpu.wait_until(lambda: gpu.read("buffers_on_loan") == 0)
            gpu.launch("later")
            gpu.synchronize()
    """
    variables = {"cupti_version": version, "records_per_buffer": 1, "MAREY_GPU_WAIT": "10ms"}
    trace = record_on_gpu(source, release, **variables)
    kept = len(rows(trace, "crowd"))
    assert 0 < kept <= 512
    assert health_counts(trace)["gpu_dropped"] == 2000 - kept
    assert only(trace, "later")


def test_a_buffer_that_another_tool_left_with_cupti_is_not_taken_for_ours():
    source = """
        from other_profiler import OtherProfiler
        other = OtherProfiler()
        other.start()
        gpu.launch("theirs")
        gpu.synchronize()
        with capture():
            gpu.wait_until(lambda: gpu.read("buffers_on_loan") == 0)
            gpu.launch("ours")
    """
    assert work_names(record_on_gpu(source)) == ["ours"]


def test_a_bad_deadline_is_reported_and_the_default_is_used():
    assert "MAREY_GPU_WAIT" in run_on_gpu(WORK, MAREY_GPU_WAIT="soon").stderr
    assert work_names(marey.load("out.marey")) == ["kernel"]
