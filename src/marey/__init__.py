"""A tracing profiler for Python programs that is cheap and safe enough to leave on."""

from marey._native import __version__, counter, mark, span, step

TYPE_CHECKING = False  # Importing `typing` would cost more than the rest of `import marey`.
if TYPE_CHECKING:
    from marey import analyze, captures, knobs
    from marey._listen import dump, listen
    from marey._observe import observe
    from marey._profile import Capture, profile
    from marey._trace import Trace, load
    from marey.capture.schedule import schedule
    from marey.trace.errors import TraceError

__all__ = [
    "Capture",
    "Trace",
    "TraceError",
    "__version__",
    "analyze",
    "captures",
    "counter",
    "dump",
    "knobs",
    "listen",
    "load",
    "mark",
    "observe",
    "profile",
    "schedule",
    "span",
    "step",
]

_LAZY_NAMES = {
    "Capture": "marey._profile",
    "profile": "marey._profile",
    "dump": "marey._listen",
    "listen": "marey._listen",
    "observe": "marey._observe",
    "schedule": "marey.capture.schedule",
    "Trace": "marey._trace",
    "load": "marey._trace",
    "TraceError": "marey.trace.errors",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("analyze", "captures", "knobs", "torch_profiler"):
            return __import__(f"marey.{name}", fromlist=["__name__"])
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module 'marey' has no attribute {name!r}")
        # Twice, since waiting for another thread's import gives half a module if that one fails.
        __import__(_LAZY_NAMES[name])
        value = globals()[name] = getattr(__import__(_LAZY_NAMES[name], fromlist=[name]), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
