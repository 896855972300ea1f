"""Starts recording in a Python that has no marey installed, then runs the real sitecustomize.

Any Python that the program starts imports this, so it keeps to syntax that all of them accept.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _import_marey_from_here():  # type: () -> None
    sys.path.insert(0, os.path.dirname(os.path.dirname(_HERE)))
    try:
        __import__("marey")
    finally:
        del sys.path[0]


def _report_unrecorded(error):  # type: (Exception) -> None
    import json

    reason = (
        "%s (Python %s) could not load marey: %s. Install marey into that Python."  # noqa: UP031
        % (sys.executable, sys.version.split()[0], error)
    )
    for capture in json.loads(os.environ["MAREY_CAPTURES"]):
        path = os.path.join(capture["folder"], os.uname()[1].replace("/", "_") + ".processes")
        with open(path, "a") as roster:  # See storage/roster.py.
            roster.write("unrecorded\t%d\t%s\n" % (os.getpid(), " ".join(reason.split())))  # noqa: UP031


def _start():  # type: () -> None
    try:
        if "marey" not in sys.modules:
            _import_marey_from_here()
        __import__("marey._startup")
    except Exception as error:
        try:  # noqa: SIM105
            _report_unrecorded(error)
        except Exception:
            pass


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if os.environ.get("MAREY_CAPTURES"):
    _start()

# Python expects the ImportError if there is no other sitecustomize. Python 2 clears the globals
# of a module that nothing refers to.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
