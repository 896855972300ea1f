"""Hooks into the interpreter, and the means to undo them."""
