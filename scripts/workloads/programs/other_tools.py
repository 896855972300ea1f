"""Runs one function under pdb, cProfile and torch.profiler, and prints what each of them saw."""

import cProfile
import io
import pdb
import pstats
import sys

import torch

import marey


def square(size: int) -> float:
    with marey.span("square"):
        ones = torch.ones(size, size)
        return float(torch.mm(ones, ones).sum())


commands = io.StringIO("next\nnext\np ones.shape\ncontinue\n")
pdb.Pdb(stdin=commands, stdout=sys.stdout, nosigint=True, readrc=False).runcall(square, 3)

with cProfile.Profile() as functions:
    square(4)
print("cProfile", pstats.Stats(functions).get_stats_profile().func_profiles["square"].ncalls)

with torch.profiler.profile() as operators:
    square(5)
print("torch.profiler", [each.count for each in operators.key_averages() if each.key == "aten::mm"])
