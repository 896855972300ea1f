"""Finding ROCm, registering with it in time, and saying why when that fails."""

import os
import signal
from pathlib import Path

import pytest
from support import health_counts, only, rocm, run_marey, run_python, write_script
from support.processes import OUTPUT, hear, record, record_itself, started_under_marey, wait_until
from support.rocm import both_back_ends, kernel_names

import marey
from marey.sources import hook_library

pytestmark = pytest.mark.one_python

# Without torch nothing tells marey that HIP has started, so it takes a moment to notice.
USES_THE_GPU = """
import marey, simulated_hip
gpu = simulated_hip.Gpu().initialise()
gpu.wait_until_traced()
gpu.launch("last_of_the_program", delay_ns=20_000_000)
"""

PROFILES = f"""
import marey
with marey.profile({OUTPUT!r}, python="off"), marey.span("cpu_work"):
    gpu.launch("any")
assert not gpu.is_traced()
"""

LISTENS = {"MAREY_LISTEN": "1"}
STARTS_HIP = "import simulated_hip; gpu = simulated_hip.Gpu().initialise()\n"
# A capture is live as HIP starts, which is when the sdk takes its tools.
REGISTERS = f"""
import marey, warnings
with warnings.catch_warnings(action="ignore"), marey.profile("early.marey"):
    {STARTS_HIP}"""
LINKS_THE_SDK = "import simulated_hip; sdk = simulated_hip.load('librocprofiler-sdk.so.1')\n"


def tracers_of(trace):
    tracers = ("roctracer", "rocprofiler-sdk")
    return [name for name in tracers if f"{name}_version" in trace.metadata]


def why_no_gpu(source, env):
    """Asserts that the program ran on, kept its CPU events and was warned once."""
    result = run_python(source, env=env)
    trace = marey.load(OUTPUT)
    assert only(trace, "cpu_work")["finished"]
    assert kernel_names(trace) == []
    [message] = [entry["message"] for entry in trace.health if entry["code"] == "gpu_unavailable"]
    assert result.stderr.count(message) == 1
    return message


def other_tool():
    return str(rocm.place(rocm.build("libother.so", "other_tool.cpp")))


@pytest.mark.parametrize(
    ("back_end", "tracer"),
    [("roctracer", "roctracer"), ("old sdk", "roctracer"), ("sdk", "rocprofiler-sdk")],
)
def test_marey_run_picks_the_tracer_for_the_release(back_end, tracer):
    trace = record(USES_THE_GPU, env=rocm.install(back_end))
    assert (kernel_names(trace), tracers_of(trace)) == (["last_of_the_program"], [tracer])
    assert health_counts(trace).keys() <= {"gpu_late_start"}


@pytest.mark.parametrize("variable", ["PYTHONPATH", "LD_LIBRARY_PATH"])
def test_an_sdk_outside_rocm_path_is_found_in_time(variable):
    env = rocm.install("sdk", "wheels/_rocm_sdk_core/lib")
    found_by = "wheels" if variable == "PYTHONPATH" else "wheels/_rocm_sdk_core/lib"
    earlier = env.get(variable) or os.environ.get(variable)
    env[variable] = os.pathsep.join(filter(None, [os.path.abspath(found_by), earlier]))
    assert tracers_of(record_itself(REGISTERS + PROFILES, env=env)) == ["rocprofiler-sdk"]


@both_back_ends
def test_a_stop_while_the_tracer_is_still_starting_keeps_what_it_already_sees(back_end):
    source = f"""
        import marey, simulated_hip
        with marey.profile({OUTPUT!r}, python="off"):
            gpu = simulated_hip.Gpu()
            gpu.set(start_delay_ns=100_000_000)
            gpu.initialise().wait_until_traced()
            gpu.launch("any", delay_ns=200_000_000)
    """
    assert kernel_names(record_itself(source, env=rocm.install(back_end))) == ["any"]


