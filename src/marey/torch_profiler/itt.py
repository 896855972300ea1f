"""Stands in for `torch.profiler.itt`, which sends ranges to Intel VTune. marey leaves it out."""

from typing import NoReturn


def is_available() -> bool:
    """Always False."""
    return False


def _refuse(*args: object, **keywords: object) -> NoReturn:
    raise NotImplementedError(
        "marey leaves out itt. Use torch.profiler.itt for VTune, or record_function for marey."
    )


mark = range = range_pop = range_push = _refuse
