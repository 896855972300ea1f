"""marey.torch_profiler on spans alone, which needs no torch."""

import asyncio
import concurrent.futures
import gzip
import json
import os
import pickle
import re
import tempfile
import threading
import time
from pathlib import Path

import pytest
from support import run_python

import marey
from marey.torch_profiler import (
    ExecutionTraceObserver,
    ProfilerAction,
    ProfilerActivity,
    _cycle,
    _ExperimentalConfig,
    itt,
    kineto_available,
    profile,
    record_function,
    schedule,
    supported_activities,
    tensorboard_trace_handler,
)

pytestmark = pytest.mark.filterwarnings("error")

CPU, CUDA = ProfilerActivity.CPU, ProfilerActivity.CUDA


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert marey.captures.get() is None


def work(*names):
    for name in names:
        with record_function(name):
            pass


def counts(finished):
    return {item.key: item.count for item in finished.key_averages()}


def exported(finished):
    finished.export_chrome_trace("trace.json")
    return json.loads(Path("trace.json").read_text())


def slices(trace):
    return sorted(event["name"] for event in trace["traceEvents"] if event["ph"] == "X")


def test_recording_imports_neither_torch_nor_polars(temporary):
    run_python("""
        import sys
        from marey.torch_profiler import profile, record_function

        with profile() as finished, record_function("a"):
            pass
        assert not {"torch", "polars"} & set(sys.modules)
        assert finished.key_averages()[0].key == "a"
    """)
    assert not list(temporary.iterdir())


def test_only_the_newest_cycle_keeps_a_folder(temporary):
    with profile(schedule=schedule(wait=0, warmup=1, active=1)) as running:
        for _ in range(7):
            running.step()
    assert len(list(temporary.iterdir())) == 1
    del running
    assert not list(temporary.iterdir())


def test_a_forked_child_leaves_the_folder_to_its_parent(temporary):
    run_python("""
        import os, sys
        from marey.torch_profiler import profile, record_function

        with profile() as finished:
            if os.fork() == 0:
                with record_function("child"):
                    sys.exit()
            os.wait()
            with record_function("parent"):
                pass
        assert [event.name for event in finished.events()] == ["parent"]
    """)
    assert not list(temporary.iterdir())


def test_deleting_the_last_profile_is_not_part_of_the_next(temporary):
    for _ in range(2):
        with profile(with_stack=True) as finished:
            work("a")
    assert [event.name.split()[-1] for event in finished.events()] == ["work", "a"]
    assert len(list(temporary.iterdir())) == 1


