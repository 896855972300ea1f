"""User code: Python frames outside the standard library and installed packages."""

from __future__ import annotations

import functools
import re
import sys

import polars as pl

from marey.capture.metadata import FRAMEWORKS

# A frame's path has lost the folder that it was imported from, so a package is known by its name.
_LIBRARIES = {*sys.stdlib_module_names, *FRAMEWORKS, "marey", "pandas", "PIL", "scipy", "tqdm"}
_INSTALLED = re.compile(r"-packages/|/lib/python3[.\d]*/")
_FRAME = re.compile(r"(?P<path>(?P<package>[^/.]*).*)\(\d+\): ")


@functools.lru_cache(maxsize=1 << 14)
def is_user_frame(name: str) -> bool:
    if (frame := _FRAME.match(name)) is None or name.startswith("<frozen "):
        return False
    return frame["package"] not in _LIBRARIES and not _INSTALLED.search(frame["path"])


def is_user_code(events: pl.DataFrame) -> pl.Expr:
    return pl.col("name").is_in([name for name in events["name"].unique() if is_user_frame(name)])
