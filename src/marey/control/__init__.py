"""Profiling a running job: requests from outside, and the flight recorder's dumps."""
