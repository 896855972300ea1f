"""Importing this joins the captures named in the environment. Python's start-up does so."""

import os
import sys

# These serve multiprocessing and outlive the program. A fork server's children join on their own.
_HELPERS = (
    "multiprocessing.resource_tracker import main",
    "multiprocessing.forkserver import main",
)

if not any(helper in argument for argument in sys.orig_argv[1:] for helper in _HELPERS):
    try:
        from marey._profile import join_inherited_captures

        join_inherited_captures()
        if os.environ.get("MAREY_LISTEN", "0") not in ("", "0"):
            from marey.sources import register_early

            register_early()
    except Exception as error:
        print(f"marey: this process is not recorded: {error!r}", file=sys.stderr)
