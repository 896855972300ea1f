"""`marey export`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from marey.capture.notices import tell
from marey.capture.options import includes_rank, parse_ranks
from marey.cli.errors import fail, input_errors, usage_errors


def export(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A recording.", readable=False)],
    output: Annotated[
        str,
        typer.Option(
            "-o",
            "--output",
            metavar="FILE",
            help="A .json or .json.gz file, or FOLDER/ for one file for each rank.",
        ),
    ],
    ranks: Annotated[
        str | None, typer.Option(metavar="LIST", help="Only these ranks, as in 0,8-15.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
) -> None:
    """Write Kineto's JSON, for Perfetto and HolisticTraceAnalysis."""
    from marey._trace import Trace
    from marey.trace import export as writer
    from marey.trace.recording import Recording

    with usage_errors():
        ranges = None if ranks is None else parse_ranks("--ranks", ranks)
        writer.check_output(output)
    with input_errors(f"read {path}"):
        recording = Recording(path)
    processes = recording.processes
    if ranges is not None:
        processes = [p for p in processes if p.rank is not None and includes_rank(ranges, p.rank)]
        if not processes:
            fail(f"{path} has no rank in {ranks}. `marey summary` lists the ranks it has.")
    with input_errors(f"write {output}"):
        written = writer.export(recording, output, force=force, as_trace=Trace, processes=processes)

    tell(f"wrote {written[0] if len(written) == 1 else f'{len(written)} files in {output}'}")
    if writer.is_folder(output) and any(process.rank is None for process in processes):
        tell("launchers have no rank, and are left out. A single .json file includes them.")
    if not writer.is_folder(output) and len({each.rank for each in processes} - {None}) > 1:
        tell("this is one timeline of all ranks. For one file for each rank, use -o FOLDER/")
    if health := recording.health():
        codes = ", ".join(dict.fromkeys(entry["code"] for entry in health))
        tell(f"health: {codes}. `marey summary` explains.")
