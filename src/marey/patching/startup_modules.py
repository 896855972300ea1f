"""Hides the modules that marey imported before the program began, so it imports them afresh.

Otherwise a script's own `json.py` would lose to the one in `sys.modules`. marey keeps its copies.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

# The process can have only one copy of these, since they keep its state.
_SHARED = ("threading",)


class _SharedModuleFinder:
    """Gives the program marey's copy of a module, if its import would have found the same file."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == self._module.__name__ else None
        if spec is None or spec.origin != self._module.__file__:
            return None
        spec.loader.exec_module = self._hand_over  # type: ignore[method-assign, union-attr]
        return spec

    def _hand_over(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module
        sys.meta_path = [other for other in sys.meta_path if other is not self]


def hide_all_but(present_before: Collection[str]) -> None:
    for name, module in sys.modules.copy().items():
        package = name.partition(".")[0]
        is_built_in = package in sys.builtin_module_names  # No file can stand in for these.
        if package in present_before or package not in sys.stdlib_module_names or is_built_in:
            continue
        if name in _SHARED:
            if not getattr(module.__spec__, "has_location", False):
                continue
            sys.meta_path.insert(0, _SharedModuleFinder(module))
        del sys.modules[name]
