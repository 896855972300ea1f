"""The on-demand state machine, on a clock that the test moves."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marey.base.options import Options
from marey.control.request import Request, decode
from marey.control.request_machine import RefusedError, RequestMachine, RequestOutcome, RequestState

pytestmark = pytest.mark.quick

SECOND = 10**9
EPOCH = 1_800_000_000 * SECOND
OPTIONS = Options("process", "off", None, 2**20, False)


class World:
    """The machine's clock and recorder, its control thread, and the program that takes steps."""

    def __init__(self, step=10, **fields):
        self.now_ns, self.step = 0, step
        self.calls, self.marks = [], []
        self.has_leader_ended = False
        self.while_warming = lambda: None
        self.machine = RequestMachine(
            Request("/out", OPTIONS, **fields), self, self, lambda: self.step
        )

    def monotonic_ns(self):
        return 77 * SECOND + self.now_ns

    def time_ns(self):
        return EPOCH + self.now_ns

    def _note(self, call):
        self.calls.append((call, self.now_ns / SECOND, self.step))

    def open(self):
        self._note("open")

    def warm(self):
        self._note("warm")
        self.while_warming()

    def record(self):
        self._note("record")

    def halt(self):
        self._note("halt")

    def close(self, outcome):
        self._note("close")

    def mark_step(self, step, is_recorded):
        self.marks += [step] if is_recorded else []

    def is_over(self):
        return self.has_leader_ended

    def wait(self, seconds=0):
        """Ticks only when the machine has asked to be, as the control thread does."""
        end_ns = self.monotonic_ns() + int(seconds * SECOND)
        for _ in range(10_000):
            if (due_ns := self.machine.due_ns()) is None or due_ns > end_ns:
                break
            self.now_ns += max(due_ns - self.monotonic_ns(), 0)
            self.machine.tick()
        else:
            raise AssertionError("it spins")
        self.now_ns += end_ns - self.monotonic_ns()

    def take_steps(self, count, seconds=0):
        for _ in range(count):
            self.wait(seconds)
            self.step += 1
            before = self.machine.state
            assert self.machine.on_step(self.step) == (self.machine.state is not before)

    def times(self):
        return {call: seconds for call, seconds, _ in self.calls}

    def steps(self):
        return {call: step for call, _, step in self.calls}

    def names(self):
        return [call for call, *_ in self.calls]


def begun(**fields):
    world = World(**fields)
    world.machine.begin()
    return world


def test_a_duration_starts_at_once():
    world = begun(duration_ns=2 * SECOND)
    assert world.machine.state is RequestState.COLLECTING
    world.take_steps(3, seconds=0.5)
    world.wait(9)
    assert world.times() == {"open": 0, "warm": 0, "record": 0, "halt": 2, "close": 2}
    assert world.marks == [11, 12, 13]
    assert world.machine.outcome == RequestOutcome(True, None, 3, 2 * SECOND, "")


def test_it_goes_through_every_state_in_order():
    world = begun(duration_ns=SECOND, warmup_ns=3 * SECOND, start_at_ns=EPOCH + 10 * SECOND)
    states = [world.machine.state]
    while (due_ns := world.machine.due_ns()) is not None:
        world.now_ns += max(due_ns - world.monotonic_ns(), 0)
        world.machine.tick()
        states.append(world.machine.state)
    assert states == list(RequestState)
    assert world.times() == {"open": 0, "warm": 7, "record": 10, "halt": 11, "close": 11}


def test_a_warm_up_comes_before_the_duration():
    world = begun(duration_ns=SECOND, warmup_ns=5 * SECOND)
    world.take_steps(2, seconds=1)
    world.wait(60)
    assert world.times() == {"open": 0, "warm": 0, "record": 5, "halt": 6, "close": 6}
    assert world.marks == []


def test_hooks_go_in_ahead_of_a_set_time():
    world = begun(duration_ns=SECOND, start_at_ns=EPOCH + 3600 * SECOND)
    world.wait(7200)
    assert (world.times()["warm"], world.times()["record"]) == (3599, 3600)


