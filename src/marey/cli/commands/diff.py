"""`marey diff`"""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from marey.base.messages import tell
from marey.cli import tables
from marey.cli.commands.report import Force, check_page, write_page
from marey.cli.errors import WRONG_USAGE, fail, input_errors

if TYPE_CHECKING:
    from fractions import Fraction

    import polars as pl

_SLOWER = 3


def _percentage(text: str) -> Fraction:
    from fractions import Fraction

    # Without its sign, 0.05 could mean either 5% or 0.05%.
    if not re.fullmatch(r"([0-9]{1,9}\.?[0-9]{0,9}|\.[0-9]{1,9}) ?%", text):
        fail(f"--fail-over takes a percentage such as 5%, not {text!r}.", WRONG_USAGE)
    return Fraction(text.rstrip("% ")) / 100


def _gate(totals: pl.DataFrame, allowed: Fraction, given: str) -> None:
    from marey.report.terminal.summary import format_duration

    changes = [
        f"{row['name']} went from {format_duration(row['a_ns'])} to {format_duration(row['b_ns'])}"
        + ("" if row["change"] is None else f" ({row['change']:+.1%})")
        for row in totals.to_dicts()
    ]
    rises = zip(totals["change_ns"], totals["a_ns"], strict=True)
    if any(change_ns > allowed * a_ns for change_ns, a_ns in rises):
        fail(f"B is more than {given} slower than A: {'; '.join(changes)}.", _SLOWER)
    tell(f"B is not more than {given} slower than A: {'; '.join(changes)}.")


def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="The trace before.", readable=False)],
    b: Annotated[Path, typer.Argument(metavar="B", help="The trace after.", readable=False)],
    fail_over: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT",
            help="Exit with 3 if a step, or its device work, grew by more than this, as in 5%.",
        ),
    ] = None,
    page: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="Write an HTML page instead.", readable=False
        ),
    ] = None,
    force: Force = False,
    as_json: tables.AsJson = False,
    as_csv: tables.AsCsv = False,
    limit: tables.Limit = None,
    cluster: tables.Cluster = None,
) -> None:
    """Show what changed in a step, by operator, kernel and module."""
    output = tables.choose_format(as_json, as_csv)
    allowed = None if fail_over is None else _percentage(fail_over)
    if page is not None:
        check_page(page, force=force)

    from marey.analysis.questions.diff import STEP, compare
    from marey.formats.opening import find_job

    with input_errors(f"read {a} and {b}"), tables.progress(cluster) as running:
        jobs = find_job([a]), find_job([b])
        table, notes = comparison = compare(*jobs, running)
    if page is not None:
        from marey.report.web.report import comparison_report

        write_page(page, comparison_report(*jobs, comparison))
    if page is None or output != "text":
        tables.print_table(table, output, limit)
    for letter, job in zip("AB", jobs, strict=True):
        tables.tell_about(job, f"{letter}: ")
    for note in notes:
        tell(note)
    if allowed is None:
        return
    if any(entry["code"] == "file_unreadable" for job in jobs for entry in job.health):
        fail("--fail-over cannot judge a job of which a file is unreadable.")
    _gate(table.filter(table["kind"] == STEP), allowed, str(fail_over))
