"""What a command says once it has made a recording."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from pathlib import Path

from marey.capture import layout, staging
from marey.capture.notices import tell

# Beyond this, reading the recording would hold up whatever comes after the command.
_LARGEST_SUMMARISED = 10**9


def summarise_and_point_on(path: str, verb: str = "recorded") -> None:
    """Writes to standard error. Ctrl-C skips the summary."""
    shown = path
    with contextlib.suppress(OSError):  # The program may have deleted the current folder.
        shown = path.removeprefix(os.getcwd() + os.sep)
    name = shlex.quote(shown)
    try:
        staging.salvage(path)
        _print_summary(Path(path))
    except KeyboardInterrupt:
        pass
    except Exception as error:
        tell(f"cannot summarise the recording: {error}")
    tell(f"{verb} into {shown}. Next:")
    for command in (f"summary {name}", f"view {name}", f"export {name} -o trace.json.gz"):
        print(f"  marey {command}", file=sys.stderr)


def _print_summary(path: Path) -> None:
    host = layout.host_name()  # The commands on other hosts speak for their own processes.
    size = sum(each.stat().st_size for each in path.iterdir() if layout.host_of(each.name) == host)
    if size > _LARGEST_SUMMARISED:
        tell(f"the recording is {size / 1e9:.1f} GB, so its summary is left for later.")
        return

    from marey.analysis.summary import summarise
    from marey.report.terminal import print_summary
    from marey.trace.recording import Recording

    summary = summarise(Recording(path, only_host=host))
    print(file=sys.stderr)
    print_summary(summary, sys.stderr, rows=8, detailed=1)
