"""Which capture gets which GPU work."""

from support import health_counts, only, rows
from support.cuda import ancestry, record_on_gpu, work_names

import marey


def test_overlapping_captures_each_get_what_was_launched_in_their_window():
    trace = record_on_gpu("""
        gpu.launch("before")
        gpu.synchronize()
        first = capture("first").start()
        gpu.launch("first only")
        gpu.synchronize()
        second = capture().start()
        gpu.launch("both", delay_ns=30_000_000)
        first.stop()
        gpu.launch("second only")
        second.stop()
    """)
    first = marey.load("first.marey")
    assert work_names(first) == ["first only", "both"]
    assert work_names(trace) == ["both", "second only"]
    for each in (first, trace):
        assert ancestry(each, only(each, "both")) == ["cudaLaunchKernel"]
        assert health_counts(each) == {}


def test_a_capture_neither_waits_for_another_ones_work_nor_spoils_it():
    trace = record_on_gpu("""
        def launch_slow():
            gpu.launch("slow", stream=20)

        with capture(), gpu.held(20):
            thread = threading.Thread(target=launch_slow)
            thread.start()
            thread.join()
            with capture("inner"):
                gpu.launch("quick")
            assert gpu.read("forced_flushes") == 0
    """)
    inner = marey.load("inner.marey")
    assert (work_names(trace), work_names(inner)) == (["slow", "quick"], ["quick"])
    assert health_counts(trace) == health_counts(inner) == {}


def test_work_launched_earlier_belongs_to_a_process_wide_capture_in_which_it_starts():
    trace = record_on_gpu("""
        with capture("outer"):
            gpu.driver.simulated_hold(7)
            gpu.launch("queued")
            with capture(), capture("thread", scope="thread"):
                gpu.driver.simulated_release(7)
                gpu.launch("own")
                gpu.synchronize()
    """)
    assert work_names(trace) == ["queued", "own"]
    assert only(trace, "queued")["parent_id"] is None
    assert work_names(marey.load("thread.marey")) == ["own"]


def test_a_capture_of_a_thread_gets_only_that_threads_launches():
    trace = record_on_gpu("""
        everyone = threading.Barrier(3)

        def work(number):
            with capture(f"thread {number}", scope="thread"):
                everyone.wait()
                for _ in range(20):
                    gpu.launch(f"kernel {number}")
                everyone.wait()

        with capture():
            threads = [threading.Thread(target=work, args=[number]) for number in range(3)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    """)
    assert len(work_names(trace)) == 60
    for number in range(3):
        own = marey.load(f"thread {number}.marey")
        assert work_names(own) == [f"kernel {number}"] * 20
        assert len(rows(own, "cudaLaunchKernel")) == 20
        assert health_counts(own) == {}


def test_a_pause_leaves_out_the_work_launched_in_it_but_not_what_was_running():
    trace = record_on_gpu("""
        with capture("other"), capture() as paused:
            for sources in (None, "cuda"):
                with gpu.held(7):
                    gpu.launch("before")
                    paused.pause(sources)
                gpu.launch("paused")
                gpu.synchronize()
                paused.resume(sources)
                gpu.launch("after")
    """)
    assert work_names(trace) == ["before", "after"] * 2
    assert len(rows(trace, "cudaLaunchKernel")) == 4
    assert work_names(marey.load("other.marey")) == ["before", "paused", "after"] * 2
    assert health_counts(trace) == {}


def test_each_cycle_of_a_schedule_is_handed_over_with_its_gpu_work():
    trace = record_on_gpu("""
        handed, enabled = [], []

        def handler(live):
            kernels = live.trace().events.filter(category="kernel")
            handed.append(list(kernels["name", "step"].iter_rows()))

        schedule = marey.schedule(wait=1, warmup=1, active=2, repeat=2)
        with capture(schedule=schedule, on_trace_ready=handler):
            for step in range(9):
                enabled.append(int(gpu.read("enabled_kinds") > 0))
                gpu.launch(f"k{step}", delay_ns=10_000_000)
                if step % 4 < 2:
                    gpu.synchronize()
                marey.step()
        assert handed == [[("k2", 2), ("k3", 3)], [("k6", 6), ("k7", 7)]], handed
        assert enabled == [0, 1, 1, 1] * 2 + [0], enabled
    """)
    assert work_names(trace) == ["k2", "k3", "k6", "k7"]
    assert health_counts(trace) == {}


def test_a_ring_keeps_the_newest_work_with_its_names():
    trace = record_on_gpu("""
        with capture(ring="4MB"):
            for number in range(100):
                gpu.launch_many([gpu.kernel(f"_Z7round{number:02}v", duration_ns=10)], 1000)
                gpu.synchronize()
    """)
    names = work_names(trace)
    assert 1000 < len(names) < 100_000
    assert names[-1000:] == ["round99()"] * 1000
    assert all(name.startswith("round") for name in names)
    assert not [code for code in health_counts(trace) if code.startswith("gpu")]
