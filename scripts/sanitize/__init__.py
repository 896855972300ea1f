"""The native code under sanitizers. docs/reliability.md says what runs under which."""
