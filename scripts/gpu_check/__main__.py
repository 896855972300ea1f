"""Tries marey's GPU sources on this machine's GPU, offline and in under five minutes."""

import argparse
import collections
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from . import workloads
from .cases import CASES
from .report import as_row, judge, write_report
from .runner import RunError, Runner

_TOTAL_SECONDS = 285
_COMPILING_SECONDS = 150


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m scripts.gpu_check", description=__doc__)
    parser.add_argument(
        "--output",
        type=Path,
        default=os.environ.get("OUT") or "build/gpu-check",
        metavar="FOLDER",
        help="for report.json, logs and recordings (default: $OUT, or else build/gpu-check)",
    )
    names = [case.name for case in CASES]
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="CASE", help=", ".join(names)
    )
    return parser.parse_args(arguments)


def main(
    arguments: Sequence[str] | None = None, gpu_class: str = f"{__package__}.gpu:TorchGpu"
) -> int:
    options = _parse(arguments)
    report = options.output / "report.json"
    runner = Runner(options.output.absolute(), gpu_class, _TOTAL_SECONDS)
    try:
        report.unlink(missing_ok=True)
        facts = runner.run(workloads.describe, _COMPILING_SECONDS).facts
    except (OSError, RunError) as error:
        print(f"gpu-check could not begin: {error}", file=sys.stderr)
        return 1
    if "no_gpu" in facts:
        print(
            f"gpu-check cannot run: {facts['no_gpu']}. It needs an NVIDIA or AMD GPU, and a Python "
            f"with marey and a CUDA or ROCm build of torch. This one is {sys.executable}.",
            file=sys.stderr,
        )
        return 1

    machine = facts["machine"]
    runner.source = machine["source"]
    print(f"{machine['gpu']}, with torch {machine['torch']}\n", flush=True)
    outcomes = []
    for case in CASES:
        if case.name in options.only:
            outcomes.append(judge(case, runner))
            print(as_row(outcomes[-1]), flush=True)
            write_report(report, machine, outcomes)
    counts = collections.Counter(outcome.result for outcome in outcomes)
    print(f"\n{counts['pass']} passed, {counts['FAIL']} failed, {counts['skip']} skipped: {report}")
    return 1 if counts["FAIL"] else 0


if __name__ == "__main__":
    sys.exit(main())
