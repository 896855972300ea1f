"""The layout of docs/architecture.md, checked on every import statement, lazy ones too."""

import ast
import re
import sys
import tomllib

import pytest
from support import REPOSITORY

PACKAGE = REPOSITORY / "src" / "marey"
FACES = "the faces"
ORDER = ["cli", FACES, "report", "analysis", "trace", "control", "sources", "capture"]
IN_THE_USERS_PROCESS = ORDER[ORDER.index("control") :]
NATIVE = {path.stem for path in PACKAGE.glob("*.pyi")}
FOUND_AT_RUN_TIME = {"torch"}


def layer_of(name):
    """Of a name in the package. None is the native code, which is below all."""
    if name in NATIVE or name == "__version__":
        return None
    return "cli" if name == "__main__" else name if name in ORDER else FACES


def imports_of(layer):
    """Pairs of a place and the parts of the name that it imports."""
    found = []
    for path in sorted(PACKAGE.rglob("*.py")):
        inner = path.relative_to(PACKAGE)
        if layer_of(inner.parts[0].removesuffix(".py")) != layer:
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Import():
                    names = [each.name for each in node.names]
                case ast.ImportFrom():
                    assert node.level == 0, f"{inner} has a relative import"
                    names = [f"{node.module}.{each.name}" for each in node.names]
                case _:
                    continue
            found += [(f"{inner}:{node.lineno}", name.split(".")) for name in names]
    assert found
    return found


def outside_packages(layer):
    names = {(place, parts[0]) for place, parts in imports_of(layer)}
    return {each for each in names if each[1] not in {"marey", *sys.stdlib_module_names}}


def test_the_order_is_the_documented_one():
    page = (REPOSITORY / "docs" / "architecture.md").read_text().partition("| In `native/`")[0]
    assert re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE) == [*ORDER[:1], *ORDER[2:]]


@pytest.mark.parametrize("layer", ORDER)
def test_imports_point_down(layer):
    above = ORDER[: ORDER.index(layer)]
    upward = [
        f"{place} imports {'.'.join(parts)}"
        for place, parts in imports_of(layer)
        if parts[0] == "marey" and layer_of([*parts, "__init__"][1]) in above
    ]
    assert upward == []


@pytest.mark.parametrize("layer", IN_THE_USERS_PROCESS)
def test_what_runs_in_the_users_process_needs_only_the_standard_library(layer):
    assert outside_packages(layer) == set()


def test_the_dependencies_are_those_that_are_imported():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["cluster"]]
    imported = {name for layer in ORDER for _, name in outside_packages(layer)}
    assert imported - FOUND_AT_RUN_TIME == {re.split(r"\W", each)[0] for each in declared}
