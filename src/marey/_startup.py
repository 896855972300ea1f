"""Python's start-up imports this, to join captures and to listen as the environment says."""

import os
import sys


def _is_running(code: str) -> bool:
    return any(f"multiprocessing.{code} import main" in argument for argument in sys.orig_argv[1:])


def _is_our_command() -> bool:
    program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return bool(program) and os.path.basename(program[-1]) in ("marey", "-mmarey")


def _listen() -> None:
    if "MAREY_LISTEN" in os.environ and not _is_our_command():
        from marey._listen import listen
        from marey.control.listening import is_asked_for

        if is_asked_for():
            listen()


def _listen_in_children() -> None:
    from marey.capture import lifecycle

    lifecycle.after_continuing_in_child.append(_listen)


try:
    # These two serve multiprocessing and outlive the program. A fork server's children join
    # captures on their own.
    if _is_running("forkserver"):
        _listen_in_children()
    elif not _is_running("resource_tracker"):
        _listen()
        from marey._profile import join_inherited_captures

        join_inherited_captures()
except Exception as error:
    print(f"marey: this process is not recorded: {error!r}", file=sys.stderr)
