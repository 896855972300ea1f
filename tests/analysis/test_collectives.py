"""Collectives, stragglers and clock offsets, on jobs whose right answers are known."""

import gzip
import json
import sys
from pathlib import Path

import pytest
from support import PUBLIC, needs_public_traces, run, run_marey, write_script
from support.ranks import TRANSFER_US, Job

import marey
from marey.analysis.model import time_zero
from marey.analysis.model.collective_calls import calls_of
from marey.analysis.questions import collectives, stragglers
from marey.analysis.questions.question import Question, ask
from marey.formats.opening import find_job
from marey.trace.errors import NoDataError

pytestmark = [pytest.mark.one_python, pytest.mark.quick]

DLRM = PUBLIC / "v100-dlrm-8rank"
CAUSES = {
    "data_loading": ("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter"),
    "garbage_collection": ("gc", "gc generation 2"),
    "kernel": ("kernel", "slow_gemm"),
    "copy": ("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)"),
    "host": ("cpu_op", "aten::save"),
}


OFFSETS = Question(calls_of, time_zero.combine)


def answer(module, path="job"):
    question = OFFSETS if module is time_zero else module.QUESTION
    return ask(question, find_job([Path(path)]))


def offsets_us(path="job"):
    return [ns if ns is None else ns / 1000 for ns in answer(time_zero, path)["offset_ns"]]


@pytest.mark.parametrize("has_steps", [True, False])
@pytest.mark.parametrize(
    "name", ["ncclDevKernel_AllReduce_Sum_f32", "gloo:all_reduce", "cross_device_reduce_2stage"]
)
def test_time_splits_exactly_whatever_the_clocks_say(name, has_steps):
    job, ahead_us = Job(3, has_steps=has_steps), [0, 86_400_000_000, -731]
    for _ in job.steps(6):
        job.meet(name=name, **{"In msg nelems": 10, "dtype": "BFloat16"})
    job.write(ahead_us)
    table = answer(collectives)
    assert (
        table["collective", "count", "matched", "bytes"].rows() == [("all_reduce", 6, 6, 120)] * 3
    )
    assert table["wait_ns"].to_list() == [1000 * us for us in job.waits_us]
    assert table["transfer_ns"].to_list() == [6000 * TRANSFER_US] * 3
    assert (table["last"].sum(), offsets_us()) == (6, ahead_us)


def test_groups_are_matched_apart_and_clocks_are_reached_through_other_ranks():
    job, ahead_us = Job(5), [0, 1000, -2000, 70_000, 9]
    for _ in job.steps(4):
        for name, ranks in (("1", [0, 1]), ("1", [2, 3]), ("2", [1, 2]), ("3", [4])):
            job.meet(ranks, **{"Process Group Name": name, "Process Group Ranks": str(ranks)})
    job.write(ahead_us)
    table = answer(collectives)["rank", "wait_ns", "matched"].group_by("rank").sum().sort("rank")
    assert table["wait_ns"].to_list() == [1000 * us for us in job.waits_us]
    assert table["matched"].to_list() == [4, 8, 8, 4, 0]
    assert offsets_us() == [*ahead_us[:4], None]


@pytest.mark.parametrize("has_sequence", [False, True])
def test_ranks_whose_windows_begin_at_different_collectives_are_lined_up(has_sequence):
    job = Job(2, has_steps=False)
    for number in range(60):
        job.meet(**({"Seq": number} if has_sequence else {}))
    job.events = [job.events[0][:-27], job.events[1][27:]]
    job.write([0, 5_000_000])
    assert (
        answer(collectives)["count", "matched", "transfer_ns"].rows()
        == [(51, 42, 42_000 * TRANSFER_US)] * 2
    )
    assert offsets_us() == [0, 5_000_000]


def test_a_step_that_one_rank_lacks_is_left_unmatched():
    job = Job(2)
    for _ in job.steps(5):
        job.meet()
    job.events[1] = job.events[1][4:]
    job.write()
    assert answer(collectives)["count", "matched"].rows() == [(5, 4), (4, 4)]


def test_one_rank_has_no_split_and_no_straggler():
    job = Job(1)
    job.meet()
    job.meet(name="gloo:send")
    job.write()
    assert answer(collectives)["wait_ns", "transfer_ns", "last"].rows() == [(None,) * 3] * 2
    for module in (stragglers, time_zero):
        with pytest.raises(NoDataError, match="two ranks"):
            answer(module)


