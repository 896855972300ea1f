"""`marey attach` to several processes: ranks, their launcher and their workers."""

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import health_counts, rows, write_script
from support.listening import (
    DRIVEN,
    LISTEN,
    attach,
    attaching,
    program,
    read_until,
    running,
    statuses,
)
from support.processes import (
    OUTPUT,
    TORCHRUN_ON_LOOPBACK,
    finish,
    has_ended,
    hear,
    numbers_in,
    process_files,
    say,
    started,
    wait_until,
)

import marey
from marey.operate import attachment, targets

LAUNCHER = """
    import subprocess
    if len(sys.argv) == 1:
        command = [sys.executable, "-u", __file__, "worker"]
        ranks = [subprocess.Popen(command, env={**os.environ, "RANK": rank}) for rank in "01"]
        print("ready")
        ranks[0].wait()
    else:
        for number in itertools.count():
            take_step(number)
            time.sleep(0.002)
"""


def wait_for_steps(count):
    """Until that many processes have taken one."""
    wait_until(lambda: sum(bool(status["step"]) for status in statuses().values()) == count)


def steps_by_rank(trace, name):
    events = trace.events.filter(name=name).drop_nulls("step")
    return {rank: sorted(set(part["step"])) for (rank,), part in events.group_by("rank")}


