"""Tells the GPU sources when torch starts a GPU, and when torch.profiler needs their library."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from marey.patching.hooks import Undo, undo_all, wrap
from marey.patching.imports import wrap_when_imported


def is_profiler_running(*, may_be_warming_up: bool) -> bool:
    """Torch's flag is also set by `emit_nvtx`, which leaves the GPU's tracer free, and is not set
    during a warm-up. Only the profilers themselves tell, and finding them takes a walk of the heap.
    """
    module = sys.modules.get("torch.autograd.profiler")
    slot = sys.modules.get("marey.sources.torch.slot")
    is_ours = slot is not None and slot.is_flag_ours()
    is_flagged = getattr(module, "_is_profiler_enabled", False) and not is_ours
    if not (is_flagged or may_be_warming_up) or (kind := getattr(module, "profile", None)) is None:
        return False
    return any(
        getattr(each, "entered", False) and getattr(each, "kineto_results", None) is None
        for each in gc.get_referrers(kind, *kind.__subclasses__())
        if issubclass(type(each), kind)
    )


def has_gpu_build() -> bool:
    return hasattr(getattr(sys.modules.get("torch"), "_C", None), "_cuda_init")


def install(on_gpu_started: Callable[[], None], set_yielding: Callable[[bool], None]) -> Undo:
    def after_init(original: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        result = original(*args, **keywords)
        on_gpu_started()
        return result

    def give_way(original: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        try:
            set_yielding(True)
            return original(*args, **keywords)
        except BaseException:
            set_yielding(False)
            raise

    def take_back(original: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        try:
            return original(*args, **keywords)
        finally:
            set_yielding(False)

    def install_in(torch: ModuleType) -> Undo:
        profiler = sys.modules.get("torch.autograd.profiler")
        return undo_all(
            wrap(getattr(torch, "_C", None), "_cuda_init", after_init),
            wrap(profiler, "_prepare_profiler", give_way),
            wrap(profiler, "_disable_profiler", take_back),
        )

    return wrap_when_imported("torch", install_in)
