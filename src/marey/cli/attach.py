"""`marey attach`"""

from __future__ import annotations

import contextlib
import datetime
import os
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from marey.capture import folder, options
from marey.capture.job import find_job
from marey.capture.notices import tell
from marey.cli import recording_options as shared
from marey.cli.afterwards import summarise_and_point_on
from marey.cli.errors import BAD_INPUT, fail, input_errors, usage_errors
from marey.cli.recording_options import option
from marey.control import kineto_config
from marey.control.kineto_config import Config
from marey.control.request import Request

if TYPE_CHECKING:
    from marey.cli.attachment import Attachment
    from marey.control.client import Target

_DEFAULT_DURATION_NS = 2 * 10**9
_INTERRUPTED = 130


def attach(
    pids: Annotated[
        list[int] | None,
        typer.Argument(metavar="PID...", help="Each also stands for the workers under it.", min=1),
    ] = None,
    everyone: Annotated[bool, typer.Option("--all", help="All that `marey ps` lists.")] = False,
    output: Annotated[
        str | None,
        option("DIR", "The recording. [default: attach-DATE-TIME.marey]", "-o", "--output"),
    ] = None,
    duration: Annotated[str | None, option("TIME", "Record for this long. [default: 2s]")] = None,
    steps: Annotated[
        str | None, option("N|A:B", "Record the next N steps, or from A up to but not B.")
    ] = None,
    warmup: Annotated[
        str | None, option("TIME|N", "First run with hooks in place for this long, or N steps.")
    ] = None,
    delay: Annotated[str | None, option("TIME", "Start after this long.")] = None,
    start_at: Annotated[
        str | None, option("TIME", "Start at 14:30:05, an ISO date and time, or Unix seconds.")
    ] = None,
    round_up: Annotated[
        int | None,
        typer.Option(min=1, max=2**31, metavar="N", help="Start at a multiple of N steps."),
    ] = None,
    timeout: Annotated[
        str | None, option("TIME", "Give up if no step comes for this long. [default: 60s]")
    ] = None,
    config: Annotated[str | None, option("FILE", "A Kineto config. Flags override it.")] = None,
    preempt: Annotated[
        bool, typer.Option("--preempt", help="First stop the program's own process-wide captures.")
    ] = False,
    python: shared.Python = None,
    shapes: shared.Shapes = False,
    memory: shared.Memory = False,
    sources: shared.Sources = None,
    ring: shared.Ring = None,
    max_size: shared.MaxSize = None,
    ranks: shared.Ranks = None,
    job: shared.Job = None,
    force: shared.Force = False,
) -> None:
    """Record processes that are already running."""
    from marey.cli import targets

    with usage_errors():
        if bool(pids) == everyone:
            raise ValueError("give either the pids to record or --all. `marey ps` lists them.")
        chosen = shared.parse(python, sources, ring, max_size, shapes=shapes, memory=memory)
        rank_ranges = None if ranks is None else options.parse_ranks("--ranks", ranks)
        window = _parse_window(duration, steps, timeout) | _parse_start(delay, start_at)
    if start_at is not None and window["start_at_ns"] < time.time_ns():
        now = time.strftime("%H:%M:%S")
        fail(f"--start-at {start_at} has passed: it is {now} here. Give a later time.")
    settings = Config({}) if config is None else _read_config(config)

    problems: list[str] = []
    processes = targets.choose(pids or [], rank_ranges, problems)
    for problem in problems:
        tell(problem)
    if not processes:
        raise typer.Exit(BAD_INPUT)

    request = Request("", chosen, duration_ns=_DEFAULT_DURATION_NS)
    if config is not None:
        request = _from_config(settings, chosen, python, any(p.status["step"] for p in processes))
    with usage_errors():
        request = _finish(request._replace(preempt=preempt, **window), warmup, round_up)  # type: ignore[arg-type]
    job = job or find_job() or (start_at and f"at-{request.start_at_ns // 10**6}") or None
    files = _json_files(settings, processes, force)
    request = request._replace(folder=_claim(output, job, force, processes))

    status = _record(request, processes, job is not None)
    if not folder.remove_if_unused(request.folder):
        _write_json(request.folder, files, settings)
        summarise_and_point_on(request.folder)
    raise typer.Exit(status or (BAD_INPUT if problems else 0))


