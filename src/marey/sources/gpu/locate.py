"""Finds the vendors' libraries without loading them."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator

from marey import _native
from marey.base.messages import pass_on_interruption
from marey.patching.environment import set_variable
from marey.patching.hooks import SharedHook, Undo
from marey.sources import hook_library

CUPTI_VARIABLE = "MAREY_CUPTI_LIBRARY"
ROCPROFILER_VARIABLE = "ROCP_TOOL_LIBRARIES"
ROCPROFILER_PATH_VARIABLE = "ROCPROFILER_REGISTER_LIBRARY"
HIP, ROCTRACER, ROCPROFILER = "libamdhip64", "libroctracer64", "librocprofiler-sdk"
ROCTX = "libroctx64"

_CUPTI_WHEELS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_cupti/lib"}
_HIP_WHEELS = ("torch/lib", "_rocm_sdk_core/lib")


def _is_named(path: str, name: str) -> bool:
    # Wheels add a hash to the libraries that they carry.
    pattern = r"(-[0-9a-f]{8})?\.so(\.[\d.]+)?"
    file = os.path.basename(path)
    return file.startswith(name) and re.fullmatch(pattern, file[len(name) :]) is not None


def loaded(name: str) -> str | None:
    return next((path for path in _native.loaded_libraries() if _is_named(path, name)), None)


def inside(folder: str, name: str) -> str | None:
    try:
        files = sorted(file for file in os.listdir(folder) if _is_named(file, name))
    except OSError as error:
        pass_on_interruption(error)
        return None
    return os.path.join(folder, files[0]) if files else None


def _in_packages(folders: Iterable[str]) -> Iterator[str]:
    roots = [root for root in sys.path if isinstance(root, str)]
    return (os.path.join(root, folder) for folder in folders for root in roots)


def has_nvidia_driver() -> bool:
    return loaded("libcuda") is not None or _native.can_load("libcuda.so.1")


def find_cupti(majors: list[int]) -> str | None:
    """Another path than the loaded one's would bring in a second copy."""
    if chosen := os.environ.get(CUPTI_VARIABLE) or loaded("libcupti"):
        return chosen
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    toolkits = [
        os.path.join(home, folder)
        for home in filter(None, [*homes, sys.prefix])
        for folder in ("extras/CUPTI/lib64", "lib64", "lib")
    ]
    for major in (major for major in majors if major in _CUPTI_WHEELS):
        name = f"libcupti.so.{major}"
        for folder in (*_in_packages([_CUPTI_WHEELS[major]]), *toolkits):
            if os.path.exists(path := os.path.join(folder, name)):
                return path
        if _native.can_load(name):
            return name
    return None


def hip_folder() -> str | None:
    """Where the HIP is that the program has loaded, or else the one that it is likely to load."""
    if path := loaded(HIP):
        return os.path.dirname(path)
    homes = filter(None, [os.environ.get("ROCM_PATH"), "/opt/rocm"])
    folders = [
        *_in_packages(_HIP_WHEELS),
        *filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")),
        *(os.path.join(home, "lib") for home in homes),
    ]
    names = [f"{HIP}.so{version}" for version in ("", ".7", ".6")]
    for folder in filter(os.path.isdir, folders):
        if any(os.path.exists(os.path.join(folder, name)) for name in names):
            return folder
    return None


def find_roctracer() -> str | None:
    folder, name = hip_folder(), f"{ROCTRACER}.so.4"
    found = loaded(ROCTRACER) or (folder and inside(folder, ROCTRACER))
    return found or (name if _native.can_load(name) else None)


def find_rocprofiler() -> str | None:
    folder = hip_folder()
    path = loaded(ROCPROFILER) or (folder and inside(folder, ROCPROFILER))
    is_before_1_0 = path and ".so.0" in os.path.basename(os.path.realpath(path))
    return None if not path or is_before_1_0 else path


def can_hip_load(rocprofiler: str) -> bool:
    """HIP aborts if a tool is named and it cannot. AMD's wheels lack the name that it looks for.

    marey never sets the variable itself, because the sdk aborts if it is then loaded by another
    path, and those wheels have two.
    """
    plain_name = os.path.join(hip_folder() or os.path.dirname(rocprofiler), f"{ROCPROFILER}.so")
    return os.path.exists(os.environ.get(ROCPROFILER_PATH_VARIABLE) or plain_name)


def _name_tools(tools: list[str]) -> None:
    # The sdk drops whatever follows the last colon.
    set_variable(ROCPROFILER_VARIABLE, ":".join(tools) + ":" * (len(tools) > 1) or None)


def _register() -> Undo:
    tools = [tool for tool in os.environ.get(ROCPROFILER_VARIABLE, "").split(":") if tool]
    others = [tool for tool in tools if not hook_library.is_ours(tool)]
    # Once HIP has started, the sdk would be loaded for some later library, and trace nothing.
    sdk = None if _native.is_driver_ready(_native.ROCM) else find_rocprofiler()
    # A parent process may have named us for the sake of another ROCm than this one's.
    wanted = [*others, hook_library.PATH] if sdk and can_hip_load(sdk) else others
    if wanted != others:
        hook_library.connect(hook_library.PATH)
    _native.want_rocprofiler(wanted != others)
    if wanted != tools:
        _name_tools(wanted)

    def undo() -> None:
        _native.want_rocprofiler(False)
        if wanted != tools:
            _name_tools(others)

    return undo


# The sdk looks for tools once, as HIP starts, and then slows every queue down for good. So only a
# capture holds this, and never a process that merely listens.
rocprofiler_registration = SharedHook(_register)
