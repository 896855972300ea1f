"""Judges the cases, and gives the outcome as a table and as JSON."""

import json
import time
import traceback
from pathlib import Path
from typing import NamedTuple

from .cases import CASES, Case
from .runner import RunError, Runner

_MOST_PROBLEMS_SHOWN = 4
_LONGEST_LINE = 200


class Outcome(NamedTuple):
    case: str
    result: str  # "pass", "FAIL" or "skip"
    seconds: float
    remark: str
    problems: list[str]


def judge(case: Case, runner: Runner) -> Outcome:
    if case.is_cuda_only and runner.source != "cuda":
        return Outcome(case.name, "skip", 0, "for NVIDIA only", [])
    start, problems, remark = time.monotonic(), [], ""
    findings = case.judge(runner)
    try:
        while True:
            problems.append(next(findings))
    except StopIteration as end:
        remark = end.value or ""
    except RunError as error:
        problems.append(str(error))
    except Exception as error:  # One unreadable trace must not cost the other cases their turn.
        place = traceback.extract_tb(error.__traceback__)[-1]
        problems.append(f"{error!r}, at {Path(place.filename).name}:{place.lineno}")
    seconds = round(time.monotonic() - start, 1)
    return Outcome(case.name, "FAIL" if problems else "pass", seconds, remark, problems)


def as_row(outcome: Outcome) -> str:
    width = max(len(case.name) for case in CASES)
    head = f"{outcome.case:{width}}  {outcome.result}  {outcome.seconds:5.1f} s  {outcome.remark}"
    details = [problem[:_LONGEST_LINE] for problem in outcome.problems[:_MOST_PROBLEMS_SHOWN]]
    if more := len(outcome.problems) - len(details):
        details.append(f"and {more} more")
    return "\n    ".join([head.rstrip(), *details])


def write_report(path: Path, machine: dict[str, str], outcomes: list[Outcome]) -> None:
    report = {"machine": machine, "cases": [outcome._asdict() for outcome in outcomes]}
    path.write_text(json.dumps(report, indent=1) + "\n")
