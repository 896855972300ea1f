"""Both clocks convert to Unix time accurately, and setting the wall clock changes no duration."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import health_counts, need, only, rows, run_marey, write_script
from support.processes import (
    OUTPUT,
    finish,
    hear,
    process_files,
    record_itself,
    say,
    started,
    wait_for_heartbeats,
)

import marey
from marey.capture.clock import is_counter_trustworthy

CLOCKS = ["tsc", "system"]
TOLERANCE_NS = 10_000
INVARIANT = ["constant_tsc", "nonstop_tsc"]


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("is_killed", [False, True], ids=["stopped", "killed"])
@pytest.mark.parametrize("seconds", [0, 0.7], ids=["brief", "past a periodic pair"])
def test_each_event_lies_between_two_readings_of_the_system_clock(clock, is_killed, seconds):
    trace = record_itself(
        f"""
        import json, os, time, marey
        brackets = []
        with marey.profile("out.marey", sources=[]):
            for _ in range(50):
                before = time.time_ns()
                marey.mark("now")
                brackets.append((before, time.time_ns()))
                time.sleep({seconds} / 50)
            with open("brackets.json", "w") as file:
                json.dump(brackets, file)
            if {is_killed}:
                os.kill(os.getpid(), 9)
        """,
        status=-signal.SIGKILL if is_killed else 0,
        env={"MAREY_CLOCK": clock},
    )

    assert trace.metadata["clock_source"] == clock
    brackets = json.loads(Path("brackets.json").read_text())
    for mark, (before, after) in zip(rows(trace, "now"), brackets, strict=True):
        assert before - TOLERANCE_NS <= mark["start_ns"] <= after + TOLERANCE_NS


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("step", ["+3600", "-3600"])
def test_setting_the_wall_clock_distorts_no_duration(clock, step):
    need(shutil.which("faketime"), "faketime")
    script = write_script("""
        import time, marey
        with marey.profile("out.marey", sources=[]):
            wall, before = time.time(), time.monotonic_ns()
            with marey.span("across"):
                begun = time.monotonic_ns()
                print(flush=True)
                input()
                ending = time.monotonic_ns()
            print(ending - begun, time.monotonic_ns() - before, round(time.time() - wall))
    """)
    Path("offset").write_text("+0")
    Path("next").write_text(step)
    env = {
        "MAREY_CLOCK": clock,
        "FAKETIME_TIMESTAMP_FILE": os.path.abspath("offset"),
        "FAKETIME_NO_CACHE": "1",
        "DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
    }
    faked = ["faketime", "-m", "-f", "+0", "env", "-u", "FAKETIME"]

    with started(*faked, sys.executable, script, env=env) as process:
        hear(process)
        os.replace("next", "offset")
        wait_for_heartbeats(process_files()[0])
        say(process)
        shortest, longest, wall_seconds = map(int, hear(process).split())
        finish(process)

    trace = marey.load(OUTPUT)
    assert abs(wall_seconds) > 3000
    assert shortest - TOLERANCE_NS <= only(trace, "across")["duration_ns"] <= longest + TOLERANCE_NS
    assert health_counts(trace) == {"wall_clock_stepped": 1}


def test_overlapping_captures_with_different_clocks_agree(monkeypatch):
    captures = []
    for clock in CLOCKS:
        monkeypatch.setenv("MAREY_CLOCK", clock)
        captures.append(marey.profile(f"{clock}.marey", sources=[]).start())
    for _ in range(200):
        marey.mark("now")
    for capture in captures:
        capture.stop()

    first, second = (capture.trace() for capture in captures)
    assert [trace.metadata["clock_source"] for trace in (first, second)] == CLOCKS
    # The median, since the thread may be preempted between its two readings.
    assert abs((first.events["start_ns"] - second.events["start_ns"]).median()) < TOLERANCE_NS


@pytest.mark.parametrize(
    ("machine", "current", "available", "flags", "is_trusted"),
    [
        ("x86_64", ["tsc"], ["tsc", "hpet"], [], True),
        ("x86_64", ["kvm-clock"], ["kvm-clock", "tsc"], INVARIANT, True),
        ("x86_64", ["kvm-clock"], ["kvm-clock", "tsc"], ["constant_tsc"], False),
        ("x86_64", ["hpet"], ["hpet", "acpi_pm"], INVARIANT, False),
        ("x86_64", [], [], INVARIANT, False),
        ("aarch64", ["arch_sys_counter"], ["arch_sys_counter"], [], True),
        ("aarch64", ["jiffies"], ["jiffies"], [], False),
        ("riscv64", ["tsc"], ["tsc"], INVARIANT, False),
    ],
)
def test_auto_uses_the_counter_only_where_the_kernel_trusts_it(
    machine, current, available, flags, is_trusted
):
    assert is_counter_trustworthy(machine, current, available, flags) == is_trusted


def test_an_unknown_clock_is_refused_by_marey_run_and_only_warned_of_in_a_program(monkeypatch):
    monkeypatch.setenv("MAREY_CLOCK", "sundial")

    refused = run_marey("run", "--", "true", status=2)
    with pytest.warns(RuntimeWarning, match="sundial"), marey.profile(OUTPUT) as capture:
        marey.mark("ran")

    assert "auto, tsc, system" in refused.stderr
    assert only(capture.trace(), "ran")
    assert health_counts(capture.trace()) == {"bad_knob": 1}
