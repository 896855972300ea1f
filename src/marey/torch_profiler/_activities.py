"""What a profile is asked to collect."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from marey.capture.schedule import NamedLikeTorch
from marey.torch_profiler._errors import UsageError

# In lower case, they are marey's categories.
_CPU_TYPES = ("CPU_OP", "USER_ANNOTATION", "CPU_INSTANT_EVENT", "PYTHON_FUNCTION")
# torch files these under CPU too, though only a device produces them.
_HOST_SIDE_DEVICE_TYPES = ("CUDA_DRIVER", "CUDA_RUNTIME", "EXTERNAL_CORRELATION", "XPU_RUNTIME")


class _NumberedLikeTorch(NamedLikeTorch):
    def __hash__(self) -> int:
        return int(self.value)  # As torch's own members do, so that sets of ours find them.


class ProfilerActivity(_NumberedLikeTorch):
    CPU = 0
    XPU = 1
    CUDA = 2
    HPU = 3
    MTIA = 4
    PrivateUse1 = 5


class DeviceType(_NumberedLikeTorch):
    CPU = 0
    CUDA = 1
    MKLDNN = 2
    OPENGL = 3
    OPENCL = 4
    IDEEP = 5
    HIP = 6
    FPGA = 7
    MAIA = 8
    XLA = 9
    Vulkan = 10
    Metal = 11
    XPU = 12
    MPS = 13
    Meta = 14
    HPU = 15
    VE = 16
    Lazy = 17
    IPU = 18
    MTIA = 19
    PrivateUse1 = 20


# The categories to keep for each activity. None is all.
Selection = dict[ProfilerActivity, frozenset[str] | None]


def supported_activities() -> set[ProfilerActivity]:
    """What marey can record."""
    return {ProfilerActivity.CPU}


def kineto_available() -> bool:
    """True, since programs ask this to learn whether `profile` works."""
    return True


def activity_of(value: object) -> ProfilerActivity:
    for activity in ProfilerActivity:
        if activity == value:
            return activity
    raise TypeError(
        f"activities cannot hold {value!r}. Give a ProfilerActivity, marey's or torch's: "
        f"{', '.join(ProfilerActivity.__members__)}."
    )


def parse_activities(entries: Iterable[object] | None) -> Selection:
    selection: Selection = {}
    for entry in supported_activities() if entries is None else entries:
        for value, types in entry.items() if isinstance(entry, Mapping) else [(entry, None)]:
            activity = activity_of(value)
            if activity in selection:
                raise UsageError(f"activities has {activity} more than once. Give each one once.")
            is_filtered = types is not None and activity is ProfilerActivity.CPU
            selection[activity] = _categories_of(types or ()) if is_filtered else None
    return selection


def _categories_of(types: Iterable[str]) -> frozenset[str]:
    names = [types] if isinstance(types, str) else list(types)
    for name in names:
        if name not in _CPU_TYPES + _HOST_SIDE_DEVICE_TYPES:
            raise UsageError(
                f"the CPU activity has no type {name!r}. Choose from: {', '.join(_CPU_TYPES)}."
            )
    return frozenset(name.lower() for name in names)
