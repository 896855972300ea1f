"""Installs the last commit in each way that users can, each time into an empty environment."""

import argparse
import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
ROUTES = ("sdist", "wheel", "git")

_ENVIRONMENT = {
    key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "MAREY_"))
}


def _run(*command: object, cwd: Path | None = None) -> None:
    words = list(map(str, command))
    if subprocess.run(words, cwd=cwd, env=_ENVIRONMENT).returncode:
        sys.exit(f"This failed: {shlex.join(words)}")


def _new_environment(python: str, folder: Path) -> Path:
    _run(python, "-m", "venv", folder)
    return folder / "bin" / "python"


def _install(python: Path, *requirements: object) -> None:
    # From its cache, pip would take a wheel that it built before.
    _run(python, "-m", "pip", "install", "-q", "--no-cache-dir", "--no-compile", *requirements)


def _package(route: str, python: str, checkout: Path, folder: Path) -> object:
    if route == "git":
        return f"git+{checkout.as_uri()}"
    builder = _new_environment(python, folder / "builder")
    _install(builder, "build")
    # Without --sdist, it builds the wheel from the sdist.
    flags = ["--sdist"] if route == "sdist" else []
    _run(builder, "-m", "build", "--quiet", *flags, "--outdir", folder / "dist", checkout)
    [path] = (folder / "dist").glob("*.tar.gz" if route == "sdist" else "*.whl")
    return path


def _check(route: str, arguments: argparse.Namespace, folder: Path) -> None:
    checkout = folder / "checkout"
    _run("git", "clone", "--quiet", REPOSITORY, checkout)
    settings = tomllib.loads((checkout / "pyproject.toml").read_text())
    oldest = [each.replace(">=", "==") for each in settings["project"]["dependencies"]]
    pins = oldest if arguments.oldest else []
    python = _new_environment(arguments.python, folder / "environment")
    _install(python, _package(route, arguments.python, checkout, folder), *pins)
    _run(python, checkout / "scripts" / "check_install.py", cwd=folder)
    if arguments.test is not None:
        _install(python, *settings["dependency-groups"]["test"], *pins)
        _run(python, "-m", "pytest", "-m", "not torch", *shlex.split(arguments.test), cwd=checkout)
    print(f"{route}: works", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.check_packages", description=__doc__)
    parser.add_argument("routes", nargs="*", metavar="ROUTE", help=", ".join(ROUTES))
    parser.add_argument("--python", default=sys.executable, help="the Python to install for")
    parser.add_argument("--oldest", action="store_true", help="dependencies at their lower bounds")
    parser.add_argument(
        "--test", nargs="?", const="", metavar="ARGUMENTS", help="also run pytest, without torch"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work here, and leave it all")
    arguments = parser.parse_args()
    if unknown := set(arguments.routes) - set(ROUTES):
        parser.error(f"{unknown.pop()} is no route. Choose from: {', '.join(ROUTES)}.")
    kept = arguments.keep and contextlib.nullcontext(arguments.keep)
    with kept or tempfile.TemporaryDirectory(prefix="marey-packages-") as folder:
        for route in arguments.routes or ROUTES:
            _check(route, arguments, Path(folder, route).absolute())


if __name__ == "__main__":
    main()
