"""Writes a request's recording as Kineto's JSON. dynolog's get a process of their own for it."""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from marey.base.messages import tell


def write_json(
    recording: str,
    output: str,
    categories: list[str] | None,
    only_pid: int | None = None,
    *,
    trace_name: str | None = None,
) -> None:
    from marey.formats.export import replacing
    from marey.formats.kineto_json import write_kineto_json
    from marey.formats.recording import Recording
    from marey.trace.stream import OnlyCategories

    whole = Recording(Path(recording))
    stream = whole if categories is None else OnlyCategories(whole, categories)
    processes = [each for each in whole.processes if only_pid in (None, each.pid)]
    with replacing(Path(output)) as file:
        write_kineto_json(stream, processes, file, trace_name=trace_name or output)


def _enter_folder_of(output: str, allowed: str) -> str:
    """Returns the file's name. From inside, no link that is put on the way later can mislead us."""
    from marey.control.kineto.requests import is_confined

    folder, name = os.path.split(output)
    if is_confined(output, allowed):
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)
        if is_confined(os.path.join(os.getcwd(), name), allowed):
            return name
    raise OSError(f"it is not a new trace inside {allowed}")


def _publish(draft: str, name: str) -> None:
    """Writing takes long, and another program may have made a file of that name meanwhile."""
    from marey.control.kineto.requests import is_own_trace

    if not is_own_trace(name):
        try:
            os.link(draft, name)  # Unlike a rename, it never replaces anything.
            return
        except OSError:  # Some filesystems have no links.
            if os.path.lexists(name):
                raise OSError("it is a file that marey did not write") from None
    os.replace(draft, name)


def main() -> None:
    recording, output, allowed, categories = json.loads(sys.argv[1])
    try:
        os.nice(10)
        name = _enter_folder_of(output, allowed)
        with tempfile.TemporaryDirectory(prefix=".marey-", dir=".") as private:
            draft = os.path.join(os.path.basename(private), name)
            write_json(recording, draft, categories, trace_name=output)
            _publish(draft, name)
    except Exception as error:
        tell(f"cannot write {output}: {error}. The recording is kept in {recording}")
        sys.exit(1)
    shutil.rmtree(recording, ignore_errors=True)
    tell(f"wrote {output}")
