"""The hard moments to stop at. Usage: stop_scenarios.py SCENARIO ROUNDS.

A round is a capture, `N.marey`, and a line of JSON with the kernels that ran in it.
"""

import faulthandler
import json
import random
import sys
import threading
import time

import simulated_hip
from simulated_hip import Gpu

import marey

# Shorter than the tests' MAREY_GPU_WAIT, so that to wait for the deadline is to fail.
WATCHDOG_SECONDS = 30


class Round:
    def __init__(self, gpu, streams, number):
        self.gpu = gpu
        self.random = random.Random(number)
        self.streams = self.random.sample(streams, len(streams))
        self.number = number
        self.kernels = []
        gpu.set(delivery_delay_ns=self.random.choice([0, 0, 300_000, 3_000_000]))

    def launch(self, stream, *, runs=True, **plan):
        name = f"round{self.number}_kernel{len(self.kernels)}" if runs else "must_not_appear"
        plan.setdefault("delay_ns", self.random.choice([0, 0, 20_000, 300_000]))
        self.gpu.launch(name, stream, duration_ns=self.random.randint(1000, 50_000), **plan)
        if runs:
            self.kernels.append(name)

    def launch_some(self, stream, **plan):
        for _ in range(self.random.randint(1, 8)):
            self.launch(stream, **plan)

    def a_while_ns(self):
        return self.random.randint(1_000_000, 12_000_000)

    def dither(self):
        time.sleep(self.random.choice([0, 0, 0.0002, 0.002]))

    def record_graph(self, nodes):
        """Returns the graph, and the kernels that one launch of it runs."""
        first = len(self.kernels)
        self.gpu.begin_graph(self.streams[0])
        for node in range(nodes):
            delay_ns = self.a_while_ns() if node == nodes - 1 else 0
            self.launch(self.streams[0], delay_ns=delay_ns, fills_buffer=self.random.random() < 0.1)
        names, self.kernels = self.kernels[first:], self.kernels[:first]
        return self.gpu.end_graph(self.streams[0]), names


def self_drained_buffer(this, capture):
    with capture:
        this.launch_some(this.streams[0])
        this.launch(this.streams[0], fills_buffer=True)
        this.gpu.wait_until_idle()


def buffer_on_its_way(this, capture):
    """A flush finds the current buffer empty, and so returns before the full one has arrived."""
    this.gpu.set(delivery_delay_ns=this.a_while_ns())
    with capture:
        this.launch_some(this.streams[0])
        this.launch(this.streams[0], fills_buffer=True)
        this.gpu.synchronise()


def late_record(this, capture):
    with capture:
        this.launch_some(None)
        this.launch(None, delay_ns=this.a_while_ns(), after_barrier=this.random.random() < 0.5)
        this.dither()


def records_held_back(this, capture):
    this.gpu.set(holds_records_back=True)
    with capture:
        for stream in this.streams:
            this.launch_some(stream)
        this.gpu.call("hipSetDevice", 1)
        this.launch_some(None)
        this.gpu.call("hipSetDevice", 0)
        this.dither()


def streams_out_of_order(this, capture):
    slow, *others = this.streams
    with capture:
        this.launch(slow, delay_ns=this.a_while_ns())
        for stream in others:
            this.launch_some(stream, fills_buffer=this.random.random() < 0.3)
        this.dither()


def failed_launch(this, capture):
    stream = this.streams[0]
    with capture:
        this.launch_some(stream)
        if this.random.random() < 0.5:
            this.gpu.launch("too_wide", stream, block=(2048, 1, 1), fails=True)
        else:
            this.gpu.launch(simulated_hip.CANNOT_LAUNCH, stream, fails=True)
        # HIP 7 goes on reporting the error, which says nothing about later launches.
        if this.random.random() < 0.5:
            this.launch(stream, delay_ns=this.a_while_ns())
        this.dither()


def copies_that_leave_no_record(this, capture):
    with capture:
        this.launch_some(this.streams[0])
        this.gpu.copy(0, simulated_hip.TO_DEVICE, this.streams[1])
        this.gpu.fill(0, this.streams[1])
        this.gpu.copy(64, simulated_hip.HOST_TO_HOST, this.streams[1])
        this.dither()


