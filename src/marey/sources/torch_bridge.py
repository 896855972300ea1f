"""Compiles, caches and loads the libraries that join the installed torch to the recorder."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import os
import shlex
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from marey import _native
from marey.capture.notices import tell
from marey.capture.staging import private_folder

_SOURCE_FOLDER = Path(_native.__file__).with_name("bridge_source")
_COMPILE_PATIENCE_SECONDS = 180
_PREBUILD_ADVICE = (
    "or run `marey doctor --build` on a machine that has one, and share its MAREY_CACHE_DIR."
)


class BridgeError(Exception):
    """Says why there is no bridge, and how to get one."""


class Bridge:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._library = ctypes.PyDLL(str(path))
        self._library.marey_connect(ctypes.c_void_p(_native.SOURCE_API_ADDRESS))

    def attach(self) -> None:
        self._library.marey_attach()

    def detach(self) -> None:
        self._library.marey_detach()

    def hold_slot(self, is_wanted: bool) -> bool:
        return bool(self._library.marey_hold_slot(int(is_wanted)))


_outcomes: dict[str, Bridge | BridgeError] = {}


def load_bridge(library: str) -> Bridge:
    """torch must already be imported. A failure is remembered, so that it costs time only once."""
    if library not in _outcomes:
        try:
            _outcomes.setdefault(library, _find_or_build(sys.modules["torch"], library))
        except BridgeError as error:
            _outcomes[library] = error
        except (OSError, AttributeError, TypeError) as error:
            # Not remembered, since another thread may be only halfway through importing torch.
            raise BridgeError(f"the bridge to torch could not be made ({error}).") from error
    if isinstance(outcome := _outcomes[library], BridgeError):
        raise outcome
    return outcome


def cached_bridge(torch: ModuleType, library: str) -> Path | None:
    name = _file_name(torch, library)
    return next((folder / name for folder in _cache_folders() if (folder / name).is_file()), None)


def find_compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]) is None:
            raise BridgeError(
                f"CXX names {chosen[0]!r}, which was not found. "
                f"Point it at a C++ compiler, {_PREBUILD_ADVICE}"
            )
        return chosen
    for name in ("g++", "c++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise BridgeError(f"no C++ compiler was found. Install g++ or set CXX, {_PREBUILD_ADVICE}")


def _cache_folders() -> Iterator[Path]:
    default = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("MAREY_CACHE_DIR") or os.path.join(default, "marey")).absolute()
    yield folder
    # Containers often have no writable home.
    if not _is_writable(folder) and (fallback := private_folder(tempfile.gettempdir())):
        yield Path(fallback)


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def _torch_folder(torch: ModuleType) -> Path:
    return Path(torch.__file__ or "").parent


def _file_name(torch: ModuleType, library: str) -> str:
    """Depends on what torch is, not where, so that one cache serves many environments."""
    core_library = _torch_folder(torch) / "lib" / "libtorch_cpu.so"
    size = core_library.stat().st_size if core_library.exists() else 0
    build = (torch.__version__, torch.version.git_version, size, os.uname().machine)
    digest = hashlib.sha256(repr(build).encode())
    for source in sorted(_SOURCE_FOLDER.iterdir()):
        digest.update(source.read_bytes())
    return f"torch-{torch.__version__}-{library}-{digest.hexdigest()[:16]}.so"


def _is_whole(library: bytes) -> bool:
    """Loading a cut-off library kills the process. An ELF file ends with its section headers."""
    if len(library) < 64:
        return False
    offset, entry_size, count = struct.unpack_from("<Q10xHH", library, 40)
    return bool(offset + entry_size * count <= len(library))


def _try_to_load(path: Path | None) -> Bridge | None:
    try:
        return Bridge(path) if path is not None and _is_whole(path.read_bytes()) else None
    except OSError:  # Damaged, or built for a newer system library. It is built again.
        return None


def _find_or_build(torch: ModuleType, library: str) -> Bridge:
    if bridge := _try_to_load(cached_bridge(torch, library)):
        return bridge
    compiler = find_compiler()
    folder = next(filter(_is_writable, _cache_folders()), None)
    if folder is None:
        raise BridgeError("there is no folder to build the bridge in. Set MAREY_CACHE_DIR.")
    target = folder / _file_name(torch, library)
    with _turn_to_build(target.with_suffix(".lock")):
        if bridge := _try_to_load(target):
            return bridge
        tell(f"compiling the bridge to torch {torch.__version__} for {library}. This happens once.")
        source = str(_SOURCE_FOLDER / f"{library}.cpp")
        if library == "details" and torch.distributed.is_available():
            try:
                _compile(compiler, torch, [source, "-DMAREY_COLLECTIVES"], target)
                return Bridge(target)
            except (BridgeError, OSError):
                tell("collectives will have no sizes or groups with this torch or compiler.")
        _compile(compiler, torch, [source], target)
    return Bridge(target)


@contextlib.contextmanager
def _turn_to_build(lock_path: Path) -> Iterator[None]:
    """The lock only saves work. Without it each rank compiles, and the renames are still safe."""
    deadline = time.monotonic() + _COMPILE_PATIENCE_SECONDS
    with contextlib.ExitStack() as stack:
        while time.monotonic() < deadline:
            try:
                with contextlib.ExitStack() as attempt:
                    lock = attempt.enter_context(lock_path.open("ab"))
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.enter_context(attempt.pop_all())
                break
            except BlockingIOError:
                time.sleep(0.05)
            except OSError:
                break
        yield


def _compile(compiler: list[str], torch: ModuleType, inputs: list[str], target: Path) -> None:
    root = _torch_folder(torch)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".build-") as scratch:
        built = Path(scratch, target.name)
        command = [
            *compiler,
            *(
                "-std=c++20",
                "-O2",
                "-DNDEBUG",
                "-w",
                "-shared",
                "-fPIC",
                "-fno-plt",
                "-fvisibility=hidden",
            ),
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
            *("-isystem", str(root / "include"), *inputs),
            # No search path is stored: torch has loaded these by the time the bridge loads.
            *(f"-L{root / 'lib'}", "-ltorch_cpu", "-lc10", "-o", str(built)),
        ]
        status, output = _run(command)
        if status != 0 or not built.exists():
            lines = output.splitlines() or [f"exit status {status}"]
            cause = next((line for line in lines if "error" in line), lines[-1])[:300]
            raise BridgeError(
                f"{compiler[0]} could not compile the bridge to torch ({cause}). "
                f"Set CXX to a compiler with C++20, {_PREBUILD_ADVICE}"
            )
        with built.open("rb") as library:
            os.fsync(library.fileno())  # Loading half a library after a crash would be fatal.
        built.replace(target)


def _run(command: list[str]) -> tuple[int, str]:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MAREY_")}
    with tempfile.TemporaryFile() as output:
        compiler = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
        try:
            if not compile_torch_bridge(compiler):
                return 1, f"it took over {_COMPILE_PATIENCE_SECONDS} s"
        finally:
            if compiler.poll() is None:
                os.killpg(compiler.pid, signal.SIGKILL)
                compiler.wait()
        output.seek(0)
        return compiler.returncode, output.read().decode(errors="replace")


def compile_torch_bridge(compiler: subprocess.Popen[bytes]) -> bool:
    """Waits. Alone of marey's functions this one shows in traces, so the time has its true name."""
    deadline = time.monotonic() + _COMPILE_PATIENCE_SECONDS
    while compiler.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
    return compiler.returncode is not None
