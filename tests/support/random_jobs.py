"""Seeded jobs with nesting, recursion, start-up skew and several ranks."""

import json
import os
import random
import sys

from support import run, write_script
from support.ranks import Job

OPERATORS = ("aten::sum", "aten::mul", "aten::cat")
SPANS = ("load", "walk", "emit")


def _calls(chance, names, depth=0):
    """A list of (name, calls inside). With so few names, most end up inside themselves."""
    count = chance.randint(0, 2 if depth < 4 else 0) + (depth == 0)
    return [(chance.choice(names), _calls(chance, names, depth + 1)) for _ in range(count)]


def _simulate(job, chance, rank, category, calls):
    for name, inside in calls:
        start = job.now[rank]
        job.now[rank] += chance.randint(1, 9)
        _simulate(job, chance, rank, category, inside)
        length, job.now[rank] = job.now[rank] + chance.randint(1, 9) - start, start
        job.work(rank, category, name, length)


def foreign_job(seed):
    """Writes Kineto traces, whose hosts' clocks differ. Returns the folder and the late rank."""
    chance = random.Random(seed)
    size = chance.randint(2, 5)
    job, late = Job(size), chance.choice([None, chance.randrange(size)])
    for step in job.steps(chance.randint(8, 14)):
        for rank in range(size):
            if step == 0:
                job.work(rank, "user_annotation", "start up", chance.randrange(1, 900_000))
            _simulate(job, chance, rank, "cpu_op", _calls(chance, OPERATORS))
            _simulate(job, chance, rank, "user_annotation", _calls(chance, SPANS))
        if late is not None:
            job.work(late, "user_annotation", "planted", 8000)
        job.meet()
    job.write(ahead_us=[chance.randrange(-900_000, 900_000) for _ in range(size)])
    return "job", late


_PROGRAM = """
    import json, os, sys, time, marey

    def call(calls):
        for name, inside in calls:
            with marey.span(name):
                call(inside)

    def rank(number, plan):
        os.environ.update(RANK=str(number))
        capture = marey.profile(f"job/{number}.marey", ring=plan["ring"])
        with capture, marey.span("walk"):
            time.sleep(plan["start_up"])
            for calls, pause in zip(plan["steps"], plan["pauses"]):
                for _ in range(plan["repeats"]):
                    call(calls)
                if pause:
                    with marey.span("load"):
                        capture.pause()
                        time.sleep(pause)
                        capture.resume()
                marey.step()
            call(calls)

    for number, plan in enumerate(json.load(open(sys.argv[1]))):
        if os.fork() == 0:
            rank(number, plan)
            os._exit(0)
        assert os.wait()[1] == 0
"""


def recorded_job(seed):
    """Records real processes that pause, and of which the first wraps its ring.

    Returns the folder and the number of steps.
    """
    chance = random.Random(seed)
    steps = chance.randint(60, 90)
    plans = [
        {
            "ring": "128KB" if rank == 0 or chance.random() < 0.5 else None,
            "start_up": chance.random() / 20,
            "repeats": 30,
            "steps": [_calls(chance, SPANS) for _ in range(steps)],
            "pauses": [chance.choice([0, 0, chance.random() / 200]) for _ in range(steps)],
        }
        for rank in range(chance.randint(1, 3))
    ]
    os.mkdir("job")
    with open("plans.json", "w") as file:
        json.dump(plans, file)
    run(sys.executable, write_script(_PROGRAM), "plans.json")
    return "job", steps
