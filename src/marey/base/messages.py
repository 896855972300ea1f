"""Messages to the person running the program. Neither kind can raise into it."""

from __future__ import annotations

import contextlib
import sys
import warnings

from marey import _native


def printable(text: str) -> str:
    """Escape codes and direction marks in a name must not act on the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {str(error)[:300]}"
    except Exception:
        return type(error).__name__


def pass_on_interruption(error: BaseException) -> None:
    """Ctrl-C, and whatever a signal's handler raises, is the program's wherever it lands."""
    if _native.is_interruption(error):
        raise error


def tell(message: str) -> None:
    if sys.stderr is not None:
        # It may be closed, or a signal handler may have interrupted a write to it.
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            sys.stderr.write(f"marey: {printable(message)}\n")
            sys.stderr.flush()


def warn(message: str) -> None:
    try:
        # A file name with no source keeps our own code out of the warning's text.
        warnings.warn_explicit(message, RuntimeWarning, "marey", 0, module="marey")
    except Exception as error:  # Warnings are errors in this program, or cannot be shown.
        pass_on_interruption(error)
        tell(message)
