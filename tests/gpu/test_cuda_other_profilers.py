"""CUPTI serves one client, so marey hands it to any profiler that the program starts."""

import textwrap

import pytest
from support import health_counts, only, run_python
from support.cuda import (
    RELEASES,
    ancestry,
    linked_profiler_library,
    real_cupti,
    record_on_gpu,
    work_names,
)

import marey

HELPERS = """
import ctypes

def wait_until_marey_is_back():
    gpu.wait_until(lambda: gpu.read("enabled_kinds") > 1)
    flushes = gpu.read("flushes")
    gpu.wait_until(lambda: gpu.read("flushes") > flushes)

def profile_with(profiler):
    assert profiler.start() == 0
    for _ in range(3):
        gpu.launch("theirs")
    gpu.synchronize()
    profiler.stop()
    assert (profiler.launches_seen(), profiler.kernels_seen()) == (3, 3)
"""


def record_beside(source, binding="now", **variables):
    library = f"PROFILER = {str(linked_profiler_library(binding))!r}\n"
    return record_on_gpu(HELPERS + library + textwrap.dedent(source), **variables)


def gpu_health(trace):
    return {code: count for code, count in health_counts(trace).items() if "gpu" in code}


def assert_linked(trace, name):
    assert ancestry(trace, only(trace, name)) == ["cudaLaunchKernel"]


@pytest.mark.parametrize(
    ("binding", "before"),
    [
        ("now", ""),
        ("lazy", ""),
        ("now", "ctypes.CDLL(PROFILER)"),
        ("lazy", "ctypes.CDLL(PROFILER)"),
        ("lazy", "profile_with(ctypes.CDLL(PROFILER))"),
        (
            "lazy",
            "cupti = ctypes.CDLL(os.environ['MAREY_CUPTI_LIBRARY']);"
            "ctypes.CDLL(PROFILER).look_up_cupti(ctypes.c_void_p(cupti._handle))",
        ),
    ],
    ids=["loaded later", "bound later", "bound", "not yet bound", "has run", "has looked it up"],
)
def test_a_profiler_that_the_program_starts_works_and_marey_comes_back(binding, before):
    source = f"""
        {before}
        with capture():
            for name in ("first", "second"):
                gpu.launch(name, duration_ns=30_000_000)
                # Through PyDLL it holds the GIL all the while, as a framework's bindings may.
                profile_with(ctypes.PyDLL(PROFILER))
                wait_until_marey_is_back()
            gpu.launch("last")
        assert gpu.read("enabled_kinds") == gpu.read("subscribers") == 0
    """
    trace = record_beside(source, binding)
    assert work_names(trace) == ["first", "second", "last"]
    assert_linked(trace, "last")
    assert health_counts(trace) == {"gpu_yielded": 1}


def test_a_capture_that_ends_or_begins_under_another_profiler_leaves_it_alone():
    source = """
        profiler = ctypes.CDLL(PROFILER)
        with capture("ends"):
            assert profiler.start() == 0
            gpu.launch("theirs")
        with capture():
            gpu.launch("theirs")
            gpu.synchronize()
            profiler.stop()
            assert profiler.kernels_seen() == 2
            wait_until_marey_is_back()
            gpu.launch("ours")
    """
    trace, ends = record_beside(source), marey.load("ends.marey")
    assert (work_names(trace), health_counts(trace)) == (["ours"], {"gpu_yielded": 1})
    assert (work_names(ends), health_counts(ends)) == ([], {"gpu_yielded": 1})


def test_the_first_capture_waits_for_a_profiler_that_was_there_before_it():
    source = """
        profiler = ctypes.CDLL(PROFILER)
        assert profiler.start() == 0
        with capture():
            gpu.launch("theirs")
            gpu.synchronize()
            profiler.stop()
            assert profiler.kernels_seen() == 1
            wait_until_marey_is_back()
            gpu.launch("ours")
    """
    trace = record_beside(source)
    assert work_names(trace) == ["ours"]
    assert health_counts(trace).keys() - {"gpu_yielded"} == {"gpu_unavailable"}


