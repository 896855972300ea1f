"""A shared mapping in which the program counts its events. It outlives a kill, as they must."""

import itertools
import mmap
from pathlib import Path

# Each is the name of an event, and stands for one way of making it.
LANES = (
    "span",
    "decorated",
    "handed-over",
    "task",
    "mark",
    "nvtx",
    "aten::neg",
    "cuda_kernel",
    "hip_kernel",
    "child",
    "short",
    "signal",
    "finalizer",
    "deep",
)
MOST_WINDOWS = 2000

_WIDTH = len(LANES) + 1  # The last number of a row says that the others have been written.
_FACTS, _BEGUN, _DONE, _AT_ENDING, _FIRST_WINDOW = range(5)


class Ledger:
    """A window is a time in which one capture is known to be live."""

    def __init__(self, path: Path) -> None:
        size = 8 * _WIDTH * (_FIRST_WINDOW + 2 * MOST_WINDOWS)
        with path.open("a+b") as file:
            file.truncate(size)
            self._numbers = memoryview(mmap.mmap(file.fileno(), size)).cast("q")
        self.begun, self.done = self._row(_BEGUN), self._row(_DONE)
        self._facts = self._row(_FACTS)
        self.windows = itertools.count(1)  # The main capture has 0.

    @property
    def ready_pid(self) -> int:
        """0 until every thread of the program is at work."""
        return self._facts[0]

    def declare_ready(self, pid: int) -> None:
        self._facts[0] = pid

    def open_window(self, window: int) -> None:
        self._store(_FIRST_WINDOW + 2 * window, self.begun)

    def has_opened(self, window: int) -> bool:
        return bool(self._row(_FIRST_WINDOW + 2 * window)[-1])

    def close_window(self, window: int) -> None:
        self._store(_FIRST_WINDOW + 2 * window + 1, self.done)

    def note_ending(self) -> None:
        """From here on, any capture may stop."""
        self._store(_AT_ENDING, self.done)

    def owed(self, window: int, *, was_killed: bool) -> dict[str, int]:
        """How many events of each lane both began and ended inside the window."""
        start = self._row(_FIRST_WINDOW + 2 * window)
        close = self._row(_FIRST_WINDOW + 2 * window + 1)
        # An exception can stop a capture without closing its window.
        if not start[-1] or not (close[-1] or was_killed or window == 0):
            return {}
        ends = [self.done, *(row for row in (close, self._row(_AT_ENDING)) if row[-1])]
        return {lane: min(end[at] for end in ends) - start[at] for at, lane in enumerate(LANES)}

    def _row(self, index: int) -> memoryview:
        return self._numbers[index * _WIDTH : (index + 1) * _WIDTH]

    def _store(self, index: int, counts: memoryview) -> None:
        row = self._row(index)
        row[:-1] = counts[:-1]
        row[-1] = 1
