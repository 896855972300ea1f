"""The options that `marey run` and `marey attach` share."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from marey.capture import options
from marey.sources import find_sources


def option(metavar: str, text: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text)


Python = Annotated[
    str | None, option("MODE", "sample, calls or off. [default: sample]", "--python")
]
Shapes = Annotated[
    bool, typer.Option("--shapes", help="Record operators' inputs, modules and FLOPs.")
]
Memory = Annotated[bool, typer.Option("--memory", help="Record torch's allocations.")]
Sources = Annotated[str | None, option("LIST", "Such as python,gc,torch. [default: all available]")]
Ring = Annotated[str | None, option("SIZE", "Keep only this much of each process's newest events.")]
MaxSize = Annotated[str | None, option("SIZE", "The most that each process writes. [default: 2GB]")]
Ranks = Annotated[str | None, option("LIST", "Record only these, as in 0,8-15.")]
Job = Annotated[
    str | None,
    option("ID", "Commands with one id share the folder. [default: Slurm's or torchrun's]"),
]
Force = Annotated[bool, typer.Option("--force", help="Replace an earlier recording.")]


def parse(
    python: str | None,
    sources: str | None,
    ring: str | None,
    max_size: str | None,
    *,
    shapes: bool,
    memory: bool,
) -> options.Options:
    """Raises ValueError."""
    known = find_sources()
    size = options.parse_size("--max-size", "2GB" if max_size is None else max_size)
    if ring is not None and max_size is not None:
        raise ValueError("--ring and --max-size both set the file's size. Give one of them.")
    return options.Options(
        scope="process",
        python=options.choose(
            "--python", "sample" if python is None else python, options.PYTHON_MODES
        ),
        sources=None if sources is None else options.parse_sources("--sources", sources, known),
        max_size=size if ring is None else options.parse_size("--ring", ring),
        is_ring=ring is not None,
        shapes=shapes,
        memory=memory,
    )


def parse_length_ns(flag: str, text: str) -> int:
    if (length_ns := options.parse_duration_ns(flag, text)) == 0:
        raise ValueError(f"{flag} cannot be {text!r}. Give a time above zero.")
    return length_ns