@pytest.mark.parametrize("env", [{}, {"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}], ids=str)
def test_a_launchers_pid_stands_for_its_ranks(env):
    with running(LAUNCHER, env=LISTEN | env) as launcher:
        wait_for_steps(2)
        said = attach(launcher.pid, "--duration", "20ms")
        assert re.findall(r"process \d+ \(rank (\d)\) recorded", said) == ["0", "1"]
        assert f"process {launcher.pid} " not in said
        said = attach(launcher.pid, "--steps", 1, "--ranks", 1, output="one.marey")
    assert len(process_files()) == 2
    assert list(steps_by_rank(marey.load("one.marey"), "work")) == [1]


@pytest.mark.parametrize(
    ("options", "first"), [([], 9), (["--warmup", "300ms", "--round-up", 4], 12)]
)
def test_ranks_that_are_apart_start_at_one_step(options, first):
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(running(DRIVEN, env={**LISTEN, "RANK": rank})) for rank in "01"]
        for job, count in zip(jobs, (3, 7), strict=True):
            say(job, count)
            hear(job)
        command = stack.enter_context(attaching("--all", "--steps", 2, *options))
        assert read_until(command, "until step").endswith(f" {first}\n")
        for job in jobs:
            say(job, 20)
        finish(command)
    steps = [first, first + 1]
    assert steps_by_rank(marey.load(OUTPUT), "work") == {0: steps, 1: steps}


def test_two_commands_with_one_start_time_share_a_folder():
    with running(env={**LISTEN, "RANK": "0"}) as one, running(env={**LISTEN, "RANK": "1"}) as two:
        # Both commands believe that it has yet to come, however slow the machine.
        start_ns = time.time_ns() + 300 * 10**6
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("marey.cli.commands.attach.time", SimpleNamespace(time_ns=lambda: 0))
            for job in (one, two):
                attach(job.pid, "--steps", 2, "--start-at", start_ns / 1e9)
        assert "use --force" in attach(one.pid, status=1)
    trace = marey.load(OUTPUT)
    assert [len(steps) for steps in steps_by_rank(trace, "work").values()] == [2, 2]
    assert rows(trace, "work")[0]["start_ns"] > start_ns - 10**6


def test_two_commands_of_one_job_record_side_by_side():
    with running(DRIVEN) as one, running() as two:
        with attaching(one.pid, "--steps", 1, "--job", "a") as command:
            read_until(command, "until step")
            attach(two.pid, "--steps", 1, "--job", "a")
            say(one, 2)
            finish(command)
        assert {row["pid"] for row in rows(marey.load(OUTPUT), "work")} == {one.pid, two.pid}


def test_a_worker_records_along_with_its_parent_and_may_end_first():
    source = """
        if os.fork() == 0:
            print("ready")
            while not os.path.exists("enough"):
                marey.mark("load")
                time.sleep(0.002)
            os._exit(0)
        sys.stdin.readline()
        marey.step()
        os.wait()
        marey.step()
        sys.stdin.readline()
    """
    with running(source) as job, attaching(job.pid, "--steps", 1) as command:
        read_until(command, "until step")
        say(job)
        wait_until(lambda: rows(marey.load(OUTPUT), "load"))
        Path("enough").touch()
        read_until(command, f"recorded along with process {job.pid}")
        finish(command)
    assert health_counts(marey.load(OUTPUT)) == {}


def test_a_worker_that_ends_before_it_is_asked_spoils_nothing(monkeypatch):
    def choose_and_end_worker(*arguments):
        chosen = choose(*arguments)
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: has_ended(worker))
        return chosen

    choose = targets.choose
    monkeypatch.setattr(targets, "choose", choose_and_end_worker)
    with running("os.fork() or print('ready'); time.sleep(600)") as job:
        [worker] = statuses().keys() - {job.pid}
        assert f"process {worker} ended" in attach(job.pid, "--duration", "10ms")


def test_the_workers_of_a_new_epoch_are_recorded_in_the_chosen_steps_only():
    source = """
        def fork_worker(number, *, stays):
            reading, writing = os.pipe()
            if (pid := os.fork()) == 0:
                marey.mark("load", number=number)
                os.write(writing, b".")
                time.sleep(600 * stays)
                os._exit(0)
            os.read(reading, 1)
            stays or os.waitpid(pid, 0)

        print("ready")
        sys.stdin.readline()
        for number in range(4):
            fork_worker(number, stays=number % 2 == 0)
            marey.step()
        sys.stdin.readline()
    """
    with running(source) as job:
        with attaching(job.pid, "--steps", "1:3") as command:
            read_until(command, "until step")
            say(job)
            finish(command)
        trace = marey.load(OUTPUT)
    assert (numbers_in(trace, "load"), health_counts(trace)) == ([1, 2], {})


def test_workers_leave_nothing_when_their_parent_records_nothing():
    with running("os.fork() or print('ready'); time.sleep(600)") as job:
        said = attach(job.pid, "--steps", 1, "--timeout", "50ms", status=1)
    assert "recorded nothing" in said and "along with" not in said
    assert not Path(OUTPUT).exists()


def test_a_launcher_that_has_yet_to_start_its_ranks_stands_for_them():
    source = """
        print("ready")
        sys.stdin.readline()
        for rank in "01":
            os.environ["RANK"] = rank
            if os.fork() == 0:
                for gate, count in (("first", 1), ("more", 9), ("never", 0)):
                    while not os.path.exists(gate):
                        time.sleep(0.002)
                    for number in range(count):
                        take_step(number)
        os.environ.pop("RANK")
        sys.stdin.readline()
    """
    with running(source) as launcher, attaching(launcher.pid, "--steps", 2) as command:
        read_until(command, "until step")
        say(launcher)
        wait_until(lambda: len(statuses()) == 3)
        Path("first").touch()
        read_until(command, "until step 3")
        Path("more").touch()
        said = finish(command)
    steps = steps_by_rank(marey.load(OUTPUT), "work")
    assert steps == {0: [3, 4], 1: [3, 4]} and len(process_files()) == 2
    assert f"process {launcher.pid} " not in said


TRAINING = """
    import torch, torch.distributed as dist

    class Items(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            return torch.ones(4)

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizers = [torch.optim.SGD([each], lr=0.01) for each in model.parameters()]
    for number, batch in enumerate(torch.utils.data.DataLoader(Items(), num_workers=1)):
        with marey.span("work", number=number):
            model(batch).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        time.sleep(0.02)
"""


@pytest.mark.torch
def test_a_running_torchrun_job_gives_the_same_steps_from_both_ranks(monkeypatch):
    monkeypatch.setattr(attachment, "_MARGIN_SECONDS", 1)
    torchrun = [sys.executable, write_script(TORCHRUN_ON_LOOPBACK, "torchrun.py")]
    arguments = ["--nproc-per-node", 2, write_script(program(TRAINING))]
    with open("log", "w") as log, started(*torchrun, *arguments, env=LISTEN, stderr=log) as job:
        try:
            wait_for_steps(2)
            said = attach(job.pid, "--steps", 4, "--shapes", "--memory", "--python", "calls")
        finally:
            job.terminate()  # Its ranks lead sessions of their own, and it passes the signal on.
            job.wait()
    assert len(re.findall("recorded along with", said)) == 2, said
    trace = marey.load(OUTPUT)
    first = min(numbers_in(trace, "work"))
    steps = list(range(first, first + 4))
    for name in ("work", "aten::addmm", "[memory]"):
        assert steps_by_rank(trace, name) == {0: steps, 1: steps}, name
    assert rows(trace, "aten::addmm")[0]["args"]["Input Dims"][1] == [1, 4]
    assert rows(trace, category="python_function")
    assert len(process_files()) == 4
    assert set(health_counts(trace)) <= {"unfinished_events"}