def test_a_child_of_marey_run_registers_too():
    child = write_script(USES_THE_GPU, "child.py")
    parent = f"import subprocess, sys; subprocess.run([sys.executable, {child!r}], check=True)"
    assert kernel_names(record(parent, env=rocm.install("sdk"))) == ["last_of_the_program"]


def test_a_child_that_is_not_recorded_survives_the_registration():
    child = write_script(STARTS_HIP + "gpu.launch('any'); assert not gpu.is_traced()", "child.py")
    # Without `site` it never imports marey, and is as good as a program in C++.
    parent = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-S', {child!r}], check=True)"
    )
    assert kernel_names(record(parent, env=rocm.install("sdk"))) == []


@pytest.mark.parametrize("inherits_the_tool", [False, True])
def test_a_process_that_only_listens_arms_nothing_and_is_traced_by_roctracer(inherits_the_tool):
    idle = "assert not gpu.is_traced() and not gpu['sdk_intercepts_queues']\n"
    env = {"ROCP_TOOL_LIBRARIES": hook_library.PATH} if inherits_the_tool else {}
    source = STARTS_HIP + idle + ("" if inherits_the_tool else PROFILES + idle)
    run_python(source, env=rocm.install("sdk") | LISTENS | env)
    if not inherits_the_tool:
        trace = marey.load(OUTPUT)
        assert (kernel_names(trace), tracers_of(trace)) == (["any"], ["roctracer"])
        assert health_counts(trace) == {}


def test_a_capture_that_comes_after_hips_start_names_no_tool():
    source = f"""{STARTS_HIP}
import marey, os
with marey.profile({OUTPUT!r}):
    assert "ROCP_TOOL_LIBRARIES" not in os.environ
    gpu.launch("any")
"""
    assert kernel_names(record_itself(source, env=rocm.install("sdk"))) == ["any"]


def install_as_amds_wheels(**keywords):
    env = rocm.install("sdk", **keywords)
    Path("rocm/lib/librocprofiler-sdk.so").unlink()
    return env


@pytest.mark.parametrize("names_the_sdk", [False, True])
def test_an_sdk_that_hip_cannot_find_by_its_plain_name_does_not_abort_the_program(names_the_sdk):
    env = install_as_amds_wheels()
    if names_the_sdk:
        env["ROCPROFILER_REGISTER_LIBRARY"] = os.path.abspath("rocm/lib/librocprofiler-sdk.so.1")
    trace = record(USES_THE_GPU, env=env)
    assert kernel_names(trace) == ["last_of_the_program"]
    assert tracers_of(trace) == ["rocprofiler-sdk" if names_the_sdk else "roctracer"]


def test_an_sdk_that_hip_cannot_find_with_no_roctracer_names_the_fix():
    message = why_no_gpu(STARTS_HIP + PROFILES, install_as_amds_wheels(without="roctracer"))
    assert f"ROCPROFILER_REGISTER_LIBRARY={os.getcwd()}/rocm/lib/librocprofiler-sdk.so.1" in message


def test_an_sdk_that_can_hang_when_tracing_starts_or_stops_is_left_running():
    source = f"""{REGISTERS}
for name in ("first", "second"):
    gpu.launch("between")
    gpu.synchronise()
    with marey.profile(f"{{name}}.marey", python="off"):
        gpu.launch(name, delay_ns=5_000_000)
"""
    run_python(source, env=rocm.install("sdk", sdk_minor=3))
    for name in ("first", "second"):
        trace = marey.load(f"{name}.marey")
        assert (kernel_names(trace), health_counts(trace)) == ([name], {})
        assert trace.metadata["rocprofiler-sdk_version"] == 1.3


def test_a_capture_between_the_import_of_a_framework_and_its_first_use_is_in_time():
    source = f"""{LINKS_THE_SDK}
import marey
gpu = simulated_hip.Gpu()
with marey.profile({OUTPUT!r}):
    gpu.initialise().wait_until_traced()
    gpu.launch("any")
"""
    run_python(source, env=rocm.install("sdk"))
    trace = marey.load(OUTPUT)
    assert (kernel_names(trace), tracers_of(trace)) == (["any"], ["rocprofiler-sdk"])


