"""The memory of the processes in which marey reads traces for this one."""

from pathlib import Path

from marey.operate.helper import client


def helper_peaks_mb() -> list[float]:
    """A helper stays for a while after its work, so ask right after that."""
    helpers = (helper for idle in client._idle.values() for helper in idle)
    statuses = (Path(f"/proc/{helper.pid}/status").read_text() for helper in helpers)
    return [int(each.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6 for each in statuses]
