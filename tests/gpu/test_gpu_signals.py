"""What a signal's handler raises is the program's, also while marey waits for a GPU's tracer."""

import pytest
from support import health_counts, rocm, run_python
from support.processes import OUTPUT
from support.rocm import kernel_names

import marey

# The tracer's start is held up until the handler has run.
PROGRAM = """
import signal, sys, types
import marey, simulated_hip

def interrupt_the_wait(number, frame):
    if frame.f_code.co_qualname == "BoundedCall.wait":
        signal.setitimer(signal.ITIMER_REAL, 0)
        may_open.set()
        raise {error}("from the handler")

import threading
from marey.sources.gpu import session

may_open, open_tracer = threading.Event(), session.open_tracer
session.open_tracer = lambda kind: may_open.wait() and open_tracer(kind)
signal.signal(signal.SIGALRM, interrupt_the_wait)
gpu = simulated_hip.Gpu()

def interrupted(action):
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        action()
    except {error} as error:
        print(error)
"""

# Only what marey looks for in torch, whose real import takes seconds.
TORCH = """
torch = sys.modules["torch"] = types.ModuleType("torch")
profiler = sys.modules["torch.autograd.profiler"] = types.ModuleType("profiler")
torch._C = types.SimpleNamespace(_cuda_init=gpu.initialise)
profiler._prepare_profiler = profiler._disable_profiler = lambda: None
"""

STARTS = {
    "with the capture": f"""
gpu.initialise()
interrupted(marey.profile("first.marey", sources=["rocm"]).start)
with marey.profile({OUTPUT!r}, sources=["rocm"]):
    gpu.launch("later")
""",
    "with torch's GPU": f"""{TORCH}
with marey.profile({OUTPUT!r}, sources=["rocm"]):
    interrupted(torch._C._cuda_init)
    torch._C._cuda_init()
    gpu.launch("later")
""",
    "after torch.profiler": f"""{TORCH}
with marey.profile({OUTPUT!r}, sources=["rocm"]):
    profiler._prepare_profiler()
    torch._C._cuda_init()
    interrupted(profiler._disable_profiler)
    gpu.wait_until_traced()
    torch._C._cuda_init()
    gpu.launch("later")
""",
}


@pytest.mark.parametrize("error", ["TimeoutError", "RuntimeError", "KeyboardInterrupt"])
@pytest.mark.parametrize("start", STARTS)
def test_it_reaches_the_program_while_the_tracer_starts(start, error):
    back_end = "sdk" if start == "after torch.profiler" else "roctracer"
    result = run_python(PROGRAM.format(error=error) + STARTS[start], env=rocm.install(back_end))
    assert result.stdout == "from the handler\n"
    trace = marey.load(OUTPUT)
    assert kernel_names(trace) == ["later"]
    assert health_counts(trace).keys() <= {"gpu_yielded"}
