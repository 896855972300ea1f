"""What recording adds to a tiny torch operator."""

import functools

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
            "marey shapes": timed(work, functools.partial(recording, shapes=True)),
            "peer shapes": timed(
                work, functools.partial(torch.profiler.profile, record_shapes=True)
            ),
        },
        repeats=31,
    )
    added = {name: (each - time["plain"]) / _COUNT for name, each in time.items()}
    return [
        ratio_row("Added to a tiny operator", added["marey"], "torch.profiler", added["peer"], 1.8),
        ratio_row(
            "The same, with shapes",
            added["marey shapes"],
            "`record_shapes`",
            added["peer shapes"],
            1.7,
        ),
    ]
