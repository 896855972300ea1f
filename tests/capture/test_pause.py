import gc
import time

import pytest
from support import health_counts, only, rows
from support.processes import (
    OUTPUT,
    finish,
    hear,
    process_files,
    say,
    started_python,
    wait_for_heartbeats,
    wait_until,
)
from support.spans import end_of, on_thread, record_spans

import marey

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def only_explicit_collections():
    gc.disable()
    yield
    gc.enable()


def use_every_source():
    with marey.span("span"):
        gc.collect(0)


def profile_calls(path="out.marey"):
    return marey.profile(path, python="calls", sources=["python", "gc"])


def test_a_pause_leaves_out_spans_marks_and_counters_of_every_thread():
    with record_spans() as capture:
        marey.mark("before")
        capture.pause()
        capture.pause()
        use_every_source()
        on_thread(use_every_source)
        marey.mark("paused")
        marey.counter("paused", 1)
        assert capture.active
        on_thread(capture.resume)
        marey.mark("after")
    assert capture.trace().events["name"].to_list() == ["before", "after"]
    assert health_counts(capture.trace()) == {}


@pytest.mark.parametrize("paused", ["spans", "python", "gc", ["python", "gc"], []], ids=str)
def test_only_the_named_sources_pause(paused):
    with profile_calls("other.marey") as other, profile_calls() as capture:
        capture.pause(paused)
        use_every_source()
    trace = capture.trace()
    assert bool(rows(trace, "span")) == ("spans" not in paused)
    has_call = any(row["name"].endswith("use_every_source") for row in rows(trace))
    assert has_call == ("python" not in paused)
    assert bool(rows(trace, category="gc")) == ("gc" not in paused)
    assert set(other.trace().events["category"]) == {"user_annotation", "python_function", "gc"}


def test_one_source_resumes_out_of_a_full_pause():
    with record_spans("out.marey", "gc") as capture:
        capture.pause()
        capture.resume("gc")
        use_every_source()
    assert set(capture.trace().events["category"]) == {"gc"}


def test_what_was_open_at_a_pause_gets_its_true_end_and_what_began_in_it_is_absent():
    with record_spans("reference.marey") as reference, record_spans() as capture:
        with marey.span("open"):
            capture.pause()
            with marey.span("hidden"):
                time.sleep(0.05)
        with marey.span("late"):
            capture.resume()
            marey.mark("inside")
    trace = capture.trace()
    assert trace.events["name"].to_list() == ["open", "inside"]
    assert only(trace, "open")["finished"]
    assert only(trace, "open")["duration_ns"] >= 49e6
    assert only(trace, "inside")["parent_id"] is None
    assert trace.metadata["paused_ns"] >= 49e6
    assert not reference.trace().metadata.get("paused_ns")


def test_calls_that_cross_a_pause_still_pair_up():
    def pauses():
        capture.pause()

    def resumes():
        capture.resume()

    def afterwards():
        pass

    def around():
        pauses()
        resumes()
        afterwards()

    with profile_calls() as capture:
        around()
    calls = {row["name"].split(".")[-1].split()[-1]: row for row in rows(capture.trace())}
    assert "resumes" not in calls
    assert all(calls[name]["finished"] for name in ("around", "pauses", "afterwards"))
    assert end_of(calls["pauses"]) <= calls["afterwards"]["start_ns"]
    assert calls["afterwards"]["parent_id"] == calls["around"]["id"]


def test_the_sampler_skips_a_pause():
    def sampled(capture, name):
        return any(name in each for each in capture.trace().events["name"])

    def has_ended_its_frames(capture):
        marey.mark("now")
        trace = capture.trace()
        now_ns = rows(trace, "now")[-1]["start_ns"]
        return all(end_of(row) < now_ns for row in rows(trace, category="python_sample"))

    def while_paused():
        wait_until(lambda: sampled(reference, "while_paused"))

    def once_resumed():
        wait_until(lambda: sampled(capture, "once_resumed"))

    with marey.profile("reference.marey") as reference, marey.profile("out.marey") as capture:
        wait_until(lambda: sampled(capture, "wait_until"))
        capture.pause("python")
        wait_until(lambda: has_ended_its_frames(capture))  # A tick that had begun is over by then.
        while_paused()
        capture.resume("python")
        once_resumed()
    assert not sampled(capture, "while_paused")


def test_steps_keep_counting_through_a_pause():
    with record_spans() as capture:
        capture.pause()
        marey.step()
        marey.step()
        capture.resume()
        marey.mark("later")
    assert only(capture.trace(), "later")["step"] == 2
    assert not rows(capture.trace(), "ProfilerStep#1")


@pytest.mark.torch
@pytest.mark.parametrize("shapes", [False, True])
def test_torch_pauses_by_name(shapes):
    import torch

    with marey.profile("out.marey", python="off", shapes=shapes, memory=shapes) as capture:
        capture.pause("torch")
        with marey.span("paused"):
            torch.ones(3)
        capture.resume("torch")
        torch.zeros(3)
    trace = capture.trace()
    assert not rows(trace, parent_id=only(trace, "paused")["id"])
    assert (len(rows(trace, "aten::ones")), len(rows(trace, "aten::zeros"))) == (0, 1)


def test_pausing_needs_a_started_capture_and_a_known_source():
    capture = record_spans()
    with pytest.raises(RuntimeError, match="not started"):
        capture.pause()
    with capture, pytest.raises(ValueError, match=r"sources cannot be 'disk'.*spans, python, gc"):
        capture.pause("disk")


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("sources", ["", "spans"])
def test_a_child_is_born_paused_and_follows_its_parent(method, sources):
    source = """
        import multiprocessing, sys, marey

        def child(pipe):
            for name in iter(pipe.recv, None):
                marey.mark(name)
                pipe.send(name)

        if __name__ == "__main__":
            context, sources = multiprocessing.get_context(sys.argv[1]), sys.argv[2] or None
            ours, theirs = context.Pipe()
            with marey.profile("out.marey", python="off") as capture:
                capture.pause(sources)
                process = context.Process(target=child, args=[theirs])
                process.start()
                for line in map(str.strip, sys.stdin):
                    if line in ("pause", "resume"):
                        print(getattr(capture, line)(sources))
                    else:
                        ours.send(line)
                        print(ours.recv())
                ours.send(None)
                process.join()
    """
    with started_python(source, method, sources) as program:
        for line in ["born paused", "resume", "running", "pause", "paused again"]:
            say(program, line)
            hear(program)
            if line in ("pause", "resume"):
                for path in process_files():
                    wait_for_heartbeats(path)
        finish(program)
    names = set(marey.load(OUTPUT).events["name"])
    assert names & {"born paused", "running", "paused again"} == {"running"}
