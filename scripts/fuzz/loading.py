"""What must hold for any file, however damaged."""

import json
from pathlib import Path

import marey


def check_loads_or_is_refused(path: Path) -> None:
    try:
        trace = marey.load(path)
    except marey.TraceError:
        return
    events = trace.events
    assert events["id"].is_unique().all(), "two events have one id"
    assert (events["duration_ns"].fill_null(0) >= 0).all(), "an event ends before it starts"
    for text in events["args"]:
        assert isinstance(json.loads(text), dict), "arguments are no JSON object"
    try:
        trace.export("export.json", force=True)
    except marey.TraceError:
        return
    json.loads(Path("export.json").read_bytes())
