"""Requests in Kineto's terms: its configs, dynolog and SIGUSR2."""
