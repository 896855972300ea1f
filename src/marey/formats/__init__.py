"""Readers and writers, one module or folder for each format."""
