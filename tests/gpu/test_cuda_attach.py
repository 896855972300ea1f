"""When marey takes CUPTI, which copy it takes, and when it lets go."""

import shutil
import signal
from pathlib import Path

import pytest
from support import health_counts, only, rows, run_marey, write_script
from support.cuda import (
    RELEASES,
    cupti_library,
    environment,
    program,
    record_on_gpu,
    run_on_gpu,
    skip_if_cupti_12_is_installed,
    version_library,
    work_names,
)
from support.processes import finish, hear, started_python, wait_until

import marey

ONE_KERNEL = "with capture():\n    gpu.launch()"
PLACES = ["setting", "loaded", "wheel/nvidia/cuda_cupti/lib", "toolkit/lib64", "loader"]


def install_cupti(folder, release="12.9"):
    Path(folder).mkdir(parents=True)
    return Path(shutil.copy(cupti_library(release), folder)).resolve()


@pytest.mark.parametrize("first", range(len(PLACES)), ids=PLACES)
def test_the_library_comes_from_the_first_place_that_has_one(first):
    skip_if_cupti_12_is_installed()
    copies = {place.partition("/")[0]: install_cupti(place) for place in PLACES[first:]}
    source = f"""
        import ctypes
        sys.path.insert(0, os.path.abspath("wheel"))
        if os.path.isdir("loaded"):
            ctypes.CDLL(os.path.abspath("loaded/libcupti.so.12"))
        with capture():
            gpu.launch()
        # A second copy would be a second CUPTI, which knows nothing of the first.
        mapped = {{line.split()[-1] for line in open("/proc/self/maps") if "libcupti" in line}}
        ours = [path for path in mapped if path.startswith(os.getcwd())]
        assert len(ours) == {2 if first == 0 else 1}, ours
    """
    trace = record_on_gpu(
        source,
        release=None,
        driver_version=12090,
        CUDA_HOME=Path("toolkit").resolve(),
        LD_LIBRARY_PATH=f"{environment()['LD_LIBRARY_PATH']}:{copies['loader'].parent}",
        **({"MAREY_CUPTI_LIBRARY": copies["setting"]} if "setting" in copies else {}),
    )
    assert trace.metadata["cupti_path"] == str(next(iter(copies.values())))
    assert work_names(trace) == ["kernel"]


@pytest.mark.parametrize(
    ("runtime", "driver", "expected"),
    [(12090, 13000, "12.9"), (None, 12090, "12.9"), (None, 13000, "13.0")],
)
def test_the_wheel_matches_the_runtime_or_else_the_driver(runtime, driver, expected):
    wheels = {
        "12.9": install_cupti("wheels/nvidia/cuda_cupti/lib", "12.9"),
        "13.0": install_cupti("wheels/nvidia/cu13/lib", "13.0"),
    }
    source = "import ctypes\nsys.path.insert(0, os.path.abspath('wheels'))\n"
    if runtime:
        library = version_library("libcudart.so.12", "cudaRuntimeGetVersion", runtime)
        source += f"ctypes.CDLL('{library}')\n"
    trace = record_on_gpu(source + ONE_KERNEL, release=None, driver_version=driver)
    assert trace.metadata["cupti_path"] == str(wheels[expected])


def test_cupti_is_not_even_loaded_while_the_driver_is_uninitialised():
    source = """
        with capture(), marey.span("work"):
            gpu.wait_until(lambda: gpu.read("device_count_queries") > 2)
            assert "libcupti" not in open("/proc/self/maps").read()
    """
    assert run_on_gpu(source, is_initialised=False).stderr == ""
    assert health_counts(marey.load("out.marey")) == {}


@pytest.mark.parametrize("release", RELEASES)
def test_a_driver_that_starts_later_is_attached_and_the_gap_is_stated(release):
    source = """
        with capture():
            gpu.initialise()
            gpu.wait_until_traced()
            gpu.launch("traced")
    """
    assert run_on_gpu(source, release, is_initialised=False).stderr == ""
    trace = marey.load("out.marey")
    assert work_names(trace) == ["traced"]
    assert list(health_counts(trace)) == ["gpu_late_start"]
    assert trace.metadata["deviceProperties"]


