"""Writes recordings from docs/format.md alone, sharing nothing with the recorder."""

import json
import struct
from pathlib import Path

BLOCK = 4096
UNIX_START_NS = 1_700_000_000 * 10**9
MONOTONIC_START_NS = 10**12
EVENTS, KEPT, CLOCK = 1, 2, 3
SPAN, OPERATOR, SAMPLE, MARK, KERNEL, MEMCPY = 1, 2, 4, 6, 9, 10


def pair(ticks, elapsed_ns=None, wall_shift_ns=0):
    """Ticks count from the start, and are nanoseconds unless a pair says otherwise."""
    elapsed_ns = ticks if elapsed_ns is None else elapsed_ns
    unix_ns = UNIX_START_NS + elapsed_ns + wall_shift_ns
    return struct.pack("<Qqq", ticks, MONOTONIC_START_NS + elapsed_ns, unix_ns)


def record(kind, number=0, value=0, tail=b"", slot=0):
    tail += bytes(-len(tail) % 8)
    return struct.pack("<IIQ", kind | (2 + len(tail) // 8) << 8 | slot << 20, number, value) + tail


def thread(serial, tid, name="", is_sampled=False):
    text = name.encode()
    return record(1, serial, tid | is_sampled << 32 | len(text) << 48, text)


def name(slot, text, category=SPAN):
    text = text if isinstance(text, bytes) else text.encode()
    return record(2, 0, category << 32 | len(text) << 48, text, slot)


def begin(number, ticks, fields=b"", slot=0):
    return record(3, number, ticks, fields, slot)


def end(number, ticks, fields=b""):
    return record(5, number, ticks, fields)


def end_elsewhere(serial, number, ticks):
    return record(6, number, ticks, struct.pack("<Q", serial))


def interval(start_ticks, end_ticks, fields=b"", slot=0):
    return record(8, 0, start_ticks, struct.pack("<Q", end_ticks) + fields, slot)


def step(number, ticks):
    return record(9, 0, ticks, struct.pack("<Q", number))


def clock(clocks):
    return record(10, 0, int.from_bytes(clocks[:8], "little"), clocks[8:])


def note(serial, section, key, content, part_size=1000):
    text = json.dumps([section, key, content]).encode()
    return b"".join(
        record(11, serial, offset | len(text) << 32, text[offset : offset + part_size])
        for offset in range(0, len(text), part_size)
    )


def field(tag, data):
    return struct.pack("<HH", tag, len(data)) + data


def device(number, stream, correlation, appended=b""):
    return field(5, struct.pack("<qqq", number, stream, correlation) + appended)


def arguments(**values):
    return field(1, _value(values)[1:-1])


def _value(it):
    match it:
        case None | True | False:
            return {None: b"n", True: b"t", False: b"f"}[it]
        case int():
            return b"i" + struct.pack("<q", it)
        case float():
            return b"d" + struct.pack("<d", it)
        case str():
            return b"s" + struct.pack("<H", len(it.encode())) + it.encode()
        case list():
            return b"[" + b"".join(map(_value, it)) + b"]"
    return b"{" + b"".join(_value(key) + _value(item) for key, item in it.items()) + b"]"


def chunk(*records, kind=EVENTS, sequence=1):
    body = b"".join(records)
    assert len(body) <= BLOCK - 48
    header = struct.pack("<4sHHQI4x", b"CHNK", kind, 1, sequence, 48 + len(body))
    return (header + pair(0) + body).ljust(BLOCK, b"\0")


def write_recording(*chunks, last=None, pid=42, version=1, is_stopped=True):
    """Add one process to out.marey, and return the folder."""
    status = struct.pack("<Ii", 1 + is_stopped, 0) + (last or pair(10**9))
    status += struct.pack("<QQ", 1 + len(chunks), 1 + len(chunks))
    header = struct.pack("<8sIIII", b"MAREYREC", version, BLOCK, pid, 1) + pair(0)
    header += struct.pack("<QQ", 2**30, 1) + bytes(256) + status
    folder = Path("out.marey")
    folder.mkdir(exist_ok=True)
    (folder / "recording.json").write_text(json.dumps({"format_version": 1, "job": None}))
    path = folder / f"host-{pid}-{UNIX_START_NS}.mrec"
    path.write_bytes(header.ljust(BLOCK, b"\0") + b"".join(chunks))
    return folder
