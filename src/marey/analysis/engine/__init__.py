"""Reduces each rank on its own, and the column algebra that analyses are written in."""
