"""Counts a loop's steps by its torch optimizers, for programs that never call marey.step()."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import ModuleType

from marey.patching.hooks import Undo
from marey.patching.imports import wrap_when_imported
from marey.patching.private_names import calling_frames


def _depth_of_optimizer_steps() -> int:
    wrapper = "Optimizer.profile_hook_step.<locals>.wrapper"
    return sum(frame.f_code.co_qualname == wrapper for frame in calling_frames())


def watch_optimizers(on_step: Callable[[object], None]) -> Undo:
    def after_step(optimizer: object, *_: object) -> None:
        if _depth_of_optimizer_steps() <= 1:  # Not inside another's step, or its subclass's.
            on_step(optimizer)

    def install(module: ModuleType) -> Undo:
        # Or torch.compile would compile our hook along with the optimizer.
        handle = module.register_optimizer_step_post_hook(module.torch._disable_dynamo(after_step))
        return lambda: handle.remove()

    return wrap_when_imported("torch.optim.optimizer", install)


class OptimizerCounts:
    """Several optimizers in one loop make one step, and a late one starts level."""

    def __init__(self) -> None:
        self._counts: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def step_after(self, optimizer: object, current_step: int) -> int:
        self._counts[optimizer] = count = max(self._counts.get(optimizer, 0), current_step - 1) + 1
        return count
