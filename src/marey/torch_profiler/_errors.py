class UsageError(ValueError, RuntimeError, AssertionError):
    """Code that was written for torch.profiler may catch any of the three."""
