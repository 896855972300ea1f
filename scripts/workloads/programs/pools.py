"""Maps over a pool of each start method."""

import multiprocessing

import marey


@marey.span("task")
def add_up(limit: int) -> int:
    return sum(range(limit))


if __name__ == "__main__":
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(method, sum(pool.map(add_up, range(200_000, 200_040))))
