"""Tells a machine that has run out of something from an output that is wrong."""

import errno

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_disk_full(error: OSError) -> bool:
    return error.errno in _DISK_FULL


def is_shortage(error: OSError) -> bool:
    """It may pass, so it is neither raised into the program nor remembered."""
    return error.errno in (*_DISK_FULL, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
