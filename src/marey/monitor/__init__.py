"""The flight recorder: its triggers and its dumps."""
