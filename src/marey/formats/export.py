"""Writes a trace to the file or folder that the user names."""

from __future__ import annotations

import contextlib
import gzip
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from marey.base.messages import describe
from marey.base.plugins import find_plugins
from marey.formats.folded import write_folded
from marey.formats.kineto_json import write_kineto_json
from marey.formats.opening import by_rank
from marey.formats.parquet import write_parquet
from marey.formats.perfetto import write_perfetto
from marey.formats.write_behind import written_behind
from marey.trace.cuts import Cut
from marey.trace.errors import TraceError
from marey.trace.stream import EventStream, Process
from marey.trace.table import Table

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_GROUP = "marey.exporters"
_JSON = (".json", ".json.gz")
_WRITERS = {".pftrace": write_perfetto, ".parquet": write_parquet, ".folded": write_folded}
_OWN = (*_JSON, *_WRITERS)


def is_folder(output: str) -> bool:
    return output.endswith(os.sep) or os.path.isdir(output)


def is_one_timeline(output: str) -> bool:
    return not is_folder(output) and output.lower().endswith((*_JSON, ".pftrace"))


def _plugin_for(output: str) -> EntryPoint | None:
    plugins = {} if is_folder(output) or output.lower().endswith(_OWN) else find_plugins(_GROUP)
    matches = [suffix for suffix in plugins if output.lower().endswith(f".{suffix.lower()}")]
    return plugins[max(matches, key=len)] if matches else None


def check_output(output: str) -> None:
    if not (is_folder(output) or output.lower().endswith(_OWN) or _plugin_for(output)):
        suffixes = [*_OWN, *(f".{suffix}" for suffix in find_plugins(_GROUP))]
        raise TraceError(
            f"cannot tell which format {output} should have. End the name in "
            f"{', '.join(suffixes)}, or in / for a folder with one file for each rank."
        )


def plan_files(
    processes: Sequence[Process], output: str, *, force: bool
) -> dict[Path, list[Process]]:
    """A folder gets one file for each rank, which is how tools for many ranks want them."""
    check_output(output)
    plan = _by_rank(processes, output) if is_folder(output) else {Path(output): list(processes)}
    for path in plan:
        if os.path.lexists(path) and not force:
            raise FileExistsError(
                f"{path} already exists. Choose another name, or pass --force (force=True)."
            )
    return plan


def _by_rank(processes: Sequence[Process], folder: str) -> dict[Path, list[Process]]:
    plan: dict[Path, list[Process]] = {}
    claims: Counter[int] = Counter()
    for group in by_rank(processes):
        if (rank := group[0].rank) is not None:
            claims[rank] += 1
            again = f"-{claims[rank]}" if claims[rank] > 1 else ""
            plan[Path(folder, f"rank-{rank}{again}.json")] = group
    return plan


def export(
    stream: EventStream, output: str, *, force: bool, as_trace: Callable[[Table], object]
) -> list[Path]:
    plan = plan_files(stream.processes, output, force=force)
    # Either all files appear, or none.
    with contextlib.ExitStack() as whole:
        for path, chosen in plan.items():
            with _writing(path, whole.enter_context(_renamed_to(path))) as file:
                if plugin := _plugin_for(output):
                    _write_with_plugin(plugin, as_trace(Table(stream, chosen)), file)
                elif write := _WRITERS.get("." + path.name.rpartition(".")[2].lower()):
                    write(stream, chosen, file)
                else:
                    with written_behind(file) as behind:
                        write_kineto_json(stream, chosen, behind, trace_name=str(path))
        if isinstance(stream, Cut):
            stream.check_any_kept()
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
    with _renamed_to(path) as temporary, _writing(path, temporary) as file:
        yield file


@contextlib.contextmanager
def _renamed_to(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".marey-{os.urandom(6).hex()}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def _writing(path: Path, temporary: Path) -> Iterator[BinaryIO]:
    with temporary.open("xb") as file:
        if path.suffix.lower() == ".gz":
            # Traces are so repetitive that higher levels take far longer and gain little.
            with gzip.GzipFile(path.stem, "wb", compresslevel=1, fileobj=file) as packed:
                yield cast(BinaryIO, packed)
        else:
            yield file
