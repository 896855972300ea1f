"""`python -m scripts.soak`: the long form, or with --quick the one that CI runs."""

import argparse
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from scripts.soak import setting
from scripts.soak.plans import ENDINGS, plan_of
from scripts.soak.trials import run_trials

# What the cycles may add. Caches and the allocator's free lists move this much with no leak.
_SLACK = {"Python objects": 1000, "heap bytes": 200_000, "resident bytes": 8_000_000}


def run_cycles(count: int, folder: Path, environment: Mapping[str, str]) -> bool:
    command = [sys.executable, "-m", "scripts.soak.cycles", str(count)]
    result = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        check=True,
        timeout=120 + count,
    )
    before, after = json.loads(result.stdout)
    grown = [name for name in before if after[name] > before[name] + _SLACK.get(name, 0)]
    print(f"{count:,} cycles of start and stop")
    for name in before:
        print(
            f"  {'FAILED: ' * (name in grown)}{name}: {before[name]:,} to {after[name]:,}",
            flush=True,
        )
    return not grown


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.soak", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="other defaults, for a few seconds")
    parser.add_argument("--seed", type=int, default=1, help="of the first trial")
    parser.add_argument("--trials", type=int, help="how many that take the endings in turn")
    parser.add_argument("--kills", type=int, help="how many more that all end by SIGKILL")
    parser.add_argument("--cycles", type=int, help="of start and stop, in one process")
    is_quick = parser.parse_args().quick
    trials, kills, cycles = (2 * len(ENDINGS), 0, 200) if is_quick else (81, 1000, 10_000)
    parser.set_defaults(trials=trials, kills=kills, cycles=cycles)
    wanted = parser.parse_args()
    setting.enter_own_mount_namespace()

    folder = Path(tempfile.mkdtemp(prefix="marey-soak-"))
    has_torch = importlib.util.find_spec("torch") is not None
    environment = setting.program_environment(folder, has_torch=has_torch)
    seeds = range(wanted.seed, wanted.seed + wanted.trials + wanted.kills)
    plans = [
        plan_of(seed, None if index < wanted.trials else "kill") for index, seed in enumerate(seeds)
    ]
    has_passed = not wanted.cycles or run_cycles(wanted.cycles, folder, environment)
    has_passed &= not plans or run_trials(plans, folder, environment, sys.executable)
    if not has_passed:
        sys.exit(f"What the failed trials left is in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
