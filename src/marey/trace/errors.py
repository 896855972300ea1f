class TraceError(ValueError):
    """A file cannot be read as a trace, or a trace cannot be written as asked."""
