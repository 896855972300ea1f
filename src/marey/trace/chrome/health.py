"""Says what was repaired in a Chrome trace, and what could not be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from marey.trace.stream import HealthEntry

# By what the indexer counts.
_ENTRIES = {
    "empty": ("nothing_recorded", "The file has no events. Was the profiler ever active?"),
    "repaired": (
        "events_repaired",
        "Events had raw quotes, backslashes, control bytes or invalid UTF-8, and were repaired.",
    ),
    "repaired_metadata": ("events_repaired", "Metadata was badly escaped, and was repaired."),
    "lost": ("events_unreadable", "At least this many events were damaged beyond repair."),
    "bad_time": ("events_unreadable", "Events had no valid time, and were left out."),
    "bad_duration": ("durations_invalid", "Durations were negative or no numbers, and are 0."),
    "bad_metadata": ("metadata_dropped", "Part of the metadata was damaged, and was left out."),
    "trailing": ("file_damaged", "There is more text after the trace. Any events in it were read."),
    "unmatched_end": ("unmatched_ends", "Events ended whose beginnings are not in the file."),
    "unfinished": (
        "unfinished_events",
        "Events were still open at the end. They have finished=false, and run to that time.",
    ),
    "crowded_flow": ("flows_dropped", "Flows were left out, because an event can have only one."),
    "before_launch": (
        "gpu_before_launch",
        "GPU work seems to start before its launch, so the GPU's clock is off by at least that "
        "much. Durations are not affected.",
    ),
}


def health_of(
    counts: Mapping[str, int], cut: str, too_large: list[str], exported: Any
) -> list[HealthEntry]:
    """`exported` is the health that marey's own export has put in the file."""
    found = [(*_ENTRIES[what], counts[what]) for what in _ENTRIES if counts.get(what)]
    if cut:
        message = f"The file was read as far as it goes, but {cut}. What followed is missing."
        found.insert(0, ("file_cut_off", message, 1))
    if phases := {what[-1]: count for what, count in counts.items() if what.startswith("phase ")}:
        message = (
            f"Events of the phases {', '.join(phases)} are no spans or marks, and were left out."
        )
        found.append(("unknown_records", message, sum(phases.values())))
    if too_large:
        message = f"Metadata of over 1 MiB was left out: {', '.join(too_large[:5])[:200]}."
        found.append(("metadata_dropped", message, len(too_large)))
    for each in exported if isinstance(exported, list) else ():
        match each:
            case {"code": str(code), "message": str(message), "count": int(count)}:
                if all(code != known[0] or message != known[1] for known in found):
                    found.append((code, message, count))
    return [{"code": code, "message": message, "count": count} for code, message, count in found]
