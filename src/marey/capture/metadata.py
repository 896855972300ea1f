"""What every recording says about its process, and how any value becomes JSON."""

from __future__ import annotations

import functools
import math
import os
import sys

from marey._native import __version__
from marey.capture.notices import pass_on_interruption

FRAMEWORKS = (
    "accelerate",
    "cupy",
    "deepspeed",
    "flax",
    "jax",
    "keras",
    "lightning",
    "numpy",
    "pytorch_lightning",
    "ray",
    "sglang",
    "tensorflow",
    "torch",
    "torchvision",
    "transformers",
    "triton",
    "vllm",
)

_DEEPEST = 32


@functools.cache
def _cpu_model() -> str:
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            lines = file.read(8192).split("\n")
    except OSError:
        lines = []
    facts = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)
    }
    arm_part = (
        f"{os.uname().machine} {facts.get('CPU implementer', '')} {facts.get('CPU part', '')}"
    )
    return facts.get("model name") or arm_part.strip()


def describe_process() -> dict[str, object]:
    system = os.uname()
    return {
        "marey_version": __version__,
        "python_version": sys.version.split()[0],
        "os": f"{system.sysname} {system.release} {system.machine}",
        "cpu": _cpu_model(),
        "cpu_count": os.cpu_count(),
        "host_name": system.nodename,
        "command": [argument[:200] for argument in sys.orig_argv[:30]],
    }


def as_json_value(value: object, around: tuple[int, ...] = ()) -> object:
    """Keep what JSON can hold, and describe the rest. Never raises."""
    try:
        if isinstance(value, str):
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if isinstance(value, float):
            return value if math.isfinite(value) else str(float(value))
        if value is None or (isinstance(value, int) and abs(value) < 2**64):
            return value
        if id(value) in around or len(around) == _DEEPEST:
            return "..."
        around += (id(value),)
        if isinstance(value, dict):
            return {as_json_value(str(k)): as_json_value(v, around) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [as_json_value(item, around) for item in value]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return as_json_value(value.tolist(), around)
        return as_json_value(os.fspath(value) if isinstance(value, os.PathLike) else repr(value))
    except BaseException as error:
        pass_on_interruption(error)
        return f"<{type(value).__name__} whose repr failed>"