def test_a_start_that_has_just_passed_means_now_and_says_so():
    world = begun(duration_ns=SECOND, start_at_ns=EPOCH - 3 * SECOND)
    world.wait(1)
    assert world.machine.outcome == RequestOutcome(True, None, 0, SECOND, "it began 3.00 s late.")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"duration_ns": 1, "start_at_ns": EPOCH - 11 * SECOND}, "has passed"),
        ({"steps": 1, "start_step": 10, "is_exact": True}, "already in step 10"),
    ],
)
def test_a_start_in_the_past_is_refused_before_anything_opens(fields, message):
    world = World(**fields)
    with pytest.raises(RefusedError, match=message):
        world.machine.begin()
    assert world.calls == []


@pytest.mark.parametrize(
    ("fields", "warm", "first"),
    [
        ({}, 10, 11),
        ({"warmup_steps": 4}, 10, 15),
        ({"round_up": 8}, 15, 16),
        ({"round_up": 11}, 10, 11),
        ({"round_up": 8, "round_offset": 1}, 16, 17),
        ({"round_up": 8, "warmup_steps": 6}, 18, 24),
        ({"start_step": 30, "is_exact": True}, 29, 30),
        ({"start_step": 30, "is_exact": True, "warmup_steps": 5}, 25, 30),
        ({"start_step": 12, "is_exact": True, "warmup_steps": 5}, 10, 12),
        ({"start_step": 4, "round_up": 5}, 14, 15),
        ({"warmup_ns": 3 * SECOND}, 10, 13),
        ({"warmup_ns": 3 * SECOND, "round_up": 10}, 10, 20),
        ({"start_at_ns": EPOCH + 5 * SECOND}, 13, 15),
    ],
)
def test_where_steps_start(fields, warm, first):
    world = begun(steps=3, **fields)
    world.take_steps(40, seconds=1)
    assert world.names() == ["open", "warm", "record", "halt", "close"]
    assert [world.steps()[call] for call in ("warm", "record", "halt")] == [warm, first, first + 3]
    assert world.marks == [first, first + 1, first + 2]
    assert world.machine.outcome == RequestOutcome(True, first, 3, 3 * SECOND, "")


def test_the_step_that_ends_it_does_not_close_it():
    world = begun(steps=1)
    world.take_steps(1)
    world.step += 1
    world.machine.on_step(world.step)
    assert (world.machine.state, world.names()[-1]) == (RequestState.FINISHING, "halt")


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize("is_held", [False, True])
def test_it_gives_up_when_steps_stop(taken, is_held):
    world = begun(steps=5, step_timeout_ns=10 * SECOND, is_held=is_held)
    world.take_steps(taken, seconds=9)
    world.wait(100)
    assert world.times()["close"] == taken * 9 + 10
    assert world.machine.outcome.has_events == bool(taken and not is_held)
    assert "no step came for 10 s" in world.machine.outcome.problem


def test_the_wait_for_a_set_time_is_no_timeout():
    world = begun(steps=1, step_timeout_ns=SECOND, start_at_ns=EPOCH + 100 * SECOND)
    world.wait(100)
    world.take_steps(3, seconds=0.5)
    assert world.machine.outcome.problem == ""


@pytest.mark.parametrize(
    ("told", "first", "problem"),
    [(20, 20, ""), (0, 16, ""), (12, 16, "it had passed step 12, so it began at 16.")],
)
def test_a_held_request_starts_where_it_is_told(told, first, problem):
    world = begun(steps=2, is_held=True)
    world.take_steps(5)
    assert "record" not in world.names()
    world.machine.release(told)
    world.machine.release(30)
    world.take_steps(30)
    assert world.machine.outcome == RequestOutcome(True, first, 2, 0, problem)


def test_a_held_duration_counts_from_its_release():
    world = begun(duration_ns=SECOND, is_held=True)
    world.wait(500)
    world.machine.release(0)
    world.wait(500)
    assert world.times() == {"open": 0, "warm": 0, "record": 500, "halt": 501, "close": 501}


@pytest.mark.parametrize(("seconds", "has_events"), [(1, False), (9.5, False), (11, True)])
def test_a_cancel_keeps_what_there_is(seconds, has_events):
    world = begun(duration_ns=5 * SECOND, start_at_ns=EPOCH + 10 * SECOND)
    world.wait(seconds)
    world.machine.cancel("first")
    world.machine.cancel("second")
    world.wait(100)
    assert world.machine.outcome == RequestOutcome(
        has_events, None, 0, has_events * SECOND, "first"
    )