def test_a_trace_without_collectives_says_so():
    job = Job(2)
    for rank in range(2):
        job.work(rank, "cpu_op", "c10d::allreduce_", 5)
    job.write()
    with pytest.raises(NoDataError, match="no collectives"):
        answer(collectives)


@pytest.mark.parametrize("cause", CAUSES)
def test_a_straggler_is_named_with_what_it_was_doing(cause):
    job = Job(4)
    for _ in job.steps(5):
        for rank in range(4):
            for each, event in CAUSES.items():
                job.work(rank, *event, 30_000 if (rank, each) == (2, cause) else 10_000)
        job.meet()
    job.write([0, 5_000_000, -900_000, 0])
    late, next_latest, *_ = answer(stragglers).to_dicts()
    assert (late["rank"], late["last"], late["wait_ns"]) == (2, 4, 0)  # Step 0 is start-up.
    assert (late["cause"], late["culprit"]) == (cause, CAUSES[cause][1])
    assert late["late_ns"] == pytest.approx(80e6, rel=0.02)
    assert late["cause_ns"] == pytest.approx(80e6, rel=0.02)
    assert next_latest["late_ns"] < 2e6
    assert late["is_straggler"] and not next_latest["is_straggler"]


def test_ranks_of_one_host_share_a_clock_unless_they_cannot():
    job = Job(4)
    for _ in job.steps(5):
        job.meet()
    job.write([0, 40, 7000, 9000], hosts="aabb")
    first, second, *others = offsets_us()
    assert (first, second, others) == (0, 0, [7000, 9000])


def test_an_export_puts_all_ranks_on_one_clock_and_says_so():
    job = Job(2)
    for _ in job.steps(3):
        job.meet()
    job.write([0, 2_500_000])
    told = run_marey("export", "job", "-o", "out.json").stderr
    assert "rank 1 on host1: +2,500,000.0 us from rank 0" in told
    assert marey.load("out.json").metadata["marey_clock_offsets_ns"] == {"1": 2_500_000_000}
    assert offsets_us("out.json") == [0, 0]
    marey.load("job").export("out.parquet")
    assert offsets_us("out.parquet") == [0, 2_500_000]


@needs_public_traces
def test_offsets_planted_in_a_real_job_are_recovered():
    planted_us = [0, 120, -4000, 0, 3_000_000, 3_000_000, -75, 900]
    Path("job").mkdir()
    for rank, ahead in enumerate(planted_us):
        events = json.loads(gzip.decompress((DLRM / f"rank{rank}.json.gz").read_bytes()))
        moved = [{**event, "ts": event["ts"] + ahead} for event in events["traceEvents"]]
        trace = {"distributedInfo": {"rank": rank}, "traceEvents": moved}
        Path(f"job/{rank}.json").write_text(json.dumps(trace))
    assert offsets_us() == pytest.approx(planted_us, abs=50)
    assert offsets_us(DLRM) == [0] * 8
    assert answer(collectives).equals(answer(collectives, DLRM))
    assert answer(stragglers)["rank", "last"].row(0) == (7, 5)


@pytest.mark.torch
def test_a_late_rank_of_a_real_gloo_job_is_found():
    program = write_script(
        """
        import os, sys, time, marey, torch, torch.distributed as dist
        rank = int(os.fork() == 0)
        store = dist.FileStore("store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        class Slow(torch.utils.data.TensorDataset):
            def __getitem__(self, index):
                time.sleep(0.2 * rank)
                return super().__getitem__(index)
        with marey.profile(f"job/{rank}.marey"):
            dist.barrier()
            for (batch,) in torch.utils.data.DataLoader(Slow(torch.ones(5, 8))):
                dist.all_reduce(batch)
                marey.step()
        dist.barrier()
        rank or os.wait()
        """
    )
    Path("job").mkdir()
    run(sys.executable, program)
    late = answer(stragglers).row(0, named=True)
    assert (late["rank"], late["cause"]) == (1, "data_loading")
    assert answer(collectives).filter(collective="all_reduce")["matched"].to_list() == [5, 5]
