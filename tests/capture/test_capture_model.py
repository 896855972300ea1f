"""Drives captures from several threads, and compares every recording with a simple model."""

import dataclasses
import itertools
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, rule
from support import health_counts, rows

import marey

THREAD_COUNT = 3
MOST_LIVE = 6

threads = st.integers(0, THREAD_COUNT - 1)
scopes = st.sampled_from(["process", "thread"])


@dataclasses.dataclass(eq=False)
class Model:
    capture: marey.Capture
    scope: str
    thread: int
    is_paused: bool = False
    was_popped: bool = False
    events: dict = dataclasses.field(default_factory=dict)  # By name: its thread, and if finished.

    def covers(self, thread):
        return self.scope == "process" or self.thread == thread


class Captures(RuleBasedStateMachine):
    models = Bundle("models")
    spans = Bundle("spans")

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory(dir=Path.cwd())
        self.pools = [ThreadPoolExecutor(1) for _ in range(THREAD_COUNT)]
        self.tids = self.on_all(threading.get_native_id)
        self.names = map(str, itertools.count())
        self.live, self.all = [], []

    def on(self, thread, function, *arguments):
        return self.pools[thread].submit(function, *arguments).result()

    def on_all(self, function, *arguments):
        barrier = threading.Barrier(THREAD_COUNT)

        def call():
            barrier.wait()
            return function(*arguments)

        return [future.result() for future in [pool.submit(call) for pool in self.pools]]

    def find(self, thread, scope):
        for wanted in ["process", "thread"] if scope is None else [scope]:
            for model in reversed(self.live):
                if model.scope == wanted and model.covers(thread):
                    return model
        return None

    def expect(self, thread, name, *, is_finished):
        for model in self.live:
            if model.covers(thread) and not model.is_paused:
                model.events[name] = (self.tids[thread], is_finished)

    def expect_pop(self, thread, scope):
        if (model := self.find(thread, scope)) is None:
            return None
        self.live.remove(model)
        model.was_popped = True
        return model.capture

    @rule(target=models, thread=threads, scope=scopes)
    def push(self, thread, scope):
        if len(self.live) == MOST_LIVE:
            self.stop(self.live[0], thread)
        path = Path(self.folder.name, next(self.names))
        model = Model(marey.profile(path, scope=scope, python="off", sources=[]), scope, thread)
        assert self.on(thread, marey.captures.push, model.capture) is model.capture
        self.live.append(model)
        self.all.append(model)
        return model

    @rule(thread=threads, scope=st.none() | scopes)
    def pop(self, thread, scope):
        assert self.on(thread, marey.captures.pop, scope) is self.expect_pop(thread, scope)

    @rule()
    def pop_on_all_threads_at_once(self):
        expected = [self.expect_pop(thread, "process") for thread in range(THREAD_COUNT)]
        popped = self.on_all(marey.captures.pop, "process")
        assert sorted(popped, key=id) == sorted(expected, key=id)

    @rule(model=models, thread=threads)
    def stop(self, model, thread):
        self.on(thread, model.capture.stop)
        self.live = [each for each in self.live if each is not model]

    @rule(model=models, thread=threads, is_paused=st.booleans())
    def pause_or_resume(self, model, thread, is_paused):
        self.on(thread, model.capture.pause if is_paused else model.capture.resume)
        model.is_paused = is_paused

    @rule(thread=threads)
    def whole_span(self, thread):
        name = next(self.names)
        self.on(thread, marey.span(name)(lambda: None))
        self.expect(thread, name, is_finished=True)

    @rule(target=spans, thread=threads)
    def start_span(self, thread):
        name = next(self.names)
        self.expect(thread, name, is_finished=False)
        return name, self.on(thread, marey.span(name).start)

    @rule(named_span=consumes(spans), thread=threads)
    def end_span(self, named_span, thread):
        name, span = named_span
        self.on(thread, span.end)
        for model in self.live:
            if name in model.events:
                model.events[name] = (model.events[name][0], True)

    @invariant()
    def every_thread_gets_what_the_model_finds(self):
        for thread, scope in itertools.product(range(THREAD_COUNT), [None, "process", "thread"]):
            model = self.find(thread, scope)
            assert self.on(thread, marey.captures.get, scope) is (model and model.capture)
        assert [model for model in self.all if model.capture.active] == self.live

    def teardown(self):
        for model in self.all:
            model.capture.stop()
        for pool in self.pools:
            pool.shutdown()
        with self.folder:
            for model in self.all:
                trace = model.capture.trace()
                found = [(row["name"], (row["tid"], row["finished"])) for row in rows(trace)]
                assert found == list(model.events.items())
                health = {
                    "stopped_by_someone_else": model.was_popped,
                    "unfinished_events": sum(not done for _, done in model.events.values()),
                }
                assert health_counts(trace) == {code: n for code, n in health.items() if n}


TestCaptures = Captures.TestCase
TestCaptures.settings = settings(
    max_examples=40,
    stateful_step_count=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
