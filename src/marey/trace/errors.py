class TraceError(ValueError):
    """A file cannot be read as a trace, or a trace cannot be written as asked."""


class NotATraceError(TraceError):
    """A whole file of some other kind, which in a folder of traces is simply passed over."""


class NoDataError(TraceError):
    """The trace lacks what this question needs. The message says what, and how to record it."""
