"""Makes a copy of the installed marey whose native parsers report coverage and bad accesses."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import marey

REPOSITORY = Path(__file__).parents[2]
FOLDER = REPOSITORY / "build" / "fuzz"

_ATHERIS = "atheris==3.0.0"
_MODULES = {
    "_decoder": ["read/recording/*.cpp", "common/*.cpp"],
    "_chrome": ["read/chrome/*.cpp", "read/linker/*.cpp", "common/*.cpp"],
    "_columns": ["read/columns/*.cpp", "read/linker/*.cpp", "common/*.cpp"],
    "_writer": ["write/*.cpp", "common/*.cpp"],
}
_FLAGS = [
    *("-std=c++17", "-O1", "-g1", "-shared", "-fPIC", "-fno-strict-aliasing"),
    "-fsanitize=address,undefined,fuzzer-no-link",
    "-fno-sanitize=vptr,function",  # Atheris's runtime has no handlers for these.
    "-fno-sanitize-recover=all",
    "-D_GLIBCXX_ASSERTIONS",
    "-DPY_SSIZE_T_CLEAN",
    f"-I{sysconfig.get_path('include')}",
    f"-I{REPOSITORY / 'native'}",
]


def prepare() -> dict[str, str]:
    """Returns the environment in which `import marey` finds that copy."""
    tools, packages = FOLDER / "tools", FOLDER / "packages"
    if not (tools / "atheris").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", tools, _ATHERIS]
        subprocess.run(pip, check=True)
    shutil.rmtree(packages, ignore_errors=True)
    shutil.copytree(Path(marey.__file__).parent, packages / "marey")
    for name in _MODULES:
        library = packages / "marey" / f"{name}{sysconfig.get_config_var('EXT_SUFFIX')}"
        shutil.copy(_compiled(name), library)
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(
            map(str, (packages, tools, REPOSITORY, REPOSITORY / "tests"))
        ),
        # The sanitizer must find libstdc++ loaded already, to see exceptions being thrown.
        "LD_PRELOAD": f"{tools / 'asan_with_fuzzer.so'} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:handle_abort=1:malloc_context_size=0:quarantine_size_mb=32",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "PYTHONMALLOC": "malloc",  # Python's own allocator would hide a read past a bytes object.
        "POLARS_MAX_THREADS": "1",
    }


def _compiled(name: str) -> Path:
    native, library = REPOSITORY / "native", FOLDER / f"{name}.so"
    sources = [path for pattern in _MODULES[name] for path in sorted(native.glob(pattern))]
    changed = max(path.stat().st_mtime for path in (*sources, *native.rglob("*.h")))
    if not library.exists() or library.stat().st_mtime < changed:
        print(f"Compiling marey.{name} with sanitizers", file=sys.stderr)
        # As one unit, the headers are read only once.
        unit = "#include <Python.h>\n" + "".join(f'#include "{path}"\n' for path in sources)
        command = [_clang(), *_FLAGS, "-xc++", "-", "-o", library]
        subprocess.run(command, input=unit, text=True, check=True)
    return library


def _clang() -> str:
    if not shutil.which("clang++") and os.geteuid() == 0 and shutil.which("apt-get"):
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        subprocess.run(["apt-get", "install", "-y", "-qq", "clang", "libclang-rt-dev"], check=True)
    return shutil.which("clang++") or sys.exit(
        "clang++ was not found, and gcc cannot report coverage to libFuzzer. Install clang."
    )
