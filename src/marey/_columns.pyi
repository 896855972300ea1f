from typing import TypeAlias

_Columns: TypeAlias = list[tuple[object, object]]

def link_columns(
    stream: object, labels: list[tuple[str, str]], track_kinds: list[int], /
) -> tuple[_Columns, int]: ...
def read_members(stream: object, keys: list[str], /) -> _Columns: ...