def test_marey_run_shares_the_sdk_with_a_tool_that_is_already_listed():
    env = rocm.install("sdk") | {"ROCP_TOOL_LIBRARIES": other_tool()}
    check = "assert simulated_hip.load('libother.so').other_tool_is_initialised() & 1"
    assert tracers_of(record(USES_THE_GPU + check, env=env)) == ["rocprofiler-sdk"]


@pytest.mark.parametrize("before", ["", LINKS_THE_SDK], ids=["sdk not loaded", "sdk loaded"])
def test_too_late_for_the_sdk_roctracer_takes_over(before):
    run_python(before + STARTS_HIP + PROFILES, env=rocm.install("sdk"))
    trace = marey.load(OUTPUT)
    assert (kernel_names(trace), tracers_of(trace)) == (["any"], ["roctracer"])


def test_too_late_for_the_sdk_with_no_roctracer_names_the_fix():
    message = why_no_gpu(
        LINKS_THE_SDK + STARTS_HIP + PROFILES, rocm.install("sdk", without="roctracer")
    )
    assert "marey run" in message


def test_an_sdk_that_another_tool_has_locked_names_the_fix():
    locks = f"configure = simulated_hip.load({other_tool()!r}).rocprofiler_configure\n"
    locks += "assert sdk.rocprofiler_force_configure(configure) == 0\n"
    message = why_no_gpu(
        LINKS_THE_SDK + locks + STARTS_HIP + PROFILES, rocm.install("sdk", without="roctracer")
    )
    assert "marey run" in message


def test_an_sdk_before_1_0_is_left_alone_even_when_it_is_loaded():
    links = "import simulated_hip; simulated_hip.load('librocprofiler-sdk.so.0')\n"
    trace = record(links + USES_THE_GPU, env=rocm.install("old sdk"))
    assert (kernel_names(trace), tracers_of(trace)) == (["last_of_the_program"], ["roctracer"])


def test_an_sdk_before_1_0_is_declined_when_it_calls_us():
    # Registration was prepared for ROCm 7, and then the program loads ROCm 6.
    env = rocm.install("sdk") | rocm.install("old sdk", "older/lib")
    assert "0.6" in why_no_gpu(REGISTERS + PROFILES, env)


def test_no_tracer_library():
    message = why_no_gpu(STARTS_HIP + PROFILES, rocm.install("roctracer", without="roctracer"))
    assert "roctracer" in message


def test_a_roctracer_of_an_unknown_version():
    source = STARTS_HIP + "gpu.set(roctracer_major=9)" + PROFILES
    assert "9.1" in why_no_gpu(source, rocm.install("roctracer"))


@both_back_ends
def test_a_tracer_that_refuses_to_start(back_end):
    source = REGISTERS + "gpu.set(refuses_tracing=True)" + PROFILES
    assert "roc" in why_no_gpu(source, rocm.install(back_end))


@both_back_ends
def test_a_runtime_that_the_program_only_loads_is_never_initialised(back_end):
    result = run_python(
        f"""
        import marey, simulated_hip

        gpu = simulated_hip.Gpu()
        with marey.profile({OUTPUT!r}):
            marey.mark("cpu_work")
        """,
        env=rocm.install(back_end),
    )
    assert (result.stderr, health_counts(marey.load(OUTPUT))) == ("", {})


@both_back_ends
def test_the_disable_knob_keeps_marey_away_from_rocm(back_end):
    source = STARTS_HIP + "gpu.launch('any'); assert not gpu.is_traced()\n"
    source += "assert 'rocprofiler-sdk' not in open('/proc/self/maps').read()"
    trace = record(source, env=rocm.install(back_end) | {"MAREY_DISABLE": "rocm"})
    assert kernel_names(trace) == []


