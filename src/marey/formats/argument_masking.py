"""Masks the command lines, environments and secrets that other tools put in events' arguments."""

from __future__ import annotations

import json

import polars as pl

from marey.base.metadata_masking import mask_value
from marey.trace.stream import DEVICE_WORK, GPU_CALLS

# These make up nearly all of a large trace, and their arguments are the profiler's own numbers.
_WITHOUT_SECRETS = (*DEVICE_WORK, *GPU_CALLS, "cpu_op", "python_function")
_SUSPECT = (
    r'(?i:(envs?|environ(ment)?|vars|variables|(command|cmd)(.?line)?|argv|url)":'
    r"|passw|secret|credential|authorization|api.?key|(access|auth|api|hf|hub).?token)"
    r"|PATH|HOME|_TOKEN|_KEY"
)


def mask_arguments(batch: pl.DataFrame) -> pl.DataFrame:
    is_plain = pl.col("category").is_in(_WITHOUT_SECRETS) | (pl.col("name") == "[memory]")
    others = pl.col("args").filter(~is_plain)
    suspects = batch.select(others).filter(pl.col("args").str.contains(_SUSPECT))
    changed = {}
    for text in set(suspects["args"]):
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError):
            changed[text] = "{}"
            continue
        if (masked := mask_value(parsed)) != parsed:
            changed[text] = json.dumps(masked, separators=(",", ":"))
    return batch.with_columns(pl.col("args").replace(changed)) if changed else batch
