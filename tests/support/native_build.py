"""Compiles the C and C++ that tests need, once, and finds the vendors' headers and libraries."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

from . import REPOSITORY, need

STAND_INS = REPOSITORY / "tests" / "stand_ins"
VENDOR_KITS = REPOSITORY / "build" / "vendor"
_BUILT = REPOSITORY / "build" / "stand-ins"


def vendor_kit(name):
    """The folder that holds a kit's `include` and `lib`, such as "cupti-13.0" or "nvtx"."""
    folder = VENDOR_KITS / name
    need(folder.is_dir(), f"the {name} kit: run scripts/fetch-vendor-kits build/vendor")
    return folder


def compiler_for(*sources):
    if all(Path(source).suffix == ".c" for source in sources):
        return [os.environ.get("CC", "cc")]
    return [os.environ.get("CXX", "c++"), "-std=c++17"]


def build_library(name, sources, *, kits=(), flags=()):
    """Returns the path of a shared library whose file name and soname are `name`.

    It lies alone in its folder. `kits` go on the include path, and `flags` follow the sources, so
    they may name libraries. It is rebuilt when a source, or a header beside one, changes.
    """
    sources = [Path(source) for source in sources]
    includes = [f"-isystem{vendor_kit(kit) / 'include'}" for kit in kits]
    options = ["-shared", "-fPIC", "-pthread", "-O1", "-Wall", f"-Wl,-soname,{name}", *includes]
    command = [*compiler_for(*sources), *options, *map(str, sources), *map(str, flags)]
    headers = sorted({header for source in sources for header in source.parent.glob("*.h")})
    digest = hashlib.sha256("\0".join(command).encode())
    for path in [*sources, *headers]:
        digest.update(path.read_bytes())

    library = _BUILT / digest.hexdigest()[:16] / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.parent.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.parent.with_suffix(".partial")
            result = subprocess.run([*command, "-o", partial], capture_output=True, text=True)
            assert result.returncode == 0, f"{name} does not compile:\n{result.stderr}"
            partial.rename(library)
    return library
