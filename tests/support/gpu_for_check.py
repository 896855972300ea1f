"""Stands in for scripts/gpu_check/gpu.py, so that its workloads run on the simulated GPU.

torch.profiler cannot see that GPU, so marey's drop-in takes its part.
"""

import importlib
import os

import simulated_gpu as gpu

import marey
import marey.torch_profiler

_STREAM = 9  # The default one cannot be captured.
_SPIN_NS_PER_MS = 100_000  # The tests need not take as long as the real check.
_TICK = "elementwise_kernel<CUDAFunctorOnSelf_add<long>>"


class SimulatedGpu:
    profiler = marey.torch_profiler
    span = marey.span
    idle_seconds = 0
    long_run_replays = 3
    synchronize = staticmethod(gpu.synchronize)

    def describe(self):
        return {"source": "cuda", "gpu": "A simulated GPU", "torch": "none"}

    def prepare(self):
        gpu.initialise()
        marey.profile(f"attach-{os.getpid()}.marey").start().stop()  # As torch's hook would.
        self._ticks = 0
        self.tick(1)
        self.synchronize()

    def is_busy(self):
        return True

    def tick(self, count):
        with marey.span("aten::add_"):
            gpu.launch_many([gpu.kernel(_TICK, stream=_STREAM, duration_ns=2000)], count)
        self._ticks += count

    def ticks_done(self):
        self.synchronize()
        return self._ticks

    def spin(self, milliseconds):
        gpu.launch(
            "spin_kernel(long)", stream=_STREAM, duration_ns=int(milliseconds * _SPIN_NS_PER_MS)
        )

    def timed_spin(self, milliseconds):
        self.spin(milliseconds)
        self.spin(milliseconds)
        return milliseconds * _SPIN_NS_PER_MS

    def capture_graph(self, launch):
        before = self._ticks
        gpu.begin_capture(_STREAM)
        launch()
        graph = gpu.end_capture(_STREAM)
        ticks, self._ticks = self._ticks - before, before

        def replay():
            gpu.launch_graph(graph, _STREAM)
            self._ticks += ticks

        return replay

    def make_training_step(self):
        def step():
            with marey.span("aten::addmm"):
                gpu.launch("gemm", grid=(8, 8, 1), duration_ns=300_000)
            with marey.span("aten::gelu"):
                gpu.launch("gelu", duration_ns=20_000)

        return step

    def make_copies(self):
        def copy():
            with marey.span("aten::copy_"):
                gpu.copy(4096)
                gpu.fill(64)

        return copy

    def copy_on_device(self):
        gpu.copy(8, "DtoD", "Device", stream=_STREAM)

    def nvtx_range(self, name):
        return importlib.import_module("nvtx").annotate(name)

    def nvtx_mark(self, name):
        importlib.import_module("nvtx").mark(name)
