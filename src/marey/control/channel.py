"""One connection to a control socket. Each message is a line that holds a JSON object."""

from __future__ import annotations

import json
import struct
from typing import Any

from marey.capture.control_thread import OwnSocket
from marey.patching.private_names import sockets

Message = dict[str, Any]

PROTOCOL_VERSION = 1

_LARGEST_MESSAGE = 65536
# The parser recurses on the C stack, which a program's high recursion limit leaves unguarded.
_MOST_BRACKETS = 8192


def _is_too_large(line: bytes) -> bool:
    return len(line) > _LARGEST_MESSAGE or line.count(b"[") + line.count(b"{") > _MOST_BRACKETS


class Channel:
    """Never waits and never raises. A peer that misbehaves is cut off."""

    def __init__(self, socket: sockets.socket) -> None:
        self._own = OwnSocket(socket)
        self._unread = b""
        self.descriptor = self._own.descriptor
        self.is_open = True
        credentials = self._own.socket.getsockopt(sockets.SOL_SOCKET, sockets.SO_PEERCRED, 12)
        self.peer_pid, self.peer_uid, _ = struct.unpack("iII", credentials)

    def receive(self) -> list[Message]:
        """The whole messages that have arrived. They may be the last, if it is no longer open."""
        try:
            while self.is_open and len(self._unread) <= _LARGEST_MESSAGE:
                if not self._own.is_intact() or not (data := self._own.socket.recv(1 << 16)):
                    raise ConnectionError
                self._unread += data
        except BlockingIOError:
            pass
        except OSError:
            self.close()
        *lines, self._unread = self._unread.split(b"\n")
        try:
            if any(map(_is_too_large, (*lines, self._unread))):
                raise ValueError
            messages = [json.loads(line) for line in lines]
            if not all(isinstance(message, dict) for message in messages):
                raise ValueError
        except (ValueError, RecursionError):
            self.close()
            return []
        return messages

    def send(self, **message: object) -> None:
        data = json.dumps(message).encode() + b"\n"
        try:
            is_usable = self.is_open and self._own.is_intact()
            if not is_usable or self._own.socket.send(data, sockets.MSG_NOSIGNAL) < len(data):
                self.close()
        except OSError:
            self.close()

    def close(self) -> None:
        self.is_open = False
        self._own.close()
