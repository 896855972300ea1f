"""`record_function`: a span that torch.compile can trace through."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

from marey._native import span

_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])

ASYNC_ARGUMENT = "ends_with_future"


def _is_being_compiled() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


class record_function:
    """Names a block or a function in the profile. It does nothing while nothing records."""

    _awaits_future = False

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        if _is_being_compiled():  # The compiler knows torch's own, even across a graph break.
            return cast(Self, sys.modules["torch"].profiler.record_function(*args, **keywords))
        return object.__new__(cls)

    def __init__(self, name: str, args: str | None = None) -> None:
        self.name = name
        self.args = args
        self._span = span(name) if args is None else span(name, args=args)

    def __enter__(self) -> Self:
        self._span.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._span.__exit__()

    def __call__(self, function: _FunctionT) -> _FunctionT:
        import inspect  # Slow to import, and most programs decorate nothing.

        if (
            inspect.iscoroutinefunction(function)
            or inspect.isgeneratorfunction(function)
            or inspect.isasyncgenfunction(function)
        ):
            return self._span(function)
        name, text = self.name, self.args

        @functools.wraps(function)
        def wrapper(*args: Any, **keywords: Any) -> Any:
            with record_function(name, text):
                return function(*args, **keywords)

        return cast(_FunctionT, wrapper)

    def _call_end_callbacks_on_future(self, fut: Any) -> Any:
        """End when the future is done, not with the block. Returns the future."""
        if self._awaits_future:
            raise RuntimeError(
                "_call_end_callbacks_on_future can only be called once. "
                "Use one record_function for each future."
            )
        self._awaits_future = True
        return self._span.set(**{ASYNC_ARGUMENT: True}).end_on(fut)
