"""What the program goes through while it works. Each function starts one, and returns at once."""

import contextlib
import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading

import marey
from scripts.soak.job import Action, Job

_CHILD_STATUS = 7


def _once(job: Job, action: Action) -> None:
    """At a random moment."""
    turns = iter(range(job.choices.randrange(40), -1, -1))
    job.keep_doing(lambda: next(turns, None) == 0 and action())


def forks(job: Job) -> None:
    def fork() -> None:
        if (child := os.fork()) == 0:
            try:
                with marey.span("child"):
                    pass
                if job.is_recorded:
                    marey.profile(job.output / f"child-{os.getpid()}.marey").start().stop()
                os._exit(_CHILD_STATUS)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == _CHILD_STATUS

    job.keep_doing(lambda: (job.commit("child", fork), job.nap(0.02)))
    job.main_thread_forks.append(lambda: job.commit("child", fork))


def subprocesses(job: Job) -> None:
    def run(*command: str, **keywords: object) -> None:
        subprocess.run(command, check=True, **keywords)

    source = "import marey; marey.span('child').start().end()"
    job.keep_doing(lambda: (run("true"), run("true", env=os.environ.copy())))
    _once(job, lambda: job.commit("child", lambda: run(sys.executable, "-c", source)))


def full_disk(job: Job) -> None:
    def fill() -> None:
        with contextlib.suppress(OSError), open(job.output.parent / "filler", "ab", 0) as file:
            while file.write(bytes(1 << 16)):
                pass

    _once(job, fill)


def removed_folder(job: Job) -> None:
    def remove() -> None:
        shutil.rmtree(job.output, ignore_errors=True)

    job.keep_doing(lambda: (job.nap(0.04), remove()))


def no_descriptors(job: Job) -> None:
    def exhaust() -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        taken = []
        for _ in range(job.choices.randrange(1, 50)):
            with contextlib.suppress(OSError):
                while True:
                    taken.append(os.dup(1))
            for _ in range(job.choices.choice([0, 0, 1, 2, 3])):
                os.close(taken.pop())
            job.nap()
        for descriptor in taken[job.choices.choice([0, len(taken)]) :]:
            os.close(descriptor)

    _once(job, exhaust)


def start_short_threads(job: Job, count: int) -> None:
    threads = [threading.Thread(target=job.commit, args=["short"]) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def short_threads(job: Job) -> None:
    for _ in range(4):
        job.keep_doing(lambda: start_short_threads(job, 50))


def signal_handlers(job: Job) -> None:
    """The handler interrupts the main thread, which is mostly starting or stopping a capture."""

    def handle(number: int, frame: object) -> None:
        job.commit("signal")
        if job.choices.random() < 0.3:
            with job.another_capture():
                job.commit("signal")
        if not job.is_over:
            signal.setitimer(signal.ITIMER_REAL, job.choices.uniform(0.001, 0.004))

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.001)


def finalizers(job: Job) -> None:
    """The collector runs these on any thread, in the middle of anything."""
    turns = [True] * 3  # No semaphore, which a forked child could find locked.

    class Garbage:
        def __init__(self) -> None:
            self.cycle, self.capture = self, None
            if turns and turns.pop():
                _, capture = job.new_capture()
                self.capture = capture and capture.start()

        def __del__(self) -> None:
            job.commit("finalizer")
            if self.capture is not None:
                self.capture.stop()
                turns.append(True)

    gc.set_threshold(50, 2, 2)
    job.keep_doing(Garbage)


def recursion(job: Job) -> None:
    def descend(depth: int, at_bottom: Action) -> None:
        with marey.span("level"):
            descend(depth - 1, at_bottom) if depth else at_bottom()

    def to_the_limit() -> None:
        """So that a start or a stop runs out of stack halfway."""
        _, capture = job.new_capture()
        depth = sys.getrecursionlimit() - job.choices.randrange(40)
        for method in ("start", "stop"):
            with contextlib.suppress(RecursionError):
                descend(depth, getattr(capture, method) if capture else job.nap)
        if capture is not None:
            capture.stop()

    sys.setrecursionlimit(job.choices.choice([1000, 1000, 20_000]))
    job.keep_doing(lambda: (job.commit("deep"), to_the_limit(), job.nap(0.05)))
