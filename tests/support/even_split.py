"""Gives five kinds of call the same work, about 2 us each, for the seconds in argv[1].

Each kind's work is on a line of its own, which ends with the kind's name.
"""

import sys
import time

WORK = range(130)
KINDS = ("function", "generator", "coroutine", "comprehension", "C call")


def plain():
    return sum(WORK)  # function


def generate():
    while True:
        yield sum(WORK)  # generator


async def compute():
    return sum(WORK)  # coroutine


async def take_turns(seconds):
    generator, end = generate(), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for _ in range(100):
            plain()
            next(generator)
            await compute()
            [sum(WORK) for _ in "x"]  # comprehension
            sum(WORK)  # C call


def kind_of_lines():
    with open(__file__) as file:
        ends = {number: line.rstrip().rpartition("# ")[2] for number, line in enumerate(file, 1)}
    return {number: end for number, end in ends.items() if end in KINDS}


if __name__ == "__main__":
    for _ in take_turns(float(sys.argv[1])).__await__():
        pass
