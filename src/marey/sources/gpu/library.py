"""A vendor's shared library, called through ctypes, which lets go of the GIL for each call."""

from __future__ import annotations

import ctypes
from typing import Any

from marey.sources.gpu import locate


class Library:
    """Raises OSError. It is never unloaded."""

    def __init__(self, path: str) -> None:
        self._handle = ctypes.CDLL(path)
        self.address: int = self._handle._handle
        self.path = path if "/" in path else locate.loaded(path.partition(".")[0]) or path

    def function(self, name: str, result: Any = ctypes.c_int) -> Any:
        try:
            function = self._handle[name]
        except AttributeError:
            raise OSError(f"{self.path} has no function {name}. Install it again.") from None
        function.restype = result
        return function

    def status_of(self, name: str, *arguments: object) -> int:
        return int(self.function(name)(*arguments))

    def call(self, name: str, *arguments: object) -> None:
        if status := self.status_of(name, *arguments):
            raise OSError(f"{name} failed with {self.describe_status(status)}.")

    def describe_status(self, status: int) -> str:
        return f"status {status}"

    def read(self, name: str, *arguments: object, kind: Any = ctypes.c_int) -> int:
        """Call a function that gives its result through its first argument."""
        value = kind()
        self.call(name, ctypes.byref(value), *arguments)
        return int(value.value)


def version_of_loaded(name: str, function: str) -> int | None:
    try:
        return Library(path).read(function) if (path := locate.loaded(name)) else None
    except OSError:
        return None


def describe_nccl() -> dict[str, object]:
    code = version_of_loaded("libnccl", "ncclGetVersion")
    code = code or version_of_loaded("librccl", "ncclGetVersion")
    return {"nccl_version": f"{code // 10000}.{code // 100 % 100}.{code % 100}"} if code else {}
