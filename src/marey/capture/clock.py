"""Chooses between the CPU's counter and the system clock."""

from __future__ import annotations

import functools
import os

from marey.base.shortage import is_shortage

CHOICES = ("auto", "tsc", "system")

_CLOCKSOURCE_FOLDER = "/sys/devices/system/clocksource/clocksource0"


def _read(path: str) -> list[str]:
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return file.read(8192).split()
    except OSError as error:
        if is_shortage(error):
            raise
        return []


def is_counter_trustworthy(
    machine: str, current: list[str], available: list[str], cpu_flags: list[str]
) -> bool:
    """Go by the kernel, which has tested that the counter is steady and agrees across cores."""
    if machine == "aarch64":
        return current == ["arch_sys_counter"]
    if machine != "x86_64":
        return False
    # Virtual machines often prefer their own clock. A TSC that failed a test leaves the list.
    is_invariant = "constant_tsc" in cpu_flags and "nonstop_tsc" in cpu_flags
    return current == ["tsc"] or ("tsc" in available and is_invariant)


@functools.cache
def _auto_uses_counter() -> bool:
    return is_counter_trustworthy(
        os.uname().machine,
        _read(f"{_CLOCKSOURCE_FOLDER}/current_clocksource"),
        _read(f"{_CLOCKSOURCE_FOLDER}/available_clocksource"),
        _read("/proc/cpuinfo"),
    )


def uses_counter(choice: str) -> bool:
    if choice == "auto":
        return _auto_uses_counter()
    return choice == "tsc" and os.uname().machine in ("x86_64", "aarch64")
