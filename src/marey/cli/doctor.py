"""`marey doctor`"""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from marey.capture import clock
from marey.cli.errors import BAD_INPUT


def doctor(
    build: Annotated[
        bool, typer.Option("--build", help="Compile the torch bridge now, as for an image.")
    ] = False,
) -> None:
    """Show which sources work on this machine, and the fix for each that does not."""
    torch_works, torch_state = _check_torch(build)
    hook = "sys.monitoring" if sys.version_info >= (3, 12) else "the profile hook"
    print(f"clock   {_check_clock()}")
    print(f"python  works: {sys.version.split()[0]}, with calls through {hook}")
    print("gc      works")
    print(f"torch   {'works' if torch_works else 'unavailable'}: {torch_state}")
    if build and not torch_works:
        raise typer.Exit(BAD_INPUT)


def _check_clock() -> str:
    choice = clock.choice_in_environment()
    if choice not in clock.CHOICES:
        return f"MAREY_CLOCK cannot be {choice!r}. Choose from: {', '.join(clock.CHOICES)}."
    name = "the CPU's counter" if clock.uses_counter(choice) else "the system clock"
    return f"works: {name} (MAREY_CLOCK={choice})"


def _check_torch(build: bool) -> tuple[bool, str]:
    from marey.sources import torch_bridge

    try:
        import torch
    except Exception as error:
        return False, f"torch cannot be imported ({error}). Install it to record operators."
    try:
        if build or torch_bridge.cached_bridge(torch):
            return (
                True,
                f"{torch.__version__}, with the bridge at {torch_bridge.load_bridge().path}",
            )
        compiler = torch_bridge.find_compiler()[0]
    except torch_bridge.BridgeError as error:
        return False, str(error)
    return True, f"{torch.__version__}. {compiler} builds the bridge on first use, or with --build."
