"""The parts of torch.profiler that marey does not have. Each says so by name."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

# marey always does what these two turn on.
_ALWAYS_ON = ("verbose", "profile_all_threads")
_HONOURED = ("trace_only", "enable_cuda_sync_events")


class ExecutionTraceObserver:
    """Left out: making one raises NotImplementedError."""

    def __init__(self) -> None:
        raise NotImplementedError(
            "marey leaves out ExecutionTraceObserver. Use torch.profiler's, and call its start() "
            "and stop() yourself."
        )


class _ExperimentalConfig(NamedTuple):
    profiler_metrics: Sequence[str] = ()
    profiler_measure_per_kernel: bool = False
    verbose: bool = False
    performance_events: Sequence[str] = ()
    enable_cuda_sync_events: bool = False
    adjust_profiler_step: bool = False
    disable_external_correlation: bool = False
    profile_all_threads: bool = False
    capture_overload_names: bool = False
    record_python_gc_info: bool = False
    expose_kineto_event_metadata: bool = False
    custom_profiler_config: str = ""
    adjust_timestamps: bool = False
    trace_only: bool = False


def ignored_options(config: Any, observer: object, timeout: float | None) -> Iterator[str]:
    if observer is not None:
        yield "execution_trace_observer"
    if os.environ.get("ENABLE_PYTORCH_EXECUTION_TRACE") == "1":
        yield "ENABLE_PYTORCH_EXECUTION_TRACE"
    if timeout is not None:
        yield "post_processing_timeout_s"
    if (options := experimental_options(config)) is None:
        yield "experimental_config"
    for name, value in (options or {}).items():
        if value and name not in _ALWAYS_ON + _HONOURED:
            yield f"experimental_config's {name}"


def experimental_options(config: Any) -> dict[str, object] | None:
    """None if it is from a torch whose options are others."""
    if config is None:
        return {}
    # torch's own class shows its options only to pickle, in the order of its arguments.
    values = config if isinstance(config, _ExperimentalConfig) else config.__getstate__()
    if not isinstance(values, tuple) or len(values) != len(_ExperimentalConfig._fields):
        return None
    return dict(zip(_ExperimentalConfig._fields, values, strict=True))
