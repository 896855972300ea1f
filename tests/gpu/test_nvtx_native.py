"""NVTX from a C library that is built on NVIDIA's headers."""

import collections
import sys
import textwrap

import polars as pl
import pytest
from support import health_counts, only, rows, run, run_marey, run_python, write_script
from support.native_build import STAND_INS, build_library, compiler_for
from support.processes import OUTPUT, record, record_itself

import marey

pytestmark = pytest.mark.one_python

SOURCES = STAND_INS / "nvtx"
VARIABLE = "NVTX_INJECTION64_PATH"
RANGE, MARK = "user_annotation", "cpu_instant_event"


@pytest.fixture(autouse=True)
def no_other_tool(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


def client_library():
    return build_library("libclient.so", [SOURCES / "client.c"], kits=["nvtx"], flags=["-ldl"])


def with_client(source):
    prelude = f"""
        import ctypes, marey, os, threading, time
        client = ctypes.CDLL({str(client_library())!r})
        client.start.restype = client.count_rounds.restype = ctypes.c_uint64
        client.end.argtypes = [ctypes.c_uint64]
    """
    return textwrap.dedent(prelude) + textwrap.dedent(source)


def annotations(trace):
    return rows(trace, category=RANGE) + rows(trace, category=MARK)


def test_every_kind_of_string_reaches_every_call():
    trace = record(with_client("client.use_every_kind_of_string()"))
    found = collections.Counter(
        (row["name"], row["args"].get("domain"), row["category"]) for row in annotations(trace)
    )
    names_by_domain = {
        None: ["plain", "plain wide é", "ascii", "wide 😀", "registered", "registered wide €"],
        "narrow": ["ascii", "registered"],
        "wide 域": ["wide 😀", "registered wide €"],
    }
    assert found == {
        (name, domain, category): count
        for domain, names in names_by_domain.items()
        for name in names
        for category, count in ((RANGE, 2), (MARK, 1))
    }
    assert health_counts(trace) == {}


def test_every_kind_of_payload_keeps_its_value():
    trace = record(with_client("client.use_every_kind_of_payload()"))
    payloads = {row["name"]: row["args"].get("payload") for row in annotations(trace)}
    assert float(payloads.pop("infinite")) == float("inf")
    assert payloads == {
        "uint64": pytest.approx(2**64 - 1, rel=1e-15),  # Whole numbers are signed in a recording.
        "int64": -(2**63),
        "double": 0.1,
        "uint32": 4_000_000_000,
        "int32": -7,
        "float": 1.5,
        "none": None,
        "of a later version": None,
    }


def test_missing_and_malformed_names_do_no_harm():
    trace = record(
        with_client(r"""
            client.push(b"around")
            client.use_no_names()
            client.mark(b"bad \xff bytes")
            client.mark_wide((ctypes.c_int32 * 5)(ord("w"), 0xD800, 0x110000, -1, 0))
            client.mark(b"x" * 1_000_000)
            client.mark_wide("\U0001f600" * 1_000_000)
            client.pop()
        """)
    )
    marks = [row for row in rows(trace, category=MARK) if row["name"][:1] in ("b", "w", "x", "😀")]
    assert [row["name"][:4] for row in marks] == ["bad ", "w\ufffd\ufffd\ufffd", "xxxx", "😀" * 4]
    assert marks[0]["name"] == "bad \ufffd bytes"
    assert {row["parent_id"] for row in marks} == {only(trace, "around")["id"]}
    assert health_counts(trace).keys() <= {"values_shortened"}
    trace.export("trace.json")


def test_pushes_and_pops_return_their_depth_and_a_spare_pop_ends_nothing():
    trace = record(
        with_client("""
            with marey.span("span"):
                assert client.pop() < 0
                depths = [client.push(b"a"), client.push_wide("b"), client.pop(), client.pop()]
                assert depths == [0, 1, 1, 0], depths
                assert client.pop() < 0
                client.push(b"main's")
                thread = threading.Thread(target=client.pop)
                thread.start()
                thread.join()
                client.mark(b"mark")
                client.pop()
        """)
    )
    assert only(trace, "mark")["parent_id"] == only(trace, "main's")["id"]
    assert only(trace, "main's")["parent_id"] == only(trace, "span")["id"]
    assert health_counts(trace) == {}


def test_ranges_nest_as_deep_as_the_program_likes():
    trace = record(
        with_client("""
            client.push(b"outermost")
            for _ in range(1000):
                client.push(b"deep")
            for _ in range(1000):
                client.pop()
            client.mark(b"mark")
            client.pop()
        """)
    )
    assert len(rows(trace, "deep", finished=True)) == 1000
    assert only(trace, "mark")["parent_id"] == only(trace, "outermost")["id"]


def test_a_bogus_or_spent_range_id_ends_nothing():
    trace = record(
        with_client("""
            spent = client.start(b"spent")
            client.end(spent)
            live = client.start(b"live")
            assert 0 != live != spent
            with marey.span("span"):
                client.push(b"pushed")
                for bogus in {spent, *range(100), *range(live + 1, live + 100), 2**63, 2**64 - 1}:
                    if bogus != live:
                        client.end(bogus)
                client.mark(b"mark")
                client.pop()
            client.end(live)
        """)
    )
    mark_ns = only(trace, "mark")["start_ns"]
    ends_ns = {row["name"]: row["start_ns"] + row["duration_ns"] for row in annotations(trace)}
    assert ends_ns["spent"] < mark_ns <= ends_ns["pushed"] <= ends_ns["span"] <= ends_ns["live"]
    assert health_counts(trace) == {}


def test_libraries_share_a_threads_stack():
    trace = record(
        with_client("""
            import nvtx

            client.push(b"from C")
            nvtx.push_range("from Python")
            client.pop()
            nvtx.mark("mark")
            nvtx.pop_range()
        """)
    )
    outer = only(trace, "from C")["id"]
    assert [only(trace, name)["parent_id"] for name in ("from Python", "mark")] == [outer, outer]
    assert health_counts(trace) == {}


def test_many_threads_that_python_never_saw_lose_nothing():
    trace = record(with_client("client.run_threads(32, 500)"))
    events = trace.events.filter(category=RANGE)
    counts = events.group_by("tid", "name").len()
    assert (counts.height, set(counts["len"])) == (32 * 3, {500})
    parents = events.select("tid", parent_id="id", parent="name")
    pairs = events.filter(name="inner").join(parents, ["tid", "parent_id"])
    assert pairs["parent"].to_list() == ["outer"] * 32 * 500
    assert health_counts(trace) == {}


def test_captures_and_forks_come_and_go_while_another_thread_calls():
    run_python(
        with_client("""
            with marey.profile("first.marey", ring="1MB"):
                client.mark(b"attach")
            client.keep_calling()
            for number in range(10):
                with marey.profile(f"{number}.marey", ring="1MB", python="off"):
                    if (child := os.fork()) == 0:
                        client.use_every_kind_of_string()
                        os._exit(0)
                    assert os.waitpid(child, 0)[1] == 0
                    goal = client.count_rounds() + 2
                    while client.count_rounds() < goal:
                        time.sleep(0)
        """)
    )
    for number in range(10):
        events = marey.load(f"{number}.marey").events.filter(category=RANGE)
        assert {"outer", "inner", "started", "registered"} <= set(events["name"])
        assert events.filter(~pl.col("finished")).height <= 2


@pytest.mark.parametrize("is_under_marey_run", [False, True])
def test_calls_during_and_after_pythons_exit_do_no_harm(is_under_marey_run):
    source = with_client("""
        import atexit

        atexit.register(client.use_every_kind_of_string)
        marey.profile("own.marey").start()
        client.push(b"open")
        client.call_at_exit()
    """)
    command = ["-m", "marey", "run", "-o", OUTPUT] if is_under_marey_run else []
    assert run(sys.executable, *command, write_script(source)).stdout == "goodbye\n"
    trace = marey.load("own.marey")
    assert not only(trace, "open")["finished"]
    assert health_counts(trace) == {"unfinished_events": 1}


def test_a_library_that_called_before_any_capture_stays_deaf_and_others_attach():
    trace = record_itself(
        with_client(f"""
            import nvtx

            client.mark(b"too early")
            with marey.profile({OUTPUT!r}):
                client.mark(b"deaf")
                nvtx.mark("heard")
        """)
    )
    assert [row["name"] for row in annotations(trace)] == ["heard"]


def test_a_child_without_python_runs_unharmed():
    library, source = client_library(), SOURCES / "program.c"
    run(*compiler_for(source), source, library, f"-Wl,-rpath,{library.parent}", "-o", "program")
    script = write_script(f"""
        import nvtx, os, subprocess

        assert os.path.exists(os.environ[{VARIABLE!r}])
        subprocess.run("./program", check=True)
        nvtx.mark("from Python")
    """)
    result = run_marey(
        "run", "-o", OUTPUT, "--", "sh", "-ec", './program; "$@"', "sh", sys.executable, script
    )
    assert result.stdout == "done\n" * 2
    trace = marey.load(OUTPUT)
    assert [row["name"] for row in annotations(trace)] == ["from Python"]
    assert health_counts(trace) == {}


@pytest.mark.parametrize("is_under_marey_run", [False, True])
def test_another_tools_variable_is_left_alone(is_under_marey_run):
    tool = str(build_library("libother.so", [SOURCES / "other_tool.c"], kits=["nvtx"]))
    source = with_client(f"""
        with marey.profile("own.marey"):
            client.mark(b"a mark")
        assert os.environ[{VARIABLE!r}] == {tool!r}
    """)
    command = ["-m", "marey", "run", "-o", OUTPUT] if is_under_marey_run else []
    result = run(sys.executable, *command, write_script(source), env={VARIABLE: tool})
    assert result.stdout == "the other tool saw a mark\n"
    trace = marey.load(OUTPUT if is_under_marey_run else "own.marey")
    assert annotations(trace) == []
    [entry] = [each for each in trace.health if each["code"] == "nvtx_unavailable"]
    assert VARIABLE in entry["message"]
