"""How much of a trace the pages get."""

from __future__ import annotations

from typing import NamedTuple

from marey.report.web.plain import LONGEST_TEXT


class Room(NamedTuple):
    rows: int = 2_000  # Of a table.
    splits: int = 32  # Shapes or callers of one name.
    flame_nodes: int = 8_000
    ranks: int = 256
    curves: int = 16
    slices: int = 240_000
    text: int = LONGEST_TEXT

    def halved(self) -> Room:
        return Room(*(max(each // 2, 1) for each in self))._replace(text=max(self.text // 2, 100))
