"""The soak's checks fail when they should."""

import sys
from pathlib import Path

import pytest
from support import REPOSITORY

import marey

sys.path.append(str(REPOSITORY))
from scripts.soak import recordings
from scripts.soak.ledger import LANES, Ledger
from scripts.soak.plans import Plan

pytestmark = pytest.mark.one_python

KILLED = Plan(0, "kill", ("forks",), 0, is_under_marey_run=False)


def ledger_of(recorded, counted):
    ledger = Ledger(Path("ledger"))
    ledger.open_window(0)
    with marey.profile("0-process.marey", sources=[]):
        for _ in range(recorded):
            with marey.span("span"):
                pass
    ledger.begun[LANES.index("span")] = ledger.done[LANES.index("span")] = counted
    return ledger


@pytest.mark.parametrize(("counted", "word"), [(5, None), (6, "lacks"), (4, "only 4 began")])
def test_the_recording_must_have_what_the_program_counted(counted, word):
    problems, events = recordings.check(KILLED, ledger_of(5, counted), Path())
    assert events == 5
    assert [word in problem for problem in problems] == ([True] if word else [])


@pytest.mark.parametrize("kind", ["process", "ring", "dump"])
def test_a_capture_that_had_started_must_load(kind):
    ledger = ledger_of(0, 0)
    Path(f"1-{kind}.marey").mkdir()
    assert recordings.check(KILLED, ledger, Path())[0] == []
    ledger.open_window(1)
    [problem] = recordings.check(KILLED, ledger, Path())[0]
    assert problem.startswith(f"1-{kind}.marey does not load")
