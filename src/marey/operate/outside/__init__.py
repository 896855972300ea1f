"""Reads the stacks of processes that were not prepared, from outside, with py-spy."""
