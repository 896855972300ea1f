"""Writes a trace to the file or folder that the user names."""

from __future__ import annotations

import contextlib
import gzip
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from marey.capture.notices import describe
from marey.capture.plugins import find_plugins
from marey.trace.errors import TraceError
from marey.trace.kineto_json import write_kineto_json
from marey.trace.stream import EventStream, Process
from marey.trace.table import Table

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_GROUP = "marey.exporters"
_JSON = (".json", ".json.gz")


def is_folder(output: str) -> bool:
    return output.endswith(os.sep) or os.path.isdir(output)


def _plugin_for(output: str) -> EntryPoint | None:
    plugins = {} if is_folder(output) or output.lower().endswith(_JSON) else find_plugins(_GROUP)
    matches = [suffix for suffix in plugins if output.lower().endswith(f".{suffix.lower()}")]
    return plugins[max(matches, key=len)] if matches else None


def check_output(output: str) -> None:
    if not (is_folder(output) or output.lower().endswith(_JSON) or _plugin_for(output)):
        suffixes = [*_JSON, *(f".{suffix}" for suffix in find_plugins(_GROUP))]
        raise TraceError(
            f"cannot tell which format {output} should have. End the name in "
            f"{' or '.join(suffixes)}, or in / for a folder with one file for each rank."
        )


def export(
    stream: EventStream,
    output: str,
    *,
    force: bool,
    as_trace: Callable[[Table], object],
    processes: Sequence[Process] | None = None,
) -> list[Path]:
    """A folder gets one file for each rank, which is how tools for many ranks want them."""
    check_output(output)
    processes = stream.processes if processes is None else processes
    if is_folder(output):
        ranks = sorted({process.rank for process in processes if process.rank is not None})
        plan = {
            Path(output, f"rank-{rank}.json"): [each for each in processes if each.rank == rank]
            for rank in ranks
        }
    else:
        plan = {Path(output): list(processes)}
    for path in plan:
        if os.path.lexists(path) and not force:
            raise FileExistsError(
                f"{path} already exists. Choose another name, or pass --force (force=True)."
            )
    for path, chosen in plan.items():
        with replacing(path) as file:
            if plugin := _plugin_for(output):
                _write_with_plugin(plugin, as_trace(Table(stream, chosen)), file)
            else:
                write_kineto_json(stream, chosen, file, trace_name=str(path))
    return list(plan)


def _write_with_plugin(plugin: EntryPoint, trace: object, file: BinaryIO) -> None:
    try:
        plugin.load()(trace, file)
    except OSError:
        raise
    except Exception as error:
        raise TraceError(f"the plug-in {plugin.value} failed: {describe(error)}") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`path` appears only when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".marey-{os.urandom(6).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.suffix.lower() == ".gz":
                # Traces are so repetitive that higher levels take far longer and gain little.
                with gzip.GzipFile(path.stem, "wb", compresslevel=1, fileobj=file) as packed:
                    yield cast(BinaryIO, packed)
            else:
                yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
