import json
from pathlib import Path

import polars as pl
import pytest
from support.analysis import US, Kineto, cli, cli_json, refusal, training

import marey

pytestmark = [pytest.mark.one_python, pytest.mark.quick]


def changes(a, b):
    """By kind, name and side, in microseconds."""
    table = marey.analyze.diff(a, b).filter(pl.col("change_ns") != 0)
    rows = table.select("kind", "name", "side", "a_ns", "b_ns").rows()
    return {(kind, name, side): (a / US, b / US) for kind, name, side, a, b in rows}


def stepping(durations, first=1):
    trace, start = Kineto(), 0
    for number, duration in enumerate(durations, first):
        trace.step(number, start, duration)
        trace.operator("aten::mm", start + 1, duration / 2)
        start += duration
    return trace


@pytest.fixture
def before():
    return training().write("a.json")


def test_more_steps_and_more_ranks_change_nothing(before):
    for rank in range(3):
        training(rank, steps=7).write(f"b/{rank}.json")
    assert changes(before, "b") == {}


def test_a_slower_kernel_shows_in_its_operator_and_module(before):
    after = training(kernel_us=300).write("b.json")
    assert changes(before, after) == {
        ("step", "device work", "device"): (510, 610),
        ("kernel", "gemm", "device"): (200, 300),
        ("operator", "aten::mm", "device"): (200, 300),
        ("module", "Linear_0", "device"): (200, 300),
    }
    rows = cli_json("diff", before, after)
    assert rows == marey.analyze.diff(marey.load(before), marey.load(after)).to_dicts()
    assert [row["name"] for row in rows[:3]] == ["elapsed", "device work", "gemm"]
    assert cli("diff", before, after, "--csv").stdout.splitlines()[3] == (
        "kernel,gemm,device,1.0,1.0,200000,300000,100000,0.5"
    )
    assert cli("diff", before, after).stdout.splitlines()[3].split()[-3:] == ["+100", "us", "+50.0"]


def test_what_is_new_or_gone_has_a_count_of_zero_on_one_side(before):
    trace = training()
    trace.operator("aten::item", 2200, 80)
    after = trace.write("b.json")
    columns = ("a_count", "b_count", "change_ns", "change")
    for pair, expected in (
        ((before, after), (0, 0.25, 20 * US, None)),
        ((after, before), (0.25, 0, -20 * US, -1)),
    ):
        table = marey.analyze.diff(*pair).filter(name="aten::item")
        assert table.select(columns).rows() == [expected]


def test_the_start_up_and_the_stub_after_the_last_step_are_left_out():
    a = stepping([90_000, 1000, 1000, 1000, 10], first=0).write("a.json")
    assert changes(a, stepping([1000, 1000]).write("b.json")) == {}


def test_addresses_and_line_numbers_in_names_are_no_change():
    for address in ("7f01", "7f02"):
        trace = stepping([100, 100])
        trace.add("python_function", f"<built-in method cat of type object at 0x{address}>", 60, 9)
        trace.add("python_function", f"train.py({address[-1]}): main", 70, 9)
        trace.write(f"{address}.json")
    assert changes("7f01.json", "7f02.json") == {}


@pytest.mark.parametrize(
    ("after", "limit", "status"),
    [
        ({}, "0%", 0),
        ({"step_us": 900}, "5%", 0),
        ({"step_us": 1050}, "5%", 0),
        ({"step_us": 1051}, "5%", 3),
        ({"step_us": 1051}, "5.5%", 0),
        ({"kernel_us": 300}, "5%", 3),
    ],
)
def test_the_gate_fails_if_a_step_or_its_device_work_grew_too_much(after, limit, status, before):
    path = training(**after).write("b.json")
    result = cli("diff", before, path, "--fail-over", limit, "--json", "--limit", 1, status=status)
    assert len(json.loads(result.stdout)) == 1
    [verdict] = result.stderr.splitlines()
    assert f"B is {'' if status else 'not '}more than {limit} slower than A: elapsed" in verdict


def test_one_slow_step_does_not_fail_the_gate():
    a, b = stepping([100] * 5).write("a.json"), stepping([100, 100, 900, 100, 100]).write("b.json")
    cli("diff", a, b, "--fail-over", "1%")
    assert changes(a, b) == {("operator", "aten::mm", "host"): (50, 130)}


def test_traces_without_steps_count_as_one_step(before):
    for duration in (100, 200):
        trace = Kineto()
        trace.add("user_annotation", "load", 0, duration)
        trace.write(f"{duration}.json")
    assert changes("100.json", "200.json")["span", "load", "host"] == (100, 200)
    result = cli("diff", "100.json", "200.json", "--fail-over", "50%", status=3)
    assert "neither trace has steps" in result.stderr
    assert "only B has steps" in refusal("diff", "100.json", before, status=1)


def test_what_one_side_did_not_record_is_no_change(before):
    result = cli(
        "diff", stepping([1000] * 3).write("b.json"), before, "--json", "--fail-over", "1%"
    )
    rows = json.loads(result.stdout)
    assert not any(row["side"] == "device" or row["kind"] == "module" for row in rows)
    assert "only B has device work" in result.stderr and "only B has module" in result.stderr


def test_the_gate_does_not_pass_a_job_with_an_unreadable_rank(before):
    training(0).write("b/0.json")
    Path("b/1.json.gz").write_bytes(b"\x1f\x8b" + bytes(30))
    assert "B: file_unreadable" in cli("diff", before, "b").stderr
    assert "cannot judge" in cli("diff", before, "b", "--fail-over", "5%", status=1).stderr


@pytest.mark.parametrize("limit", ["0.05", "-5%", "nan%", "%", "", "five"])
def test_a_limit_that_is_no_percentage_is_wrong_usage(limit, before):
    assert "such as 5%" in refusal("diff", before, before, f"--fail-over={limit}", status=2)


def test_bad_input_is_not_mistaken_for_a_regression(before):
    assert "b.json" in refusal("diff", before, "b.json", "--fail-over", "5%", status=1)