def test_marey_run_traces_a_program_that_knows_nothing_of_it():
    source = """
        import simulated_gpu as gpu
        gpu.initialise()
        gpu.wait_until_traced()
        gpu.launch("still running at exit", duration_ns=50_000_000)
    """
    result = run_marey("run", "-o", "out.marey", write_script(source), env=environment())
    assert work_names(marey.load("out.marey")) == ["still running at exit"]
    assert "still running at exit" in result.stderr


@pytest.mark.parametrize("release", RELEASES)
def test_nothing_stays_enabled_after_the_last_stop(release):
    source = """
        def state():
            return [gpu.read(name) for name in ("enabled_kinds", "subscribers", "buffers_on_loan")]

        for name in ("first", "out"):
            outer = capture(name).start()
            with capture(f"inside {name}"):
                gpu.launch("both")
            assert all(state()[:2])
            gpu.launch("outer only")
            outer.stop()
            assert state() == [0, 0, 0]
            gpu.launch("neither")
            assert state() == [0, 0, 0]
    """
    trace = record_on_gpu(source, release)
    assert work_names(trace) == work_names(marey.load("first.marey")) == ["both", "outer only"]
    assert health_counts(trace) == {}


@pytest.mark.parametrize(
    ("options", "variables"), [("sources=['gc']", {}), ("", {"MAREY_DISABLE": "cuda"})]
)
def test_cupti_is_left_alone_when_the_source_is_off(options, variables):
    source = f"""
        with capture({options}):
            gpu.launch()
        assert gpu.read("cupti_calls") == 0
    """
    assert work_names(record_on_gpu(source, **variables)) == []


def test_a_child_forked_before_the_driver_starts_can_use_the_gpu():
    source = """
        import multiprocessing

        def use_gpu(name):
            gpu.initialise()
            gpu.wait_until_traced()
            gpu.launch(name)

        with capture():
            gpu.wait_until(lambda: gpu.read("device_count_queries") > 1)
            child = multiprocessing.get_context("fork").Process(target=use_gpu, args=["child"])
            child.start()
            child.join()
            assert child.exitcode == 0
            use_gpu("parent")
    """
    trace = record_on_gpu(source, is_initialised=False)
    kernels = rows(trace, category="kernel")
    assert [row["name"] for row in kernels] == ["child", "parent"]
    calls = rows(trace, "cudaLaunchKernel")
    assert [row["parent_id"] for row in kernels] == [row["id"] for row in calls]
    assert list(health_counts(trace)) == ["gpu_late_start"]


def test_a_child_forked_afterwards_never_touches_cupti_or_waits_for_its_parents_work():
    source = """
        with capture() as live, gpu.held(20):
            gpu.launch("running", stream=20)
            for number in range(10):
                gpu.launch_many([gpu.kernel("busy", duration_ns=10)], 100)
                if os.fork() == 0:
                    with capture(f"child {number}"):
                        marey.mark("child")
                    live.stop()
                    os._exit(0)
                assert os.wait()[1] == 0
    """
    trace = record_on_gpu(source, records_per_buffer=7)
    assert work_names(trace) == ["running"] + ["busy"] * 1000
    assert len(rows(trace, "child")) == 10
    assert health_counts(trace) == {}


