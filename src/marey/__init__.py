"""A tracing profiler for Python programs that is cheap and safe enough to leave on."""

from marey._native import __version__, counter, mark, span, step

TYPE_CHECKING = False  # Importing `typing` would cost more than the rest of `import marey`.
if TYPE_CHECKING:
    from marey._profile import Capture, profile
    from marey._trace import Trace, load
    from marey.trace.errors import TraceError

__all__ = [
    "Capture",
    "Trace",
    "TraceError",
    "__version__",
    "counter",
    "load",
    "mark",
    "profile",
    "span",
    "step",
]

_LAZY_NAMES = {
    "Capture": "marey._profile",
    "profile": "marey._profile",
    "Trace": "marey._trace",
    "load": "marey._trace",
    "TraceError": "marey.trace.errors",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module 'marey' has no attribute {name!r}")
        value = globals()[name] = getattr(__import__(_LAZY_NAMES[name], fromlist=[name]), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
