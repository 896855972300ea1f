"""Captures. Runs inside the program, so it imports only the standard library."""
