"""What marey does for each kernel, fed at full rate by the tests' stand-in for CUPTI."""

import importlib
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import marey
from benchmarks.harness import Row, duration, in_fresh_process, peak_memory_mb, recording

# Mangled, as CUPTI gives them, and as long as those of a transformer's training step.
_NAMES = (
    "_ZN2at6native29vectorized_elementwise_kernelILi{}ENS0_15CUDAFunctor_addIN3c108BFloat16EEESt5"
    "arrayIPcLm3EEEEviT0_T1_",
    "_ZN2at6native13reduce_kernelILi{}ELi1ENS0_8ReduceOpIfNS0_7MeanOpsIffffEEjfLi4EEEEEvT1_",
    "_ZN13pytorch_flash16flash_fwd_kernelINS_23Flash_fwd_kernel_traitsILi{}ELi128ELi128ELi4ELb0ELb"
    "0EN7cutlass10bfloat16_tEEELb0ELb0ELb1EEEvNS_16Flash_fwd_paramsE",
    "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize{}x128x64_warpgroupsize1x1x1_execute_segment"
    "_k_off_kernel__5x_cublas",
    "triton_poi_fused_add_mul_native_layer_norm_{}",
)
_NAME_COUNT = 200
_KERNELS_A_STEP = 2000


def _start_gpu() -> tuple[Any, list[Any]]:
    """The simulated GPU and one step's kernels, no two of which have the same configuration."""
    gpu: Any = importlib.import_module("simulated_gpu")
    gpu.initialise()
    names = [_NAMES[number % len(_NAMES)].format(number + 1) for number in range(_NAME_COUNT)]
    kernels = [
        gpu.kernel(
            names[number * 37 % _NAME_COUNT],
            grid=(1 + number, 1 + number % 3, 1),
            block=(128 << number % 3, 1, 1),
            registers=16 + number % 100,
            stream=(7, 7, 7, 20)[number % 4],
            duration_ns=100,  # The simulated GPU must keep up with the launches.
        )
        for number in range(_KERNELS_A_STEP)
    ]
    return gpu, kernels


def _check(capture: marey.Capture, count: int) -> None:
    summary = capture.trace().summary()
    found = summary["ranks"][0]["gpu"]["events"]
    losses = [entry for entry in summary["health"] if entry["code"].startswith("gpu")]
    if found != count or losses:
        raise RuntimeError(f"The recording has {found:,} of {count:,} kernels. Health: {losses}")


def records_a_second() -> float:
    """Over the time that CUPTI spends in the buffer callback, NVIDIA's record walker included."""
    gpu, kernels = _start_gpu()
    count, rates = 1_000_000, []
    for _ in range(5):
        before = gpu.read("delivery_ns")
        with recording() as capture:
            gpu.launch_many(kernels, count)
            capture.stop()
            rates.append(count * 1e9 / (gpu.read("delivery_ns") - before))
            _check(capture, count)
    return float(statistics.median(rates))


def memory_growth_mb() -> tuple[float, float]:
    """After the first million records, and after ten million."""
    gpu, kernels = _start_gpu()
    before = peak_memory_mb()
    with recording(max_size="8GB") as capture:
        gpu.launch_many(kernels, 1_000_000)
        early = peak_memory_mb() - before
        gpu.launch_many(kernels, 9_000_000)
        capture.stop()
        growth = peak_memory_mb() - before
        _check(capture, 10_000_000)
    return early, growth


def launch_cost_ns() -> float:
    """The launching thread's time with the four callbacks of a launch, less that without them."""
    gpu, kernels = _start_gpu()
    count, rounds = 50_000, 11

    def measure(*, has_callbacks: bool) -> float:
        gpu.configure(skips_call_callbacks=not has_callbacks)
        start = time.thread_time_ns()
        gpu.launch_many(kernels, count)
        return (time.thread_time_ns() - start) / count

    with recording() as capture:
        added = [measure(has_callbacks=True) - measure(has_callbacks=False) for _ in range(rounds)]
        gpu.synchronize()
        capture.stop()
        _check(capture, 2 * count * rounds)
    return statistics.median(added)


def rows() -> list[Row]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    os.environ.update(importlib.import_module("support.cuda").environment())
    rate = in_fresh_process(__name__, "records_a_second")
    early, growth = in_fresh_process(__name__, "memory_growth_mb")
    cost = duration(in_fresh_process(__name__, "launch_cost_ns"))
    return [
        Row(
            "A device record through the buffer callback",
            duration(1e9 / rate),
            "",
            f"{rate / 1e6:.1f}M a second",
            "5M a second",
            rate >= 5e6,
        ),
        Row(
            "Memory growth, 10M launches and device records",
            f"{growth:.0f} MB",
            f"after 1M: {early:.0f} MB",
            f"{growth:.0f} MB",
            "under 64 MB",
            growth < 64,
        ),
        Row("Callbacks of one kernel launch", cost, "", f"+{cost}", "", None),
    ]