def destroyed_stream(this, capture):
    this.gpu.set(holds_records_back=True)
    graph, names = this.record_graph(3)
    with capture:
        stream = this.gpu.stream()
        this.launch_some(stream)
        this.gpu.launch_graph(graph, stream)
        this.kernels += names
        this.gpu.destroy(stream)
        this.launch(this.streams[0])


def graph_launch(this, capture):
    graph, names = this.record_graph(this.random.randint(2, 60))
    with capture:
        for stream in this.streams[: this.random.randint(1, 2)]:
            this.gpu.launch_graph(graph, stream)
            this.kernels += names
        this.dither()


def launches_captured_into_a_graph(this, capture):
    origin, branch, bystander = this.streams
    with capture:
        this.gpu.begin_graph(origin)
        this.launch_some(origin, runs=False)
        this.gpu.make_wait(branch, origin)
        this.launch_some(branch, runs=False)
        this.gpu.fill(64, branch)
        this.launch_some(bystander)
        this.gpu.make_wait(origin, branch)
        this.gpu.end_graph(origin)
        this.launch(branch, delay_ns=this.a_while_ns())
        this.dither()


def stop_during_a_graph_capture(this, capture):
    origin, bystander, _ = this.streams
    with capture:
        this.launch(this.random.choice([origin, bystander, None]), delay_ns=this.a_while_ns())
        this.gpu.begin_graph(origin)
        this.launch_some(origin, runs=False)
        this.dither()
        syncs = this.gpu["syncs"]
    assert this.gpu["syncs"] == syncs, "a stream was synchronised during a graph capture"
    this.gpu.end_graph(origin)


def another_thread_captures_and_destroys_during_stop(this, capture):
    def interfere():
        time.sleep(pause)
        this.gpu.begin_graph(captured)
        this.gpu.destroy(destroyed)
        time.sleep(pause)
        this.gpu.end_graph(captured)

    captured, destroyed = this.streams[0], this.gpu.stream()
    pause = this.random.uniform(0, 0.004)
    with capture:
        for stream in this.random.sample([captured, destroyed], 2):
            this.launch(stream, delay_ns=this.a_while_ns())
        other = threading.Thread(target=interfere)
        other.start()
    other.join()


def graph_capture_ends_between_captures(this, capture):
    """Nothing sees the end of the graph capture, and the stream's later launches are real."""
    with marey.profile(f"{this.number}-before.marey", python="off"):
        this.gpu.begin_graph(this.streams[0])
    this.gpu.end_graph(this.streams[0])
    with capture:
        this.launch(this.streams[0], delay_ns=this.a_while_ns())


def graph_capture_under_way_at_the_start(this, capture):
    origin, bystander, _ = this.streams
    this.gpu.begin_graph(origin)
    with capture:
        this.launch_some(origin, runs=False)
        this.launch(bystander, delay_ns=this.a_while_ns())
        this.dither()
    this.gpu.end_graph(origin)


def empty_capture(this, capture):
    this.launch(this.streams[0], runs=False)
    this.gpu.wait_until_idle()
    with capture:
        this.dither()


def hung_gpu(this, capture):
    """No command completes, and so no synchronisation returns, until the capture has stopped."""
    with capture:
        this.launch_some(this.streams[0])
        this.launch(this.streams[0], fills_buffer=True)
        this.gpu.wait_until_idle()
        this.gpu.set(hung=True)
        for stream in this.streams:
            this.launch(stream, runs=False)
        this.dither()
    this.gpu.set(hung=False)


def start_gpu():
    # rocprofiler-sdk takes tools only before HIP starts.
    with marey.profile("start.marey", python="off"):
        return Gpu().initialise()


def main(scenario, rounds):
    gpu = start_gpu()
    streams = [gpu.stream() for _ in range(3)]
    for number in range(rounds):
        faulthandler.dump_traceback_later(WATCHDOG_SECONDS, exit=True)
        this = Round(gpu, streams, number)
        scenario(this, marey.profile(f"{number}.marey", python="off"))
        simulated_hip.wait_until(lambda: not gpu.is_traced())
        gpu.wait_until_idle()
        print(json.dumps(sorted(this.kernels)))


if __name__ == "__main__":
    main(globals()[sys.argv[1]], int(sys.argv[2]))
