"""Checks the marey that this Python has installed: its files, its start-up, and one whole job."""

import json
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]

_JOB = """
import multiprocessing, marey

def work(size):
    with marey.span("work", size=size):
        return sum(range(size))

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for _ in range(3):
            pool.map(work, [100_000] * 4)
            marey.step()
"""


def missing_files() -> list[str]:
    sources = (path for path in (REPOSITORY / "src").rglob("*") if path.is_file())
    wanted = {
        str(path.relative_to(REPOSITORY / "src")) for path in sources if path.suffix != ".pyc"
    }
    bridge = [path.name for path in (REPOSITORY / "native/record/torch").iterdir()]
    bridge += ["common/source_api.h", "common/format.h"]
    wanted |= {f"marey/bridge_source/{name}" for name in bridge}
    wanted.add("marey/libmarey_hooks.so")
    wanted.add(f"marey-{metadata.version('marey')}.dist-info/licenses/LICENSE")
    return sorted(wanted - set(map(str, metadata.files("marey") or ())))


def check(folder: Path) -> None:
    def run(program: str, *arguments: str) -> str:
        command = [Path(sys.executable).with_name(program), *arguments]
        return subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, check=True
        ).stdout.decode()

    assert not missing_files(), f"the package lacks {', '.join(missing_files())}"
    assert "marey" not in run("python", "-c", "import sys; print(*sys.modules)")
    (folder / "job.py").write_text(_JOB)
    run("marey", "run", "-o", "job.marey", "job.py")
    for name in ("job.json.gz", "job.parquet", "job.pftrace"):
        run("marey", "export", "job.marey", "-o", name)
    for name in ("job.marey", "job.json.gz", "job.parquet"):
        top = json.loads(run("marey", "summary", name, "--json"))["top"]
        assert [row["count"] for row in top if row["name"] == "work"] == [12], f"{name}: {top}"
    run("marey", "report", "job.marey", "-o", "job.html")
    assert "<script" in (folder / "job.html").read_text()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        check(Path(name))
