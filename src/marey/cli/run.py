"""`marey run`"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand

from marey.capture import children, folder, knobs, layout, options, staging
from marey.capture.job import find_job
from marey.capture.notices import tell
from marey.cli.errors import WRONG_USAGE, fail, input_errors, usage_errors
from marey.cli.supervisor import exit_like, original_environment, supervise
from marey.sources import find_sources

USAGE = "[OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGUMENTS]..."

# Beyond this, reading the recording would hold up whatever comes after the program.
_LARGEST_SUMMARISED = 10**9


class RunCommand(TyperCommand):
    """Stops reading options where the program begins, since what follows is the program's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            flag for each in self.params if not getattr(each, "is_flag", True) for flag in each.opts
        }
        index = 0
        while index < len(args) and args[index].startswith("-"):
            if args[index] in ("--", "-") or args[index].startswith("-m"):
                break
            index += 2 if args[index] in takes_value else 1
        ctx.meta["program"] = args[index:]
        return super().parse_args(ctx, args[:index])


class _Program(NamedTuple):
    name: str
    command: list[str]


def _option(metavar: str, text: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text)


def run(
    context: typer.Context,
    output: Annotated[
        str | None,
        _option("DIR", "The recording. [default: PROGRAM-DATE-TIME.marey]", "-o", "--output"),
    ] = None,
    python: Annotated[str, _option("MODE", "sample, calls or off.", "--python")] = "sample",
    shapes: Annotated[
        bool, typer.Option("--shapes", help="Record operators' inputs, modules and FLOPs.")
    ] = False,
    memory: Annotated[bool, typer.Option("--memory", help="Record torch's allocations.")] = False,
    steps: Annotated[
        str | None, _option("N|A:B", "Only the first N steps, or from A up to but not B.")
    ] = None,
    delay: Annotated[
        str | None, _option("TIME", "Start recording after this long, as in 30s.")
    ] = None,
    duration: Annotated[str | None, _option("TIME", "Record for only this long.")] = None,
    sources: Annotated[
        str | None, _option("LIST", "Such as python,gc,torch. [default: all available]")
    ] = None,
    ring: Annotated[
        str | None, _option("SIZE", "Keep only this much of each process's newest events.")
    ] = None,
    max_size: Annotated[
        str | None, _option("SIZE", "The most that each process writes. [default: 2GB]")
    ] = None,
    ranks: Annotated[str | None, _option("LIST", "Record only these, as in 0,8-15.")] = None,
    job: Annotated[
        str | None,
        _option("ID", "Launchers with one id share the folder. [default: Slurm's or torchrun's]"),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier recording.")] = False,
) -> None:
    """Record a program and its children, and show where the time went."""
    known = find_sources()
    with usage_errors():
        size = options.parse_size("--max-size", "2GB" if max_size is None else max_size)
        if ring is not None and max_size is not None:
            raise ValueError("--ring and --max-size both set the file's size. Give one of them.")
        chosen = options.Options(
            scope="process",
            python=options.choose("--python", python, options.PYTHON_MODES),
            sources=None if sources is None else options.parse_sources("--sources", sources, known),
            max_size=size if ring is None else options.parse_size("--ring", ring),
            is_ring=ring is not None,
            shapes=shapes,
            memory=memory,
        )
        rank_ranges = None if ranks is None else options.parse_ranks("--ranks", ranks)
        step_range = None if steps is None else options.parse_steps("--steps", steps)
        window_ns = _parse_window(delay, duration)
        if step_range and window_ns:
            raise ValueError("--steps cannot be used with --delay or --duration. Choose one way.")
    knobs.from_environment(known, lambda problem: fail(problem, WRONG_USAGE))
    program = _find_program(context.meta["program"])

    environment = original_environment()
    job = job or find_job(program.command)
    with input_errors("find the current folder"):
        path = os.path.abspath(output) if output else folder.default_path(program.name, job)
    with input_errors(f"record into {path}"):
        if not _claim(path, job, force):
            exit_like(supervise(program.command, environment))

    invitations = [
        *children.read_invitations(),
        children.Invitation(path, chosen, ranks=rank_ranges, steps=step_range, window_ns=window_ns),
    ]
    status = supervise(
        program.command, environment | children.environment_for(invitations, environment)
    )
    try:
        if job is not None:
            folder.mark_finished(path)
        _report(path, status)
    finally:  # Whatever happens to the summary, the status is the program's.
        exit_like(status)


def _parse_window(delay: str | None, duration: str | None) -> tuple[int, int] | None:
    if delay is None and duration is None:
        return None
    from_ns = time.monotonic_ns() + options.parse_duration_ns("--delay", delay or "0")
    if duration is None:
        return from_ns, 2**62
    if (length_ns := options.parse_duration_ns("--duration", duration)) == 0:
        raise ValueError(f"--duration cannot be {duration!r}. Give a time above zero.")
    return from_ns, from_ns + length_ns


def _claim(path: str, job: str | None, force: bool) -> bool:
    """Returns False if the disk is full, which must not keep the program from running."""
    try:
        remedy = "Choose another output, or replace it with --force."
        if folder.claim(path, job, force=force, remedy=remedy):
            tell(f"joining the recording of job {job}")
    except OSError as error:
        if not folder.is_disk_full(error):
            raise
        tell(f"cannot record into {path}: {error.strerror}. The program runs unrecorded.")
        folder.leave_word(path, "the disk was full.")
        return False
    staging.staging_folder_for(path)
    return True


def _find_program(words: list[str]) -> _Program:
    first, *rest = words or ["--"]
    if first in ("--", "-m") and not rest:
        fail(f"nothing to run. Usage: marey run {USAGE}", WRONG_USAGE)
    if first == "--":
        if shutil.which(rest[0]) is not None:
            scripts = [word for word in rest if word.endswith(".py")]
            return _Program((scripts or rest)[0], rest)
        if not rest[0].endswith(".py"):
            fail(f"cannot run {rest[0]}: it is not an executable file, and not on PATH.")
        first, *rest = rest
    elif first.startswith("-m"):
        module = first[2:] or rest[0]
        if not _has_module(module):
            fail(f"cannot run -m {module}: {sys.executable} has no such module.")
        return _Program(module, [sys.executable, *words])
    if first != "-" and not os.access(first, os.R_OK):
        if os.path.exists(first):
            fail(f"cannot run {first}: it may not be read.")
        hint = f" To run a command: marey run -- {shlex.join(words)}" if shutil.which(first) else ""
        fail(f"cannot run {first}: there is no such script.{hint}")
    return _Program(first, [sys.executable, first, *rest])


def _has_module(module: str) -> bool:
    """Checks only the top package, since looking deeper would run its code here."""
    sys.path.insert(0, "")
    try:
        return importlib.util.find_spec(module.partition(".")[0]) is not None
    except (ImportError, ValueError):
        return False
    finally:
        sys.path.pop(0)


def _report(path: str, status: int) -> None:
    shown = path
    with contextlib.suppress(OSError):  # The program may have deleted the current folder.
        shown = path.removeprefix(os.getcwd() + os.sep)
    name = shlex.quote(shown)
    if status < 0:
        tell(f"the program was ended by signal {-status} ({signal.strsignal(-status)}).")
    try:
        staging.salvage(path)
        _print_summary(Path(path))
    except KeyboardInterrupt:
        pass
    except Exception as error:
        tell(f"cannot summarise the recording: {error}")
    tell(f"recorded into {shown}. Next:")
    print(f"  marey summary {name}\n  marey export {name} -o trace.json.gz", file=sys.stderr)


def _print_summary(path: Path) -> None:
    # A second Ctrl-C or SIGTERM skips the summary. One that was meant for the program does not.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.sigtimedwait({number}, 0)
        signal.signal(number, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})

    host = layout.host_name()  # The launchers on other hosts speak for their own processes.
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
