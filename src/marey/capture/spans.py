"""The parts of `marey.span` that are not on the hot path: decorators and futures."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from marey import _native

Function = Callable[..., Any]

# The futures that recorded spans wait for, by ticket.
_awaited: dict[int, tuple[_native.span, Any]] = {}


def end_on(span: _native.span, future: Any) -> Any:
    if not hasattr(future, "add_done_callback"):
        raise TypeError(
            "end_on() needs a concurrent.futures, asyncio or torch future, "
            f"not {type(future).__name__}"
        )
    ticket, is_recorded = span._await_future()

    def end(_: object) -> None:
        span._end_awaited(ticket)
        _awaited.pop(ticket, None)

    if is_recorded:
        _awaited[ticket] = (span, future)
    future.add_done_callback(end)
    return future


def end_spans_of_done_futures(*, forget_others: bool) -> None:
    """A future wakes its waiters before it runs its callbacks, so a capture can stop in between."""
    for ticket, (span, future) in _awaited.copy().items():
        try:
            if future.done():
                span._end_awaited(ticket)
        except Exception:
            continue
    if forget_others:
        _awaited.clear()


def reduce(span: _native.span, name: str, args: dict[str, object]) -> tuple[Any, ...]:
    """Pickle the name and arguments, so that a decorated function can go to another process."""
    return functools.partial(_native.span, name, **args), ()


def decorate(template: _native.span, function: Any) -> Any:
    """Each call gets its own copy of the span, which makes recursion and threads safe."""
    import inspect  # Slow to import, and most programs that are recorded decorate nothing.

    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(template, function.__func__))
    if isinstance(function, property) and function.fget is not None:
        return function.getter(decorate(template, function.fget))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"marey.span decorates functions and methods, not {function!r}")
    if inspect.isasyncgenfunction(function):
        wrapper = _wrap_async_generator(template, function)
    elif inspect.iscoroutinefunction(function):
        wrapper = _wrap_coroutine(template, function)
    elif inspect.isgeneratorfunction(function):
        wrapper = _wrap_generator(template, function)
        flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
        if flags & inspect.CO_ITERABLE_COROUTINE:
            wrapper = types.coroutine(wrapper)
    else:
        wrapper = _wrap_function(template, function)
    return functools.update_wrapper(wrapper, function)


def _wrap_function(template: _native.span, function: Function) -> Function:
    def wrapper(*args: Any, **keywords: Any) -> Any:
        with template._copy():
            return function(*args, **keywords)

    return wrapper


def _wrap_coroutine(template: _native.span, function: Function) -> Function:
    async def wrapper(*args: Any, **keywords: Any) -> Any:
        with template._copy():
            return await function(*args, **keywords)

    return wrapper


def _wrap_generator(template: _native.span, function: Function) -> Function:
    def wrapper(*args: Any, **keywords: Any) -> Generator[Any, Any, Any]:
        span = template._copy().start()  # Not a block: a generator can outlive its caller's.
        try:
            return (yield from function(*args, **keywords))
        finally:
            span.end()

    return wrapper


def _wrap_async_generator(template: _native.span, function: Function) -> Function:
    async def wrapper(*args: Any, **keywords: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **keywords)
        span = template._copy().start()
        try:
            # The loop closes this wrapper at shutdown. It must not also close the inner generator.
            hooks = sys.get_asyncgen_hooks()
            sys.set_asyncgen_hooks(None, lambda _: None)
            try:
                resume = generator.asend(None)
            finally:
                sys.set_asyncgen_hooks(*hooks)
            while True:
                item = await resume
                try:
                    resume = generator.asend((yield item))
                except GeneratorExit:
                    await generator.aclose()
                    raise
                except BaseException as thrown:
                    resume = generator.athrow(thrown)
        except StopAsyncIteration:
            return
        finally:
            span.end()

    return wrapper
