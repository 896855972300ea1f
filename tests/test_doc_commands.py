"""The docs' commands. Those of the README are run, and the rest must parse."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from support import MAREY, REPOSITORY, run_marey, write_script
from support.listening import STEPPING, running
from support.processes import hear, started
from support.ranks import Job

from marey.cli import _app

README = REPOSITORY / "README.md"

TRAINING = """
    import marey

    for _ in range(5):
        with marey.span("work"):
            sum(range(10_000))
        marey.step()
"""


def commands(page):
    """The words after each `marey` that is a command, also behind a launcher such as srun."""
    for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        for line in block.replace("[OPTIONS]", "").splitlines():
            words = shlex.split(re.sub(r"\$\(.*?\)|\$!", "4242", line), comments=True)
            if "marey" in words:
                yield words[words.index("marey") + 1 :]


@pytest.mark.parametrize(
    "words",
    [words for page in sorted(REPOSITORY.glob("docs/*.md")) for words in commands(page)],
    ids=" ".join,
)
def test_each_command_of_the_manual_parses(words):
    name, *arguments = words
    typer.main.get_command(_app).commands[name].make_context(name, arguments)


def test_each_command_of_the_readme_works():
    write_script(TRAINING, "train.py")
    ranks = Job(2)
    for _ in ranks.steps(5):
        ranks.meet()
    ranks.write()
    Path("job").rename("traces")
    run_marey("export", "traces", "-o", "before.json.gz")
    shutil.copy("before.json.gz", "after.json.gz")

    for name, *arguments in commands(README):
        if name == "view":
            with started(MAREY, name, *arguments) as server:
                assert hear(server).startswith("http://127.0.0.1:")
        elif name == "attach":
            with running(STEPPING) as job:
                run_marey(name, job.pid, *arguments[1:])
        else:
            run_marey(name, *arguments)
    assert Path("report.html").exists() and Path("trace.json").exists()
    assert list(Path().glob("attach-*.marey"))
