"""Coverage-guided fuzzing of marey's parsers. See docs/releasing.md."""