def _parse_window(duration: str | None, steps: str | None, timeout: str | None) -> dict[str, int]:
    window = (
        {} if timeout is None else {"step_timeout_ns": shared.parse_length_ns("--timeout", timeout)}
    )
    if duration is not None and steps is not None:
        raise ValueError("--steps cannot be used with --duration. Choose one way.")
    if duration is not None:
        return window | {"duration_ns": shared.parse_length_ns("--duration", duration), "steps": 0}
    if steps is not None:
        first, end = options.parse_steps("--steps", steps)
        return window | {"steps": end - first, "start_step": first, "is_exact": ":" in steps}
    return window


def _parse_start(delay: str | None, start_at: str | None) -> dict[str, int]:
    if delay is not None and start_at is not None:
        raise ValueError("--delay cannot be used with --start-at. Choose one way.")
    if delay is not None:
        return {"start_at_ns": time.time_ns() + options.parse_duration_ns("--delay", delay)}
    if start_at is None:
        return {}
    text = start_at.strip()
    try:
        if re.fullmatch(r"@?\d{9,10}(\.\d*)?", text):
            seconds = float(text.lstrip("@"))
        elif re.match(r"\d\d?:", text):
            clock = datetime.time.fromisoformat(text if text[2] == ":" else f"0{text}")
            today = datetime.datetime.now(clock.tzinfo).date()
            seconds = datetime.datetime.combine(today, clock).timestamp()
        else:
            seconds = datetime.datetime.fromisoformat(text).timestamp()
        if seconds >= 2**62 / 1e9:
            raise ValueError
    except (ValueError, OverflowError, IndexError):
        raise ValueError(
            f"--start-at cannot be {start_at!r}. Give a time such as 14:30:05, "
            "2030-01-31T14:30:05Z, or Unix seconds."
        ) from None
    return {"start_at_ns": round(seconds * 1e6) * 1000}


def _finish(request: Request, warmup: str | None, round_up: int | None) -> Request:
    if round_up is not None:
        if not request.steps or request.is_exact:
            raise ValueError("--round-up moves the start of --steps N. Add that.")
        request = request._replace(round_up=round_up, round_offset=0)
    if warmup is None:
        return request
    if request.steps and re.fullmatch(r"\s*\d{1,9}\s*", warmup):
        return request._replace(warmup_steps=int(warmup))
    return request._replace(warmup_ns=options.parse_duration_ns("--warmup", warmup))


def _read_config(path: str) -> Config:
    try:
        with input_errors(f"read the base config, which {kineto_config.BASE_VARIABLE} names"):
            base = kineto_config.read_base()
        with input_errors(f"read {path}"):
            config = kineto_config.read(path)
    except kineto_config.ConfigError as error:
        fail(str(error))
    for warning in (*base.warnings, *config.warnings):
        tell(warning)
    return config.over(base)


def _from_config(
    config: Config, chosen: options.Options, python: str | None, has_steps: bool
) -> Request:
    try:
        request = kineto_config.request_for(config, "", has_steps=has_steps)
    except kineto_config.ConfigError as error:
        fail(str(error))
    if config.settings.get("iterations") and not request.steps:
        tell("no step has been taken yet, so the trace is by time, as it would be in Kineto.")
    asked = request.options
    return request._replace(
        options=chosen._replace(
            python=chosen.python if python else asked.python,
            shapes=chosen.shapes or asked.shapes,
            memory=chosen.memory or asked.memory,
        )
    )


def _json_files(config: Config, processes: list[Target], force: bool) -> dict[int, str]:
    log_file = config.settings.get("log_file")
    files = {p.pid: kineto_config.output_name(log_file, p.pid) for p in processes if log_file}
    if len(set(files.values())) < len(files):
        fail(f"several processes would write {log_file}. End ACTIVITIES_LOG_FILE in .json.")
    for file in files.values():
        if os.path.lexists(file) and not force:
            fail(f"{file} already exists. Choose another ACTIVITIES_LOG_FILE, or use --force.")
    return files


