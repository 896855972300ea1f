"""This process's part of one capture: its file, and the sources that write to it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType

from marey import _native
from marey.capture import clock, job, layout, metadata, staging
from marey.capture.hooks import Undo
from marey.capture.imports import when_imported
from marey.capture.notices import warn
from marey.capture.options import Options
from marey.capture.process_group import watch_process_group
from marey.capture.source import Source

SourceTypes = Mapping[str, type[Source]]


class ProcessFile:
    """Raises OSError if the file cannot be created."""

    def __init__(
        self,
        folder: str,
        options: Options,
        source_types: SourceTypes,
        *,
        owner_path: str | None,
        parent_file: str | None,
        is_forked: bool,
    ) -> None:
        self.options = options
        self.name = layout.new_file_name()
        self.on_rank: Callable[[int], None] = lambda rank: None
        self._pid = os.getpid()
        self._is_quiet = is_forked  # The parent has given the same warnings.
        self._undos: list[Undo] = []
        self._health: dict[tuple[str, str], int] = {}
        self._recorder: _native.Recorder | None = None
        self._sources = self._prepare_sources(source_types)

        self.path = os.path.join(folder, self.name)
        staging_folder = staging.staging_folder_for(folder)
        self.local_path = os.path.join(staging_folder or folder, self.name)
        uses_counter = clock.uses_counter(self._clock_choice())
        self._recorder = _native.Recorder(
            path=os.fsencode(self.local_path),
            copy_to=os.fsencode(self.path) if staging_folder else b"",
            owner_path=os.fsencode(owner_path or ""),
            max_size=options.max_size,
            counter_clock=uses_counter,
            thread_scope=options.scope == "thread",
        )
        self._links = {
            "parent_file": parent_file,
            "is_forked": is_forked,
            "owner_file": owner_path and os.path.basename(owner_path),
        }

    @property
    def recorder(self) -> _native.Recorder:
        assert self._recorder is not None
        return self._recorder

    def _clock_choice(self) -> str:
        choice = clock.choice_in_environment()
        if choice in clock.CHOICES:
            return choice
        self.report(
            "bad_knob",
            f"MAREY_CLOCK cannot be {choice!r}, so auto is used. Choose from: auto, tsc, system.",
        )
        return "auto"

    def _prepare_sources(self, source_types: SourceTypes) -> dict[str, Source]:
        sources = {}
        for name in source_types if self.options.sources is None else self.options.sources:
            with self._failure_of(name):
                source = source_types[name](self.options)
                if (reason := source.why_unavailable()) is None:
                    source.prepare()
                    sources[name] = source
                elif self.options.sources is not None:
                    self.report("source_unavailable", f"The {name} source is unavailable. {reason}")
        return sources

    @contextlib.contextmanager
    def _failure_of(self, source: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report("source_failed", f"The {source} source failed: {error!r}.")

    def start(self) -> None:
        facts = {
            **self._links,
            "options": self.options._asdict(),
            "first_step": _native.current_step(),
            "environment_ranks": job.environment_ranks(),
        }
        self._note("process", "start", facts)
        self._note("process", "description", metadata.describe_process())
        for (code, message), count in self._health.copy().items():
            self._note_health(code, message, count)
        for framework in metadata.FRAMEWORKS:
            self._undos.append(
                when_imported(framework, functools.partial(self._note_version, framework))
            )
        self._undos.append(watch_process_group(self._note_process_group))
        for name, source in self._sources.items():
            with self._failure_of(name):
                source.start(self)
        kinds = _native.SPANS
        for source in self._sources.values():
            kinds |= source.kinds()
        self.recorder.set_sources(kinds)
        if not self.recorder.start_threads():
            self.report(
                "no_background_thread",
                "No thread could be started, so stacks are not sampled. Raise the process limit.",
            )

    def _note_process_group(self, info: dict[str, object]) -> None:
        self._note("process", "process_group", info)
        if isinstance(rank := info.get("rank"), int):
            self.on_rank(rank)

    def _note_version(self, framework: str, module: ModuleType) -> None:
        if (version := getattr(module, "__version__", None)) is not None:
            self.add_metadata(f"{framework}_version", str(version))

    def stop(self) -> None:
        """In a forked child this only lets go of the parent's hooks."""
        try:
            self.recorder.set_sources(0)
            for name, source in reversed(self._sources.items()):
                with self._failure_of(name):
                    source.stop(self)
            while self._undos:
                self._undos.pop()()
        finally:
            self.recorder.close()

    def add_metadata(self, key: str, value: object) -> None:
        if not self._note("metadata", key, value):
            self.report(
                "metadata_dropped",
                f"The metadata {key[:80]!r} did not fit in the file. Raise max_size or store less.",
            )

    def report(self, code: str, message: str, count: int = 1) -> None:
        """Add to a health entry, and warn the first time."""
        if self._pid != os.getpid():
            return
        earlier = self._health.get((code, message), 0)
        self._health[code, message] = earlier + count
        self._note_health(code, message, earlier + count)
        if not earlier and not self._is_quiet:
            warn(message)

    def _note_health(self, code: str, message: str, count: int) -> None:
        self._note(
            "health", f"{code} {message}", {"code": code, "message": message, "count": count}
        )

    def _note(self, section: str, key: str, value: object) -> bool:
        if self._recorder is None:
            return True
        text = json.dumps(metadata.as_json_value([section, key, value]), separators=(",", ":"))
        return self._recorder.note(json.dumps([section, key]), text)