@pytest.mark.parametrize("release", RELEASES)
def test_a_killed_job_keeps_its_gpu_events(release):
    source = """
        with capture(), marey.span("main"):
            for _ in range(100):
                gpu.launch()
            gpu.wait_until(lambda: gpu.read("delivered_records") == 100)
            with gpu.held(20):
                gpu.launch("unfinished", stream=20)
                print("ready")
                input()
    """
    with started_python(program(source), env=environment(release)) as process:
        hear(process)
        wait_until(lambda: len(work_names(marey.load("out.marey"))) == 100)
        process.kill()
        finish(process, -signal.SIGKILL)
    trace = marey.load("out.marey")
    assert work_names(trace) == ["kernel"] * 100
    main = rows(trace, "main")[0]
    for kernel in rows(trace, "kernel"):
        assert 0 < kernel["start_ns"] - main["start_ns"] < 100e9
    assert health_counts(trace)["gpu_unflushed"] == 1
    assert trace.metadata["deviceProperties"]


# This build of torch has no CUDA, so its Kineto and its start of the driver are played for it.
TORCH_WITH_CUDA = """
    import torch
    from other_profiler import OtherProfiler

    def kineto_session(kineto, name):
        assert gpu.read("enabled_kinds") == gpu.read("subscribers") == 0
        kineto.use_raw_ticks()
        kineto.start()
        correlation = gpu.launch(name)
        gpu.synchronize()
        kineto.stop()
        assert (kineto.correlations[-1:], kineto.foreign_buffers) == ([correlation], 0)

    torch._C._cuda_init = gpu.initialise
    kineto = None
    with capture("at once"):
        torch._C._cuda_init()
        gpu.launch("first")

    kineto = OtherProfiler()
    with capture():
        gpu.launch("before", duration_ns=20_000_000)
        for _ in range(2):
            with torch.profiler.profile():
                kineto_session(kineto, "theirs")
            gpu.launch("after", duration_ns=20_000_000)

    peer = torch.profiler.profile()
    peer.start()
    with capture("inside"):
        kineto_session(kineto, "theirs")
        peer.stop()
        gpu.launch("after")
    assert gpu.read("enabled_kinds") == gpu.read("subscribers") == 0
"""


@pytest.mark.torch
def test_torch_starts_the_trace_with_the_driver_and_its_profiler_gets_cupti_when_it_asks():
    trace = record_on_gpu(
        TORCH_WITH_CUDA,
        is_initialised=False,
        cupti_version=130200,  # Kineto registers its clock again each time.
        timestamp_follows_callback=0,
    )
    at_once, inside = marey.load("at once.marey"), marey.load("inside.marey")
    assert (work_names(at_once), health_counts(at_once)) == (["first"], {})

    assert work_names(trace) == ["before", "after", "after"]
    for kernel in rows(trace, category="kernel"):
        assert kernel["duration_ns"] == pytest.approx(20_000_000, rel=0.01)
    assert work_names(inside) == ["after"]
    for each in (trace, inside):
        assert [code for code in health_counts(each) if code.startswith("gpu")] == ["gpu_yielded"]


@pytest.mark.torch
def test_work_is_still_recorded_when_torch_profiler_keeps_its_subscription():
    source = """
        import torch
        with capture():
            with torch.profiler.profile():
                gpu.configure(has_other_subscriber=1)
            for _ in range(3):
                gpu.launch("after", duration_ns=20_000_000)
        assert gpu.read("enabled_kinds") == 0
    """
    trace = record_on_gpu(source)
    assert work_names(trace) == ["after"] * 3
    assert health_counts(trace) == {"gpu_yielded": 1, "gpu_unlinked": 1}


@pytest.mark.torch
def test_a_librarys_nvtx_range_inside_an_operator_does_not_take_its_kernel():
    source = """
        import nvtx, torch

        class Launch(torch.autograd.Function):
            @staticmethod
            def forward(context, tensor):
                with nvtx.annotate("library"):
                    gpu.launch("kernel")
                return tensor

        with capture(), marey.span("mine"):
            Launch.apply(torch.ones(1))
    """
    trace = record_on_gpu(source)
    assert only(trace, "library")
    assert [row["name"] for row in trace.summary()["top"] if row["device_ns"]] == ["Launch"]
    assert only(trace, category="gpu_user_annotation")["name"] == "mine"
