"""`python -m scripts.sanitize`: fails on any report of a sanitizer, from any process."""

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.sanitize.build import build_python
from scripts.sanitize.selection import CHECKS, Check
from scripts.soak import setting
from scripts.soak.trials import run_trials

_ADDR_NO_RANDOMIZE = 0x0040000
_QUERY = 0xFFFFFFFF
_PYTEST = "import pytest, sys; sys.executable = sys.argv.pop(1); sys.exit(pytest.main())"


def _turn_off_address_randomisation() -> None:
    """With 32 random bits, as newer kernels may use, GCC 12's sanitizers crash as they start."""
    personality = ctypes.CDLL(None).personality
    if personality(personality(ctypes.c_uint(_QUERY)) | _ADDR_NO_RANDOMIZE) == -1:
        print(
            "Address randomisation cannot be turned off here. If a sanitizer fails as it starts, "
            "run `sysctl vm.mmap_rnd_bits=28` on the host, or lift the container's seccomp filter."
        )


def _options(reports: Path) -> dict[str, str]:
    # Tests cause bus errors on purpose, and ask for more memory than there is.
    common = f"log_path={reports / 'report'}:handle_sigbus=0:allocator_may_return_null=1"
    suppressions = Path(__file__).with_name("thread_suppressions.txt")
    return {
        # Python frees little at exit. The soak's cycles look for leaks instead.
        "ASAN_OPTIONS": f"{common}:detect_leaks=0:verify_asan_link_order=0:malloc_context_size=8",
        "UBSAN_OPTIONS": f"{common}:print_stacktrace=1",
        "TSAN_OPTIONS": f"{common}:suppressions={suppressions}:atexit_sleep_ms=0",
    }


def _passes(check: Check, pytest_arguments: list[str]) -> bool:
    python = str(build_python(check.sanitizers, check.targets))
    folder = Path(tempfile.mkdtemp(prefix="marey-sanitize-"))
    (reports := folder / "reports").mkdir()
    variables = _options(reports) | check.variables

    runner = python if check.sanitizes_pytest else sys.executable
    arguments = ["-q", "-p", "no:cacheprovider", "--hypothesis-profile=ci", "-m", "not torch"]
    command = [runner, "-c", _PYTEST, python, *arguments, *(pytest_arguments or check.tests)]
    # A sanitizer's dlopen() hides the caller, and so the ROCm stand-ins' own search path.
    search_path = {"LD_LIBRARY_PATH": os.path.join("rocm", "lib")}
    tests = subprocess.run(
        command, cwd=setting.REPOSITORY, env=os.environ | variables | search_path
    )
    has_passed = tests.returncode == 0
    if not pytest_arguments:
        environment = setting.program_environment(folder, has_torch=False) | variables
        has_passed &= run_trials(check.plans, folder, environment, python)

    for report in sorted(reports.iterdir()):
        has_passed = False
        print(report.read_text(errors="replace"))
    if has_passed:
        shutil.rmtree(folder)
    print(f"{check.sanitizers}: {'passed' if has_passed else f'FAILED, see {folder}'}", flush=True)
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.sanitize", description=__doc__)
    parser.add_argument("--only", choices=CHECKS)
    parser.epilog = "Other arguments go to pytest, in place of the usual tests and trials."
    wanted, pytest_arguments = parser.parse_known_args()
    setting.enter_own_mount_namespace()
    _turn_off_address_randomisation()
    names = [wanted.only] if wanted.only else CHECKS
    outcomes = [_passes(CHECKS[name], pytest_arguments) for name in names]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