def test_a_dropped_profile_stops_recording():
    profile().start()
    assert marey.captures.get() is None


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"activities": []}, AssertionError, "activities cannot be empty"),
        ({"activities": [CPU, {CPU: []}]}, ValueError, "CPU more than once"),
        ({"activities": ["cpu"]}, TypeError, "cannot hold 'cpu'"),
        ({"activities": [{CPU: ["KERNELS"]}]}, RuntimeError, "no type 'KERNELS'.*CPU_OP"),
        ({"schedule": 3}, TypeError, "schedule cannot be 3"),
        ({"on_trace_ready": "logs"}, TypeError, "on_trace_ready cannot be 'logs'"),
        ({"schedule": lambda _: ProfilerAction.DEVICE_STOPPED}, ValueError, "DEVICE_STOPPED"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        profile(**arguments)


def test_bad_schedules_are_named():
    with pytest.raises(AssertionError, match="wait cannot be -1"):
        schedule(wait=-1, warmup=1, active=1)
    with pytest.raises(AssertionError, match="active cannot be 0"):
        schedule(wait=1, warmup=1, active=0)
    with pytest.warns(UserWarning, match="warmup=0"):
        schedule(wait=1, warmup=0, active=1)


@pytest.mark.parametrize("activity", sorted(set(ProfilerActivity) - {CPU}, key=str))
def test_a_device_activity_warns_and_has_no_time(activity):
    with pytest.warns(UserWarning, match=activity.name):
        running = profile(activities=[CPU, {activity: ["GPU_MEMCPY"]}])
    with running:
        work("a")
    [item] = running.key_averages()
    assert (item.device_time_total, item.self_device_time_total) == (0, 0)
    with pytest.warns(FutureWarning, match="Use self_device_time_total"):
        assert item.self_cuda_time_total == 0
    assert supported_activities() == {CPU}
    assert kineto_available()


def test_without_the_cpu_activity_nothing_is_recorded():
    with pytest.warns(UserWarning, match="CUDA"), profile(activities=[CUDA]) as finished:
        work("a")
    assert (finished.events(), finished.key_averages().table()) == ([], "")
    assert slices(exported(finished)) == []


def test_activity_types_choose_what_is_collected():
    with profile(activities=[{CPU: ["USER_ANNOTATION"]}], with_stack=True) as finished:
        work("a")
    assert counts(finished) == {"a": 1}
    assert slices(exported(finished)) == ["a"]


def test_what_is_left_out_raises_by_name():
    with pytest.raises(NotImplementedError, match="ExecutionTraceObserver"):
        ExecutionTraceObserver()
    with pytest.raises(NotImplementedError, match="itt"):
        itt.range_push("a")
    assert not itt.is_available()
    with pytest.raises(NotImplementedError, match="export_memory_timeline"):
        profile().export_memory_timeline("memory.html")
    with pytest.raises(AttributeError, match=r"profile\.profiler"):
        _ = profile().profiler


def test_what_is_ignored_warns_by_name(monkeypatch):
    for name in ("execution_trace_observer", "post_processing_timeout_s"):
        with pytest.warns(UserWarning, match=name):
            profile(**{name: 1})
    with pytest.warns(FutureWarning, match="use_cuda"):
        profile(use_cuda=False)
    with pytest.warns(UserWarning, match="capture_overload_names"):
        profile(experimental_config=_ExperimentalConfig(capture_overload_names=True))
    profile(experimental_config=_ExperimentalConfig(verbose=True, profile_all_threads=True))
    monkeypatch.setenv("ENABLE_PYTORCH_EXECUTION_TRACE", "1")
    with pytest.warns(UserWarning, match="ENABLE_PYTORCH_EXECUTION_TRACE"):
        profile()


def test_trace_only_turns_events_off():
    with profile(experimental_config=_ExperimentalConfig(trace_only=True)) as finished:
        work("a")
    with pytest.raises(RuntimeError, match="trace_only"):
        finished.events()
    assert slices(exported(finished)) == ["a"]


def test_results_are_refused_until_a_cycle_has_ended():
    running = profile()
    with pytest.raises(AssertionError, match="recorded nothing"):
        running.key_averages()
    with running:
        with pytest.raises(RuntimeError, match="still running"):
            running.events()
        with pytest.raises(RuntimeError, match="already been started"):
            running.start()


def test_a_profile_can_be_stopped_twice_and_started_again():
    seen = []
    again = profile(on_trace_ready=lambda finished: seen.append(counts(finished)))
    for name in "ab":
        with again:
            work(name)
            again.step()
        again.stop()
        again.step()
    assert seen == [{"a": 1}, {"b": 1}]
    assert again.step_num == 4


def test_an_unstarted_profile_and_its_totals_can_go_to_another_process():
    with pickle.loads(pickle.dumps(profile())) as finished:
        work("a")
    averages = finished.key_averages()
    assert pickle.loads(pickle.dumps(averages)).table() == averages.table()


def test_the_lower_level_calls_record_between_start_and_stop():
    manual = profile()
    manual.prepare_trace()
    work("early")
    manual.start_trace()
    work("seen")
    manual.stop_trace()
    work("late")
    assert counts(manual) == {"seen": 1}


def test_a_schedule_that_begins_idle_needs_no_start():
    unstarted = profile(schedule=schedule(wait=1, warmup=1, active=2, repeat=1))
    for _ in range(5):
        unstarted.step()
    assert counts(unstarted) == {"ProfilerStep*": 2}


def test_a_cycle_that_is_not_saved_warns():
    with profile(schedule=lambda step: step < 1, on_trace_ready=pytest.fail) as running:
        work("a")
        with pytest.warns(UserWarning, match="from RECORD to NONE"):
            running.step()
    assert counts(running) == {"ProfilerStep*": 1, "a": 1}


def test_steps_stay_parents_when_taken_inside_a_callback():
    def callback():
        with record_function("callback"):
            running.step()

    with profile(schedule=lambda _: True) as running:
        for _ in range(3):
            work("a")
            callback()
            marey.step()
    parents = [event.cpu_parent.trace_name for event in running.events() if event.name == "a"]
    assert parents == [f"ProfilerStep#{step}" for step in range(3)]
    assert slices(exported(running)).count("ProfilerStep#1") == 1


def test_an_exception_in_the_block_leaves_a_whole_profile():
    seen = []
    running = profile(on_trace_ready=lambda finished: seen.append(counts(finished)))
    with pytest.raises(KeyError), running, record_function("a"):
        raise KeyError
    assert seen == [{"a": 1}]


@pytest.mark.parametrize("steps", [1, 2])
def test_an_exception_in_on_trace_ready_reaches_the_caller_once(steps):
    def fail(finished):
        raise KeyError(finished.step_num)

    running = profile(schedule=schedule(wait=0, warmup=1, active=1), on_trace_ready=fail)
    with pytest.raises(KeyError) as caught, running:
        for _ in range(steps):
            work("a")
            running.step()
    assert (caught.value.args, caught.value.__context__) == ((steps,), None)
    assert counts(running)["ProfilerStep*"] == 1


def test_an_exception_in_the_schedule_stops_the_profile():
    running = profile(schedule=lambda step: [True][step])
    running.start()
    with pytest.raises(IndexError):
        running.step()
    assert counts(running) == {"ProfilerStep*": 1}


def test_on_trace_ready_may_stop_the_profile():
    running = profile(
        schedule=lambda _: ProfilerAction.RECORD_AND_SAVE, on_trace_ready=profile.stop
    )
    running.start()
    work("a")
    running.step()
    assert counts(running) == {"ProfilerStep*": 1, "a": 1}


def test_losses_reach_the_user_once():
    with profile() as popped:
        work("a")
        marey.captures.pop()
        work("b")
    with pytest.warns(RuntimeWarning, match="stopped_by_someone_else"):
        assert counts(popped) == {"a": 1}
    exported(popped)


def test_overwritten_events_warn_at_the_export(monkeypatch):
    monkeypatch.setattr(_cycle, "_MAX_SIZE", 1 << 16)
    with profile() as finished, record_function("outer"):
        work(*"a" * 20_000)
    with pytest.warns(RuntimeWarning, match="max_size_reached"):
        exported(finished)
    assert 0 < counts(finished)["a"] < 20_000


def test_an_unusable_temporary_folder_only_warns(temporary):
    temporary.rmdir()
    with pytest.warns(RuntimeWarning, match="Set TMPDIR"), profile() as finished:
        work("a")
    assert finished.events() == []


def test_toggling_applies_to_the_cpu_of_an_open_cycle():
    running = profile(schedule=schedule(wait=0, warmup=1, active=1), acc_events=True)
    running.toggle_collection_dynamic(False, [CPU])
    with running:
        for name in ("first", "paused", "third"):
            running.toggle_collection_dynamic(False, [CPU if name == "paused" else CUDA])
            running.step()
            work(name)
            running.step()
    assert counts(running) == {"ProfilerStep*": 2, "first": 1, "third": 1}


def test_metadata_and_trace_ids_belong_to_their_cycle():
    traces = []
    running = profile(
        schedule=lambda _: ProfilerAction.RECORD_AND_SAVE,
        on_trace_ready=lambda finished: traces.append(exported(finished)),
    )
    running.preset_metadata_json("model", '{"layers": 2}')
    with pytest.warns(UserWarning, match="preset_metadata_json"):
        running.add_metadata("early", "")
    assert running.get_trace_id() is None
    with running:
        assert re.fullmatch("[0-9A-F]{32}", running.get_trace_id())
        running.add_metadata("note", 'a "b" \\')
        running.add_metadata_json("sizes", "[1, 2]")
        with pytest.warns(UserWarning, match="'broken' is stored as text"):
            running.add_metadata_json("broken", "{")
        running.set_custom_trace_id_callback(lambda: "second")
        running.step()
    first, second = traces
    assert (first["note"], first["sizes"], first["broken"]) == ('a "b" \\', [1, 2], "{")
    assert first["model"] == second["model"] == {"layers": 2}
    assert "note" not in second
    assert second["trace_id"] == running.get_trace_id() == "second"


def test_exports_can_be_repeated_under_any_name():
    with profile() as finished:
        work("a")
    for name in ("trace", "trace", Path("trace.gz")):
        finished.export_chrome_trace(name)
    assert slices(json.loads(Path("trace").read_text())) == ["a"]
    assert slices(json.loads(gzip.decompress(Path("trace.gz").read_bytes()))) == ["a"]


@pytest.mark.parametrize(("worker", "suffix"), [(None, ""), ("rank0", ".gz")])
def test_the_tensorboard_handler_writes_a_file_a_cycle(worker, suffix):
    handler = tensorboard_trace_handler("logs/run", worker, use_gzip=bool(suffix))
    with profile(schedule=schedule(wait=0, warmup=1, active=1), on_trace_ready=handler) as running:
        for _ in range(4):
            running.step()
    prefix = re.escape(worker or f"{os.uname().nodename}_{os.getpid()}")
    for path, step in zip(sorted(Path("logs/run").iterdir()), (1, 3), strict=True):
        assert re.fullmatch(rf"{prefix}\.\d{{19}}\.pt\.trace\.json{suffix}", path.name)
        text = gzip.decompress(path.read_bytes()) if suffix else path.read_bytes()
        assert slices(json.loads(text)) == [f"ProfilerStep#{step}"]


def leaf():
    with record_function("leaf"):
        time.sleep(0.001)


def left():
    leaf()


def right():
    leaf()
    leaf()


def test_averages_group_by_the_innermost_frames():
    with profile(with_stack=True) as finished:
        left()
        right()

    def groups(depth):
        items = [each for each in finished.key_averages(False, depth) if each.key == "leaf"]
        return [([frame.split()[-1] for frame in each.stack], each.count) for each in items]

    assert groups(0) == [([], 3)]
    assert groups(1) == [(["leaf"], 3)]
    here = "test_averages_group_by_the_innermost_frames"
    assert groups(3) == [(["leaf", "left", here], 1), (["leaf", "right", here], 2)]
    assert "Source Location" in finished.key_averages(group_by_stack_n=1).table()


def test_stacks_are_exported_folded():
    def begin():
        finished.start()

    finished = profile(with_stack=True)
    begin()
    right()
    finished.stop()
    finished.export_stacks("stacks.txt")
    text = Path("stacks.txt").read_text()
    assert all(re.fullmatch(r"\S+ [1-9]\d*", line) for line in text.splitlines())
    sleeps = re.findall(r"_folded;[^;]+:_right;[^;]+:_leaf (\d+)", text)
    assert len(sleeps) >= 2
    assert sum(map(int, sleeps)) >= 2000

    finished.export_stacks("device.txt", "self_cuda_time_total")
    assert Path("device.txt").read_text() == ""
    with pytest.raises(ValueError, match="metric cannot be 'count'"):
        finished.export_stacks("stacks.txt", "count")
    with pytest.raises(ValueError, match="with_stack=True"):
        profile().export_stacks("stacks.txt")


def test_totals_on_columns_agree_with_the_events():
    with profile() as finished, record_function("outer"):
        right()
        marey.mark("not an event")
    outer, first, second = events = finished.events()
    assert (outer.cpu_children, first.cpu_parent) == ([first, second], outer)
    assert outer.time_range.start <= first.time_range.start < first.time_range.end
    assert first.time_range.elapsed_us() == pytest.approx(first.cpu_time_total)
    assert first.thread == threading.get_native_id()
    assert events.key_averages().table() == finished.key_averages().table()
    total = finished.key_averages().total_average()
    assert (total.key, total.count) == ("Total", 3)
    assert total.self_cpu_time_total == pytest.approx(outer.cpu_time_total)
    assert len(str(events).splitlines()) == 8


def test_tables_escape_names_and_refuse_bad_arguments():
    with profile() as finished:
        work("\x1b[2Jwiped\n{0}")
    averages = finished.key_averages()
    assert r"\x1b[2Jwiped\n{0}" in averages.table()
    assert "\x1b" not in averages.table() + repr(averages)
    with pytest.raises(AttributeError, match="sort_by cannot be 'speed'"):
        averages.table(sort_by="speed")
    with pytest.raises(ValueError, match="time_unit cannot be 'h'"):
        averages.table(time_unit="h")


def test_record_function_decorates():
    @record_function("plain", "n=1")
    def double(number):
        return 2 * number

    @record_function("waiting")
    async def wait():
        await asyncio.sleep(0)
        return double(2)

    assert (double(1), double.__name__) == (2, "double")
    with profile() as finished:
        assert asyncio.run(wait()) == 4
    waiting, plain = finished.events()
    assert (waiting.name, plain.name, plain.cpu_parent) == ("waiting", "plain", waiting)
    assert any(
        each.get("args", {}).get("args") == "n=1" for each in exported(finished)["traceEvents"]
    )


def test_record_function_can_end_with_a_future():
    future = concurrent.futures.Future()
    with profile() as finished:
        with record_function("request") as request:
            assert request._call_end_callbacks_on_future(future) is future
            with pytest.raises(RuntimeError, match="only be called once"):
                request._call_end_callbacks_on_future(future)
        work("meanwhile")
        future.set_result(None)
        work("afterwards")
    request, meanwhile, afterwards = finished.events()
    assert meanwhile.time_range.end <= request.time_range.end <= afterwards.time_range.start
    assert (request.is_async, request.self_cpu_time_total, meanwhile.cpu_parent) == (True, 0, None)
