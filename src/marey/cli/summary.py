"""`marey summary`"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from marey.cli.errors import input_errors


def summary(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A recording.", readable=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead.")] = False,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Rows in each table. [default: 12, or 1000 in JSON]"),
    ] = None,
) -> None:
    """Show where the time went, and what the recording lacks."""
    from marey.analysis.summary import DEFAULT_LIMIT, summarise
    from marey.report.terminal import print_summary
    from marey.trace.recording import Recording

    with input_errors(f"read {path}"):
        least = 1 if as_json and limit else DEFAULT_LIMIT
        result = summarise(Recording(path), max(limit or 0, least))
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_summary(result, sys.stdout, rows=limit or 12)
