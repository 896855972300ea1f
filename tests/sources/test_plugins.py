import shutil
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
from support import health_counts, only, rows, run, run_marey, run_python, write_script
from support.processes import OUTPUT, record, record_itself

import marey

MODULE = """
    import os, signal, sys

    calls = []

    class Queue:
        def why_unavailable(self):
            calls.append("why_unavailable")
            return os.environ.get("QUEUE_MISSING")

        def prepare(self):
            calls.append("prepare")

        def start(self, sink):
            global latest
            calls.append("start")
            latest, self.started = sink, sink.now()
            sink.add_metadata("queue_version", "1.2")

        def stop(self, sink):
            calls.append("stop")
            if "QUEUE_INTERRUPTED" in os.environ:
                signal.raise_signal(signal.SIGINT)
            sink.record("drain", self.started, sink.now(), depth=7)

    class Broken:
        def __getattr__(self, method):
            if method != os.environ.get("BROKEN_METHOD"):
                raise AttributeError(method)
            return lambda *sink: 1 / 0

    def put(name):
        latest.record(name, latest.now(), latest.now())

    def write_names(trace, file):
        file.write("\\n".join(trace.events["name"]).encode())

    def write_aloud(trace, file):
        print(trace.summary()["top"][0]["name"], os.environ["GREETING"])

    def write_half(trace, file):
        file.write(b"half")
        raise KeyError("no such column")
"""
ENTRY_POINTS = """
    [marey.sources]
    queue = tiny_plugin:Queue
    broken = tiny_plugin:Broken
    gc = tiny_plugin:Queue

    [marey.exporters]
    names = tiny_plugin:write_names
    aloud = tiny_plugin:write_aloud
    half = tiny_plugin:write_half
    absent = no_such_module:write
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    info = "tiny_plugin-1.0.dist-info"
    files = {
        "tiny_plugin.py": MODULE,
        f"{info}/entry_points.txt": ENTRY_POINTS,
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: tiny-plugin\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    wheel = folder / "tiny_plugin-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, textwrap.dedent(text))
    run(sys.executable, "-m", "pip", "install", "--no-index", "--target", folder / "site", wheel)
    return folder / "site"


@pytest.fixture(autouse=True)
def on_path(installed, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed))


def profile_program(body="pass", options="", **keywords):
    source = f"""
        import marey, tiny_plugin
        with marey.profile("out.marey", python="off", {options}) as capture:
            marey.mark("ran")
            {body}
    """
    return record_itself(source, **keywords)


def test_a_source_is_on_by_default_under_marey_run_and_in_children():
    trace = record("import subprocess, sys; subprocess.run([sys.executable, '-c', ''])")
    drains = rows(trace, "drain", category="user_annotation", finished=True)
    assert [row["args"] for row in drains] == [{"depth": 7}] * 2
    assert len({row["pid"] for row in drains}) == 2
    assert (trace.metadata["queue_version"], health_counts(trace)) == ("1.2", {})


def test_a_source_is_called_in_order_and_writes_to_its_own_capture_alone():
    trace = record_itself("""
        import threading, marey, tiny_plugin
        with marey.profile("other.marey", sources=["gc"]), marey.profile("out.marey"):
            thread = threading.Thread(target=tiny_plugin.put, args=["item"])
            thread.start()
            thread.join()
            tiny_plugin.latest.report("queue_overflow", "The queue was full.", 3)
        tiny_plugin.put("too late")
        assert tiny_plugin.calls == ["why_unavailable", "prepare", "start", "stop"]
    """)
    assert {row["name"] for row in rows(trace, category="user_annotation")} == {"item", "drain"}
    assert health_counts(trace) == {"queue_overflow": 3}
    other = marey.load("other.marey")
    assert (rows(other, category="user_annotation"), health_counts(other)) == ([], {})


def test_a_source_writes_counters_to_its_own_capture_alone():
    trace = record_itself("""
        import marey, tiny_plugin
        with marey.profile("other.marey", sources=["gc"]), marey.profile("out.marey") as capture:
            tiny_plugin.latest.counter("depth", 7)
            capture.pause("queue")
            tiny_plugin.latest.counter("depth", 8)
            capture.resume("queue")
            tiny_plugin.latest.counter("depth", 0.5)
        tiny_plugin.latest.counter("depth", 9)
    """)
    assert [row["args"]["value"] for row in rows(trace, "depth", category="counter")] == [7, 0.5]
    assert rows(marey.load("other.marey"), "depth") == []


def test_a_forked_child_gets_a_source_of_its_own():
    trace = profile_program("import os; os.wait() if os.fork() else os._exit(0)")
    assert len({row["pid"] for row in rows(trace, "drain")}) == len(rows(trace, "drain")) == 2


@pytest.mark.parametrize(
    ("paused", "is_recorded"), [("'queue'", False), ("", False), ("'broken'", True)]
)
def test_a_source_pauses_by_its_name(paused, is_recorded):
    body = f"capture.pause({paused}); tiny_plugin.put('a'); capture.resume(); tiny_plugin.put('b')"
    trace = profile_program(body)
    assert (len(rows(trace, "a")), len(rows(trace, "b"))) == (is_recorded, 1)


def test_a_source_follows_the_schedule():
    body = "[(tiny_plugin.put(f'item {step}'), marey.step()) for step in range(3)]"
    trace = profile_program(body, "schedule=lambda step: step == 1")
    assert [name for name in trace.events["name"] if name.startswith("item")] == ["item 1"]


@pytest.mark.parametrize(
    ("options", "env", "health"),
    [
        ("", {"MAREY_DISABLE": "queue"}, {"disabled": 1}),
        ("", {"QUEUE_MISSING": "Install a queue."}, {}),
        ("sources=['queue']", {"QUEUE_MISSING": "Install a queue."}, {"source_unavailable": 1}),
    ],
)
def test_a_disabled_or_unavailable_source_never_starts(options, env, health):
    trace = profile_program("assert 'start' not in tiny_plugin.calls", options, env=env)
    assert (rows(trace, "drain"), health_counts(trace)) == ([], health)


@pytest.mark.parametrize("method", ["why_unavailable", "prepare", "start", "stop"])
def test_a_source_that_raises_harms_neither_the_program_nor_other_sources(method):
    trace = profile_program(env={"BROKEN_METHOD": method})
    assert only(trace, "ran") and only(trace, "drain")
    [entry] = trace.health
    assert entry["code"] == "source_failed"
    assert "broken source failed: ZeroDivisionError" in entry["message"]


def test_a_stop_that_is_interrupted_says_which_source_may_lack_events():
    body = "tiny_plugin.signal.signal(2, lambda *_: tiny_plugin.sys.exit(0))"
    [entry] = profile_program(body, 'sources=["queue"]', env={"QUEUE_INTERRUPTED": "1"}).health
    assert entry["code"] == "source_failed" and "the queue source may lack" in entry["message"]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("tiny_plugin.py", "import no_such_module"),
        ("tiny_plugin.py", "raise SystemExit('needs a licence')"),
        ("tiny_plugin-1.0.dist-info/entry_points.txt", "[marey.sources]\nno equals sign\n"),
    ],
    ids=["import error", "exit", "damaged entry points"],
)
def test_a_broken_package_does_not_stop_the_program(installed, path, text):
    Path(shutil.copytree(installed, "site"), path).write_text(text)
    source = "import marey\nwith marey.profile('out.marey'): marey.mark('ran')"
    result = run_python(source, env={"PYTHONPATH": "site"})
    assert only(marey.load(OUTPUT), "ran")
    assert "Warning" in result.stderr


def test_an_unknown_source_is_refused_with_the_plug_ins_among_the_choices():
    result = run_marey("run", "--sources", "qeue", write_script(""), status=2)
    assert "queue" in result.stderr


def test_an_exporter_is_chosen_by_its_suffix_and_does_not_overwrite():
    profile_program(options="sources=[]")
    run_marey("export", OUTPUT, "-o", "cli.names")
    assert "exists" in run_marey("export", OUTPUT, "-o", "cli.names", status=1).stderr
    run_python("import marey; marey.load('out.marey').export('code.names')")
    assert Path("cli.names").read_text() == Path("code.names").read_text() == "ran"


def test_an_exporter_leaves_polars_out_of_the_program_and_shares_its_output_and_environment():
    profile_program(options="sources=[]")
    result = run_python("""
        import os, sys, marey
        trace = marey.load("out.marey")
        trace.export("out.names")
        os.environ["GREETING"] = "hello"
        trace.export("out.aloud")
        try:
            trace.export("out.half")
        except marey.TraceError as error:
            print(error)
        assert "polars" not in sys.modules
    """)
    assert result.stdout.splitlines() == [
        "ran hello",
        "the plug-in tiny_plugin:write_half failed: KeyError: 'no such column'",
    ]
    assert (Path("out.names").read_text(), Path("out.half").exists()) == ("ran", False)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [("half", "no such column"), ("absent", "no_such_module"), ("unknown", ".names")],
)
def test_a_failed_export_gives_one_message_and_leaves_no_file(suffix, message):
    profile_program()
    result = run_marey("export", OUTPUT, "-o", f"exported/out.{suffix}", status=None)
    assert result.returncode in (1, 2)
    assert message in result.stderr and "Traceback" not in result.stderr
    assert list(Path().glob("exported/*")) == []
