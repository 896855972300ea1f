"""Chooses between AMD's two tracers."""

from __future__ import annotations

from marey.sources.gpu import locate, rocprofiler
from marey.sources.gpu.hip import Hip
from marey.sources.gpu.roctracer import Roctracer
from marey.sources.gpu.tracer import Tracer


def open_rocm_tracer() -> Tracer:
    hip = Hip()  # This waits for HIP's start, which is when the sdk calls its tools.
    if rocprofiler.is_registered():
        return rocprofiler.Rocprofiler(hip)
    if (sdk := locate.loaded(locate.ROCPROFILER)) and (why := rocprofiler.why_not_registered(sdk)):
        raise OSError(why)
    if path := locate.find_roctracer():
        return Roctracer(path, hip)
    if sdk := locate.find_rocprofiler():
        raise OSError(rocprofiler.why_too_late(sdk))
    raise OSError(
        f"neither rocprofiler-sdk 1.0 nor roctracer is beside {hip.path}. Install ROCm's "
        "rocprofiler-sdk package, or for ROCm 6 its roctracer."
    )
