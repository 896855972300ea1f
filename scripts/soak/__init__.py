"""Seeded faults in a busy program. docs/reliability.md says what is injected and checked."""