def test_a_cancel_while_the_hooks_go_in_is_final():
    world = begun(duration_ns=SECOND, start_at_ns=EPOCH + 10 * SECOND)
    world.while_warming = lambda: world.machine.cancel("the end")
    world.wait(100)
    assert world.names() == ["open", "warm", "halt", "close"]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_follower_ends_with_its_leader_or_by_itself(is_cancelled):
    world = begun(leader_path="/out/leader")
    world.wait(3)
    assert world.machine.state is RequestState.COLLECTING
    world.machine.cancel("the end") if is_cancelled else setattr(world, "has_leader_ended", True)
    world.machine.tick()
    world.wait()
    assert world.machine.outcome == RequestOutcome(True, None, 0, 3 * SECOND, "")


def test_a_close_that_fails_still_ends_it():
    world = begun(duration_ns=SECOND)
    world.close = lambda outcome: 1 / 0
    with pytest.raises(ZeroDivisionError):
        world.wait(2)
    assert world.machine.state is RequestState.DONE


def _seconds(least, most):
    return st.integers(least, most).map(lambda count: count * SECOND)


_REQUESTS = st.builds(
    lambda length, rest: length | rest,
    st.fixed_dictionaries({"duration_ns": _seconds(1, 9)})
    | st.fixed_dictionaries(
        {"steps": st.integers(1, 5), "step_timeout_ns": _seconds(1, 9)},
        optional={
            "warmup_steps": st.integers(0, 3),
            "round_up": st.integers(1, 6),
            "start_step": st.integers(11, 20),
            "is_exact": st.just(False),
        },
    ),
    st.fixed_dictionaries(
        {},
        optional={
            "warmup_ns": _seconds(0, 4),
            "start_at_ns": _seconds(-5, 9).map(lambda offset_ns: EPOCH + offset_ns),
            "is_held": st.booleans(),
        },
    ),
)
_EVENTS = st.lists(
    st.tuples(
        st.sampled_from(["steps"] * 6 + ["wait"] * 3 + ["release", "cancel"]), st.integers(0, 6)
    )
)


@settings(max_examples=200, deadline=None, database=None)
@given(_REQUESTS, _EVENTS)
def test_any_request_ends_once_and_meets_its_terms_or_says_why_not(fields, events):
    world = begun(**fields)
    states = [world.machine.state]
    for event, number in [*events, ("release", 0), ("wait", 100)]:
        {
            "steps": world.take_steps,
            "wait": world.wait,
            "release": lambda number: world.machine.release(number and world.step + number - 2),
            "cancel": lambda number: world.machine.cancel("cancelled"),
        }[event](number)
        states.append(world.machine.state)
    assert states == sorted(states, key=list(RequestState).index)
    assert world.names() in (
        ["open", "halt", "close"],
        ["open", "warm", "halt", "close"],
        ["open", "warm", "record", "halt", "close"],
    )
    outcome, times = world.machine.outcome, world.times()
    assert outcome.has_events == ("record" in times)
    if outcome.has_events and "start_at_ns" in fields:
        assert times["record"] * SECOND >= fields["start_at_ns"] - EPOCH
    elif outcome.has_events:
        assert times["record"] * SECOND - times["warm"] * SECOND >= fields.get("warmup_ns", 0)
    if not outcome.problem and "steps" in fields:
        assert world.marks == list(range(outcome.first_step, outcome.first_step + fields["steps"]))
    elif not outcome.problem:
        assert outcome.duration_ns == fields["duration_ns"]


def test_a_request_survives_the_wire():
    options = OPTIONS._replace(sources=("gc",), is_ring=True, is_size_chosen=True, shapes=True)
    request = Request("/out", options, steps=3, round_up=5, preempt=True, trace_id="x")
    assert decode(request.encode(), ["gc"]) == request


@pytest.mark.parametrize(
    "change",
    [
        {"steps": -1},
        {"steps": 2**62},
        {"steps": True},
        {"steps": "3"},
        {"steps": 0},
        {"round_up": 0},
        {"folder": "out"},
        {"folder": None},
        {"code": "print(1)"},
        {"options": []},
        {"options": {}},
    ],
    ids=str,
)
def test_a_bad_request_is_refused(change):
    with pytest.raises(ValueError, match="the request"):
        decode(Request("/out", OPTIONS, steps=3).encode() | change, [])