def test_a_profiler_that_came_and_went_between_captures_costs_the_next_nothing():
    source = """
        with capture("earlier"):
            pass
        profile_with(ctypes.CDLL(PROFILER))
        with capture():
            gpu.launch("ours")
    """
    trace = record_beside(source)
    assert (work_names(trace), health_counts(trace)) == (["ours"], {})


def test_a_profiler_that_never_subscribes_keeps_its_buffers_on_any_thread():
    """Kineto is like this when dynolog starts it, which no hook in torch sees."""
    source = """
        from other_profiler import OtherProfiler

        with capture():
            gpu.launch("before", duration_ns=30_000_000)
            kineto = OtherProfiler()
            thread = threading.Thread(target=kineto.start)
            thread.start()
            thread.join()
            theirs = [gpu.launch("theirs")]
            gpu.synchronize()
            kineto.stop()
            wait_until_marey_is_back()
            gpu.launch("between")
            kineto.cupti.cuptiActivityEnable(10)  # With the callbacks that it gave before.
            theirs.append(gpu.launch("theirs"))
            gpu.synchronize()
            kineto.stop()
        assert (kineto.correlations, kineto.foreign_buffers) == (theirs, 0)
    """
    trace = record_beside(source)
    assert (work_names(trace), health_counts(trace)) == (["before", "between"], {"gpu_yielded": 1})


def test_a_hung_gpu_holds_another_profiler_up_only_until_the_deadline():
    source = """
        with gpu.held(20), capture():
            gpu.launch("hung", stream=20)
            assert ctypes.CDLL(PROFILER).start() == 0
    """
    trace = record_beside(source, MAREY_GPU_WAIT="10ms")
    assert health_counts(trace) == {"gpu_yielded": 1, "gpu_unflushed": 1}


@pytest.mark.torch
@pytest.mark.parametrize("indent", ["    ", ""], ids=["before the stop ends", "after it"])
def test_marey_outlives_the_teardown_that_follows_torch_profiler(indent):
    source = f"""
        import torch
        kineto = ctypes.CDLL(PROFILER)
        with capture():
            with torch.profiler.profile():
                pass
            {indent}assert kineto.tear_down_after_next_call() == 0
            gpu.allocate(8)
            assert gpu.read("finalisations") == 1
            wait_until_marey_is_back()
            gpu.launch("after")
    """
    trace = record_beside(source)
    assert_linked(trace, "after")
    assert gpu_health(trace).keys() - {"gpu_unlinked"} == {"gpu_yielded"}


@pytest.mark.torch
def test_a_first_capture_during_torch_profilers_warm_up_leaves_cupti_to_it():
    source = """
        import torch
        from other_profiler import OtherProfiler

        kineto = OtherProfiler()
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=1)
        profiler = torch.profiler.profile(schedule=schedule)
        profiler.start()
        kineto.start()
        with capture():
            profiler.step()
            theirs = gpu.launch("theirs")
            gpu.synchronize()
            kineto.stop()
            profiler.stop()
            gpu.launch("after")
        assert kineto.correlations == [theirs]
    """
    trace = record_beside(source)
    assert (work_names(trace), gpu_health(trace)) == (["after"], {"gpu_yielded": 1})


@pytest.mark.torch
def test_a_capture_inside_emit_nvtx_has_the_gpu():
    source = """
        import torch

        # That is all that emit_nvtx shows of itself, and it cannot run without CUDA.
        torch.autograd.profiler._run_on_profiler_start()
        with capture():
            gpu.launch()
    """
    trace = record_beside(source)
    assert (work_names(trace), gpu_health(trace)) == (["kernel"], {})


@pytest.mark.parametrize("release", RELEASES)
def test_nvidias_own_library_can_be_redirected(release):
    source = f"""
        import ctypes
        from marey import _native

        def look_and_call():
            register = cupti["cuptiActivityRegisterCallbacks"]
            callback = ctypes.CFUNCTYPE(None)(print)
            statuses = register(callback, callback), register(None, None)
            return ctypes.cast(register, ctypes.c_void_p).value, statuses

        cupti = ctypes.CDLL({str(real_cupti(release))!r})
        original, statuses = look_and_call()
        _native.connect_cupti(cupti._handle, 28)
        replacement, redirected_statuses = look_and_call()
        print(original != replacement, statuses == redirected_statuses, statuses[0])
    """
    assert run_python(source).stdout == "True True 0\n"
