"""Producers of events. They run inside the program, so they import only the standard library."""

from marey.capture.plugins import find_plugins
from marey.capture.process_file import SPANS
from marey.capture.source import Source
from marey.sources.gc import GcSource
from marey.sources.plugin import GROUP, PluginSource
from marey.sources.python import PythonSource
from marey.sources.torch import TorchSource


class _AbsentSource(Source):
    def why_unavailable(self) -> str:
        return "This version of marey records no GPU activity."


_BUILT_IN: dict[str, type[Source]] = {
    "python": PythonSource,
    "gc": GcSource,
    "torch": TorchSource,
    **dict.fromkeys(("cuda", "rocm", "nvtx"), _AbsentSource),
}


def find_sources() -> dict[str, type[Source]]:
    plugins = [name for name in find_plugins(GROUP) if name not in (*_BUILT_IN, "all", SPANS)]
    return {**_BUILT_IN, **dict.fromkeys(plugins, PluginSource)}