def _write_json(recording: str, files: dict[int, str], config: Config) -> None:
    from marey.cli.convert import write_json

    recorded = {name.split("-")[-2] for name in os.listdir(recording) if name.endswith(".mrec")}
    for pid, file in files.items():
        if str(pid) in recorded:
            with input_errors(f"write {file}"):
                write_json(recording, file, config.categories, pid)
            tell(f"wrote {file}")


def _claim(output: str | None, job: str | None, force: bool, processes: list[Target]) -> str:
    from marey.control.client import owner_of

    with input_errors("find the current folder"):
        path = os.path.abspath(output) if output else folder.default_path("attach", job)
    with input_errors(f"record into {path}"):
        is_new = not os.path.lexists(path)
        folder.claim(path, job, force=force, remedy="Choose another output, or use --force.")
        owners = {owner_of(each.pid) for each in processes} - {None, os.geteuid()}
        if is_new and len(owners) == 1:  # The processes write their own files.
            os.chown(path, owners.pop() or 0, -1)
    return path


@contextlib.contextmanager
def _progress(request: Request) -> Iterator[Callable[[Attachment], None]]:
    """A live line on a terminal, and in a log a line for each new state."""
    from rich.console import Console
    from rich.text import Text

    console, told = Console(stderr=True), {""}
    began: dict[str, float] = {}

    def show(attachment: Attachment) -> None:
        news = [
            attachment.news[each] for each in attachment.asked if each not in attachment.leaders
        ]
        states = Counter(each.get("state", "") for each in news if "outcome" not in each)
        state = next(iter(states.most_common(1)), ("", 0))[0]
        if state == "collecting":
            elapsed = time.monotonic() - began.setdefault(state, time.monotonic())
            taken = min(each.get("steps_taken", 0) for each in news)
            seconds = f"{elapsed:.1f} of {request.duration_ns / 1e9:g} s"
            detail = f"{taken} of {request.steps} steps" if request.steps else seconds
        else:
            detail = f"step {max((each.get('step', 0) for each in news), default=0)}"
        if console.is_terminal:
            status.update(Text(f"{state or 'asking'}: {detail}. Ctrl-C keeps what is recorded."))
        elif state not in told:
            told.add(state)
            tell(state)

    with console.status("") as status:
        yield show


def _record(request: Request, processes: list[Target], is_shared: bool) -> int:
    from marey.cli.attachment import Attachment

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    was_interrupted = False
    with _progress(request) as show:
        attachment = Attachment(processes, show)
        try:
            attachment.start(request)
            attachment.wait(request.step_timeout_ns / 1e9)
        except KeyboardInterrupt:
            was_interrupted = True
            with contextlib.suppress(KeyboardInterrupt):
                attachment.stop()
    if is_shared:
        folder.mark_finished(request.folder)
    results = [_tell_outcome(attachment, target) for target in attachment.asked]
    sys.stderr.flush()
    return _INTERRUPTED if was_interrupted else 0 if all(results) else BAD_INPUT


def _tell_outcome(attachment: Attachment, target: Target) -> bool:
    """Returns whether it did as asked. A worker may end at any time."""
    from marey.report.terminal import format_duration

    news, rank = attachment.news[target], target.status["rank"]
    who = f"process {target.pid}" + ("" if rank is None else f" (rank {rank})")
    leader = attachment.leaders.get(target)
    if "refused" in news:
        tell(f"{who} refused: {news['refused']}")
        return False
    if (outcome := news.get("outcome")) is None:
        tell(news.get("silence") or f"{who} ended, or was cut off. What it recorded is kept.")
        return leader is not None and "silence" not in news
    if leader is not None:
        tell(f"{who} recorded along with process {leader.pid}.")
        return True
    what, first = format_duration(outcome["duration_ns"]), outcome["first_step"]
    if first is not None:
        what = f"steps {first}:{first + outcome['steps']} in {what}"
    what = what if outcome["has_events"] else "nothing"
    tell(f"{who} recorded {what}" + (f": {outcome['problem']}" if outcome["problem"] else "."))
    return not outcome["problem"]
