"""Says why the kernel does not let us read a process, and how to get that right."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

_CAP_SYS_PTRACE = 1 << 19
_SUDO = 'Run it as root: sudo env "PATH=$PATH" marey ...'
_CONTAINER = (
    "Start the container with --cap-add SYS_PTRACE (in Kubernetes, add SYS_PTRACE to "
    "securityContext.capabilities), or run this as root on the host."
)


class Rights(NamedTuple):
    user: int
    has_ptrace: bool
    root_has_ptrace: bool  # A container's root usually has not.
    yama_scope: int


def own_rights() -> Rights:
    masks = dict(re.findall(r"^Cap(\w+):\s*(\w+)", Path("/proc/self/status").read_text(), re.M))
    has, may_get = (bool(int(masks.get(it, "0"), 16) & _CAP_SYS_PTRACE) for it in ("Eff", "Bnd"))
    scope = 0
    with contextlib.suppress(OSError, ValueError):  # The kernel has no Yama.
        scope = int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    return Rights(os.geteuid(), has, may_get, scope)


def why_refused(owner: int, rights: Rights) -> str:
    """Completes "process N ..."."""
    if rights.yama_scope >= 3:
        return (
            "cannot be read, because Yama's kernel.yama.ptrace_scope is 3, which not even root can "
            "lower before a reboot. Start the job with MAREY_LISTEN=1 or `marey run`."
        )
    if rights.has_ptrace:
        return (
            "cannot be read even with SYS_PTRACE. Allow ptrace and process_vm_readv in the "
            "seccomp, AppArmor or SELinux policy, or run this in the process's own container."
        )
    remedy = _SUDO if rights.root_has_ptrace and rights.user != 0 else _CONTAINER
    if rights.user not in (0, owner):
        as_owner = "" if rights.yama_scope else " Or run it as that user."
        return f"is another user's (uid {owner}). {remedy}{as_owner}"
    if rights.yama_scope and rights.user == owner:
        return (
            f"cannot be read, because Yama's kernel.yama.ptrace_scope is {rights.yama_scope}. "
            f"{remedy} Or on the host: sudo sysctl kernel.yama.ptrace_scope=0"
        )
    if remedy == _CONTAINER:
        return f"cannot be read, because this container lacks the capability SYS_PTRACE. {remedy}"
    return f"cannot be read, as happens once a process has changed its user or group. {remedy}"
