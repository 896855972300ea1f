"""The table of events, and its readers and writers, which stream batches of columns."""
