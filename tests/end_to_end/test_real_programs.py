"""Programs and tools that people run marey with."""

import sys

from support import run_marey, write_script
from support.processes import OUTPUT
from support.timelines import write_events

import marey
from marey.report.terminal.summary import print_summary


def event(name, category, pid, length, tid=None):
    place = {"pid": pid, "tid": tid or pid}
    return {"ph": "X", "name": name, "cat": category, "ts": 0, "dur": length, **place}


def brief_summary(events, capsys):
    print_summary(marey.load(write_events(events)).summary(), sys.stdout, detailed=1)
    return capsys.readouterr().out


def test_a_parent_that_only_waits_is_shown_with_its_busiest_worker(capsys):
    workers = [
        event("pool.py(2): rest", "python_sample", 2, 300),
        event("pool.py(3): work", "python_sample", 3, 800),
    ]
    waiting = event("threading.py(295): Condition.wait", "python_sample", 1, 900)
    parent = event("map", "user_annotation", 1, 1000)
    text = brief_summary([parent, waiting, *workers], capsys)
    assert ("Condition.wait" in text, "work" in text, "rest" in text) == (True, True, False)
    busy = event("pool.py(9): main", "python_sample", 1, 900)
    assert "work" not in brief_summary([parent, busy, *workers], capsys)


def test_a_share_over_all_of_the_time_is_explained(capsys):
    requests = [event("request", "user_annotation", 1, 1000, tid) for tid in (1, 2)]
    assert "Over 100%" in brief_summary(requests, capsys)
    assert "Over 100%" not in brief_summary(requests[:1], capsys)


def test_a_debugger_works_while_calls_are_traced():
    script = write_script("""
        def double(number):
            breakpoint()
            return 2 * number

        print("result", double(21))
    """)
    result = run_marey("run", "-o", OUTPUT, "--python", "calls", script, input="p number\nn\nc\n")
    assert "(Pdb) 21" in result.stdout
    assert "result 42" in result.stdout
    assert marey.load(OUTPUT).events["name"].str.ends_with(": double").sum() == 1


def test_a_hung_job_shows_the_rank_that_is_elsewhere_and_the_program_s_own_frame(capsys):
    ranks = [event("step", "user_annotation", pid, 1000) for pid in (1, 2, 3)]
    summary = marey.load(write_events(ranks)).summary()
    waiting = ["train.py(1): <module>", "train.py(9): reduce", *["torch/a.py(1): wait"] * 3]
    for process, names in zip(
        summary["processes"], (waiting, waiting, ["train.py(5): load"]), strict=True
    ):
        frame = {"category": "python_sample", "duration_ns": 1}
        frames = [frame | {"name": name, "is_user_code": "train" in name} for name in names]
        thread = {"tid": 1, "name": None, "events": [], "state": None}
        process["in_progress"] = [thread | {"frames": frames}]
    print_summary(summary, sys.stdout, detailed=1)
    text = capsys.readouterr().out
    assert [text.count(name) for name in ("<module>", "reduce", "load")] == [1, 1, 1]
