"""Creates a recording's folder, or joins the one that another launcher of the job has made."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import time

from marey.capture import layout
from marey.capture.job import environment_ranks
from marey.capture.shortage import is_shortage
from marey.capture.staging import staged_copy_of

_FINISHED = ".finished-"
_OUR_SUFFIXES = (layout.FILE_SUFFIX, layout.SKIPPED_SUFFIX)
_ATTEMPTS = 20
_NAMES_REMEMBERED = 64

_named: dict[str, object] = {}


def default_path(program: str, job: str | None) -> str:
    stem = re.sub(r"[^\w.-]+", "_", os.path.basename(program).removesuffix(".py")).strip("-.")
    # A job's launchers start at different times, but must agree on the name.
    label = time.strftime("%Y%m%d-%H%M%S") if job is None else re.sub(r"[/ ]", "_", job)
    is_taken = (
        os.path.lexists
        if job is None
        else lambda path: has_own_file(path) or _finished_at(path) > 0
    )
    base = os.path.abspath(f"{stem or 'python'}-{label}")
    path, attempt = f"{base}.marey", 1
    # Another capture of this process may have been given the name, and not yet have started.
    claimant = object()
    while is_taken(path) or _named.setdefault(path, claimant) is not claimant:
        attempt += 1
        path = f"{base}-{attempt}.marey"
    for old in list(_named)[:-_NAMES_REMEMBERED]:
        _named.pop(old, None)
    return path


def read_manifest(folder: str) -> dict[str, object] | None:
    try:
        with open(os.path.join(folder, layout.MANIFEST_NAME), "rb") as file:
            manifest = json.load(file)
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and is_shortage(error):
            raise
        return None
    return manifest if isinstance(manifest, dict) else None


def _make(folder: str) -> None:
    """Never raises FileNotFoundError, which is left to mean that the folder was removed."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            os.makedirs(folder, exist_ok=True)
            return
        except (FileNotFoundError, FileExistsError) as error:
            if attempts_left:  # Someone may be removing it, or the folders above it.
                continue
            if os.path.lexists(folder):
                message = f"{folder} exists and is not a folder. Choose another output."
                raise FileExistsError(message) from None
            raise NotADirectoryError(errno.ENOTDIR, error.strerror, error.filename) from None


def claim(folder: str, job: str | None, *, force: bool, remedy: str) -> bool:
    """Make `folder` ready for this job. Returns whether the job had already made it.

    `remedy` ends the message if the folder holds another recording.
    """
    _make(folder)
    # Listed before the manifest is read, and our job writes files only after its manifest. So if
    # the manifest is not ours, neither is any listed file, however many launchers race.
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    manifest = read_manifest(folder)
    ours = [os.path.join(folder, name) for name in names if name.endswith(_OUR_SUFFIXES)]
    if job is not None and manifest is not None and manifest.get("job") == job:
        if force:
            _remove_own_earlier_run(folder, ours)
        return True
    if names and not ours and layout.MANIFEST_NAME not in names:
        raise FileExistsError(
            f"{folder} holds other files, not a recording. Choose another output."
        )
    # With no job, creating the manifest decides between those who found the folder empty.
    if not force and (names or (job is None and not _create_manifest(folder))):
        raise FileExistsError(f"{folder} already holds a recording. {remedy}")
    ours += [staged for path in ours if (staged := staged_copy_of(path))]
    if live := [path for path in ours if layout.is_live(path)]:
        raise FileExistsError(
            f"{folder} is still being recorded into ({os.path.basename(live[0])}). "
            "Wait for that program to end, or choose another output."
        )
    _remove(
        ours
        + [os.path.join(folder, name) for name in os.listdir(folder) if name.startswith(_FINISHED)]
    )
    if layout.DUMPS_NAME in names:
        import shutil

        shutil.rmtree(os.path.join(folder, layout.DUMPS_NAME), ignore_errors=True)
    _write_manifest(folder, job)
    return False


def remove_if_unused(folder: str) -> bool:
    """Returns whether nothing was recorded into it. One that a job shares stays for the others."""
    with contextlib.suppress(OSError):
        if any(name.endswith(_OUR_SUFFIXES) for name in os.listdir(folder)):
            return False
        if not (read_manifest(folder) or {}).get("job"):
            _remove([os.path.join(folder, layout.MANIFEST_NAME)])
            os.rmdir(folder)
    return True


def _remove(paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def _marker_in(folder: str) -> str:
    place = "-".join(str(rank) for rank, _ in environment_ranks().values())
    return os.path.join(folder, f"{_FINISHED}{layout.host_name()}-{place}")


def mark_finished(folder: str) -> None:
    """A job id can outlive a run, as in `salloc`. This tells a rerun from a late launcher."""
    with contextlib.suppress(OSError), open(_marker_in(folder), "w", encoding="ascii") as file:
        file.write(str(time.time_ns()))


def _finished_at(folder: str) -> int:
    try:
        with open(_marker_in(folder), encoding="ascii") as file:
            return int(file.read())
    except (OSError, ValueError):
        return 0


def _remove_own_earlier_run(folder: str, paths: list[str]) -> None:
    finished_ns = _finished_at(folder)
    for path in paths:
        name = os.path.splitext(os.path.basename(path))[0]
        started = name.rpartition("-")[2]
        is_earlier = started.isdecimal() and int(started) < finished_ns
        if is_earlier and layout.host_of(name) == layout.host_name() and not layout.is_live(path):
            _remove([path])


def has_own_file(folder: str) -> bool:
    prefix = f"{layout.host_name()}-{os.getpid()}-"
    try:
        return os.path.isdir(folder) and any(each.startswith(prefix) for each in os.listdir(folder))
    except FileNotFoundError:
        return False


def _create_manifest(folder: str) -> bool:
    try:
        open(os.path.join(folder, layout.MANIFEST_NAME), "xb").close()
    except FileExistsError:
        return False
    return True


def _write_manifest(folder: str, job: str | None) -> None:
    temporary = os.path.join(folder, f".{layout.new_file_name()}.tmp")
    try:
        with open(temporary, "w", encoding="ascii") as file:
            json.dump({"format_version": layout.FORMAT_VERSION, "job": job}, file)
        os.replace(temporary, os.path.join(folder, layout.MANIFEST_NAME))
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def leave_word(folder: str, reason: str) -> None:
    """Tell the reader that this process is missing. An empty file does that too."""
    name = layout.new_file_name().removesuffix(layout.FILE_SUFFIX) + layout.SKIPPED_SUFFIX
    path = os.path.join(folder, name)
    with contextlib.suppress(OSError):
        os.mknod(path, 0o666)  # This needs no descriptor.
    with contextlib.suppress(OSError), open(path, "wb") as file:
        file.write(reason.encode(errors="replace"))
