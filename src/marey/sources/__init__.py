"""Producers of events. They run inside the program, so they import only the standard library."""

from marey.capture.source import Source
from marey.sources.gc import GcSource
from marey.sources.python import PythonSource
from marey.sources.torch import TorchSource


class _AbsentSource(Source):
    def why_unavailable(self) -> str:
        return "This version of marey records no GPU activity."


SOURCES: dict[str, type[Source]] = {
    "python": PythonSource,
    "gc": GcSource,
    "torch": TorchSource,
    **dict.fromkeys(("cuda", "rocm", "nvtx"), _AbsentSource),
}
