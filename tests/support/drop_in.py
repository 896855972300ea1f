"""What the tests of marey.torch_profiler share."""

import json
import tempfile
from pathlib import Path

import pytest

import marey
from marey.operate import helper
from marey.torch_profiler import record_function


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    # As in most programs, though this one has used Polars.
    monkeypatch.setattr(helper, "is_pool_running", lambda: False)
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
