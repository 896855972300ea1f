"""Starts recording in a Python that has no marey installed, then runs the real sitecustomize.

Any Python that the program starts imports this, so it keeps to syntax that all of them accept.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _import_marey_from_here():  # type: () -> None
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location("marey", os.path.join(os.path.dirname(_HERE), "__init__.py"))
    assert spec and spec.loader
    sys.modules["marey"] = module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules["marey"])
    except BaseException:
        del sys.modules["marey"]
        raise


def _leave_word(error):  # type: (Exception) -> None
    import json

    reason = (
        "%s (Python %s) could not load marey: %s. Install marey into that Python."  # noqa: UP031
        % (sys.executable, sys.version.split()[0], error)
    )
    for capture in json.loads(os.environ["MAREY_CAPTURES"]):
        name = "-".join([os.uname()[1], str(os.getpid())]) + ".skipped"
        with open(os.path.join(capture["folder"], name), "w") as file:
            file.write(reason)


def _start():  # type: () -> None
    try:
        if "marey" not in sys.modules:
            _import_marey_from_here()
        __import__("marey._startup")
    except Exception as error:
        try:  # noqa: SIM105
            _leave_word(error)
        except Exception:
            pass


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if "MAREY_CAPTURES" in os.environ:
    _start()

# Python expects the ImportError if there is no other sitecustomize. Python 2 clears the globals
# of a module that nothing refers to.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
