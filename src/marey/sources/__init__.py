"""Producers of events. They run inside the program, so they import only the standard library."""

from marey.capture import children, knobs
from marey.capture.plugins import find_plugins
from marey.capture.process_file import SPANS
from marey.capture.source import Source
from marey.sources import nvtx
from marey.sources.gc import GcSource
from marey.sources.gpu import CudaSource, RocmSource, locate
from marey.sources.plugin import GROUP, PluginSource
from marey.sources.python import PythonSource
from marey.sources.torch import TorchSource

_BUILT_IN: dict[str, type[Source]] = {
    "python": PythonSource,
    "gc": GcSource,
    "torch": TorchSource,
    "cuda": CudaSource,
    "rocm": RocmSource,
    "nvtx": nvtx.NvtxSource,
}


def find_sources() -> dict[str, type[Source]]:
    plugins = [name for name in find_plugins(GROUP) if name not in (*_BUILT_IN, "all", SPANS)]
    return {**_BUILT_IN, **dict.fromkeys(plugins, PluginSource)}


def register_early() -> None:
    """Sign up with the libraries that look for tools only once, for the sake of later captures."""
    knob = knobs.from_environment(find_sources(), lambda problem: None).get("disable")
    chosen = [each.options.sources for each in children.read_invitations()]

    def is_wanted(name: str) -> bool:
        is_disabled = knob is not None and (knob["value"] == "all" or name in knob["value"])
        return not is_disabled and any(each is None or name in each for each in chosen or [None])

    if is_wanted("nvtx"):
        nvtx.register_early()
    if is_wanted("rocm"):
        locate.rocprofiler_registration.hold(register_early)