@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has an AMD GPU")
@pytest.mark.parametrize("sources", [None, ["rocm"]])
def test_no_gpu_warns_only_if_sources_names_it(sources):
    result = run_python(f"import marey\nwith marey.profile({OUTPUT!r}, sources={sources}): pass")
    expected = {"source_unavailable": 1} if sources else {}
    assert health_counts(marey.load(OUTPUT)) == expected
    assert ("rocm" in result.stderr.lower()) == bool(sources)


@both_back_ends
def test_a_killed_job_keeps_its_kernels(back_end):
    source = USES_THE_GPU + "import os; print(os.getpid()); input()"
    with started_under_marey(source, env=rocm.install(back_end)) as process:
        pid = int(hear(process))
        # No buffer fills and nothing stops, so only the periodic flush can bring the kernel.
        wait_until(lambda: kernel_names(marey.load(OUTPUT)))
        os.kill(pid, signal.SIGKILL)
        process.wait()
    trace = marey.load(OUTPUT)
    kernel = only(trace, "last_of_the_program")
    launch = only(trace, "hipLaunchKernel")
    assert kernel["parent_id"] == launch["id"]
    assert 19_000_000 < kernel["start_ns"] - launch["start_ns"] < 60e9
    assert "gpu_unflushed" in health_counts(trace)


def doctor_on_rocm(env):
    write_script("raise ImportError('the real one would take seconds')", "torch.py")
    path = os.pathsep.join([os.getcwd(), env["PYTHONPATH"]])
    env = env | {"SIM_ANYONE_MAY_INITIALISE": "1", "PYTHONPATH": path}
    report = run_marey("doctor", env=env, status=None).stdout
    [line] = [line for line in report.splitlines() if line.startswith("rocm")]
    return line


@pytest.mark.parametrize(
    ("back_end", "library", "version"),
    [
        ("old sdk", "libroctracer64", "4.1"),
        ("sdk", "librocprofiler-sdk", "1.0"),
    ],
)
def test_doctor_names_the_library_and_its_version(back_end, library, version):
    report = doctor_on_rocm(rocm.install(back_end))
    assert f"/rocm/lib/{library}.so" in report
    assert version in report


def test_doctor_says_what_to_install():
    report = doctor_on_rocm(rocm.install("roctracer", without="roctracer"))
    assert "roctracer" in report
    assert "Install" in report


def test_a_roctracer_that_another_tool_stopped_is_started_again():
    source = f"{STARTS_HIP}gpu.set(roctracer_is_stopped=1)\n{PROFILES}"
    assert kernel_names(record_itself(source, env=rocm.install("roctracer"))) == ["any"]


def test_roctracer_is_left_to_a_torch_profiler_that_ran_before_the_first_capture():
    ran = "simulated_hip.load('libroctracer64.so').roctracer_open_pool(None)\n"
    assert "torch.profiler" in why_no_gpu(STARTS_HIP + ran + PROFILES, rocm.install("roctracer"))


@pytest.mark.torch
def test_roctracer_is_left_to_torch_profiler_once_that_has_had_it():
    source = f"""{STARTS_HIP}
import marey, torch
with marey.profile({OUTPUT!r}, python="off", sources=["rocm"]):
    gpu.launch("before")
    with torch.profiler.profile():
        assert not gpu.is_traced()
    assert not gpu.is_traced()
"""
    run_python(source, env=rocm.install("roctracer"))
    trace = marey.load(OUTPUT)
    assert kernel_names(trace) == ["before"]
    assert health_counts(trace) == {"gpu_yielded": 1, "gpu_unavailable": 1}


@pytest.mark.parametrize(
    ("flags", "disable", "is_set"),
    [([], "", True), (["--sources", "python"], "", False), ([], "rocm,nvtx", False)],
)
def test_no_tool_is_named_for_a_source_that_is_turned_off(flags, disable, is_set):
    names = ("ROCP_TOOL_LIBRARIES", "NVTX_INJECTION64_PATH")
    script = write_script(f"import os; print([name in os.environ for name in {names}])")
    result = run_marey("run", *flags, script, env=rocm.install("sdk") | {"MAREY_DISABLE": disable})
    assert result.stdout.strip() == str([is_set] * 2)
