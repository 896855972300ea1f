"""What recording adds to a tiny torch operator."""

import torch

from benchmarks.harness import Row, interleave, ratio_row, recording, timed

_COUNT = 100_000


def rows() -> list[Row]:
    torch.set_num_threads(1)
    one, add = torch.ones(1), torch.add

    def work() -> None:
        for _ in range(_COUNT):
            add(one, one)

    time = interleave(
        {
            "plain": timed(work),
            "marey": timed(work, recording),
            "peer": timed(work, torch.profiler.profile),
        },
        repeats=21,
    )
    ours, peers = ((time[name] - time["plain"]) / _COUNT for name in ("marey", "peer"))
    return [ratio_row("Added to a tiny operator", ours, "torch.profiler", peers, 1.8)]
