"""Keeps all of a recording's processes on one host within a tenth of the free disk."""

from __future__ import annotations

import contextlib
import errno
import os
from typing import NamedTuple

from marey import _native
from marey.capture import layout, roster
from marey.capture.staging import staged_copy_of

ACCOUNT_PREFIX = ".disk-"

_PART_OF_FREE_SPACE = 10
_SMALLEST_FILE = 80_000


class DiskShare(NamedTuple):
    account_path: bytes  # Where native/recorder/disk_share.h counts what is used.
    limit: int  # It holds only for the process that makes the account.


UNLIMITED = DiskShare(b"", 0)


def join(folder: str, staging_folder: str | None) -> DiskShare:
    """Make room for one more process, at the cost of the oldest finished ones. Raises OSError."""
    disks = [os.statvfs(each) for each in (folder, staging_folder) if each]
    free = [disk.f_bavail * disk.f_frsize for disk in disks if disk.f_blocks]
    if not free:  # Such as ramfs, which has no size.
        return UNLIMITED
    account_path = os.fsencode(_account_path(folder, staging_folder))
    share = DiskShare(account_path, min(free) // _PART_OF_FREE_SPACE)
    limit, used = _native.give_back_disk_share(share, 0)
    if limit - used < max(limit // 16, _SMALLEST_FILE):
        # Much at once, so that the next processes need not, and a restarted job has room.
        limit, used = _native.give_back_disk_share(share, _evict(folder, used - limit // 2))
    if limit - used < _SMALLEST_FILE:
        reason = (
            f"its share of the disk, {limit / 1e6:,.1f} MB or a tenth of what was free, is full"
        )
        raise OSError(errno.EDQUOT, reason)
    return share


def _account_path(folder: str, staging_folder: str | None) -> str:
    path = os.path.join(folder, f"{ACCOUNT_PREFIX}{layout.host_name()}-{os.geteuid()}")
    if staging_folder is None:
        return path
    # A growing file must not wait for a remote disk. The file there only gives the account a name
    # that a later recording into the same folder will not have.
    with contextlib.suppress(FileExistsError):
        open(path, "xb").close()
    made = os.stat(path)
    return os.path.join(staging_folder, f"{ACCOUNT_PREFIX}{made.st_ino}-{made.st_mtime_ns}")


def _evict(folder: str, wanted: int) -> int:
    """Returns how many bytes were freed."""
    host, finished, freed = layout.host_name(), [], 0
    for name in os.listdir(folder):
        if name.endswith(layout.FILE_SUFFIX) and layout.host_of(name) == host:
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError), open(staged_copy_of(path) or path, "rb") as file:
                header = layout.read_header(file.fileno())
                if header is not None and not layout.has_writer(file.fileno()):
                    size = os.fstat(file.fileno()).st_size
                    finished.append((header.latest.realtime_ns, size, path, file.name))
    for _, size, path, local_path in sorted(finished):
        if freed >= wanted:
            break
        with contextlib.suppress(OSError):  # Another process may have been quicker.
            for each in {path, local_path}:
                os.unlink(each)
            freed += size
            roster.add(folder, "evicted", os.path.basename(path))
    return freed
