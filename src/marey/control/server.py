"""The control socket. It takes four commands, from the same user or root, and runs no code."""

from __future__ import annotations

import contextlib
import os
import time

from marey import _native
from marey.base import job as launcher
from marey.capture import control_thread, lifecycle, metadata, process_steps
from marey.control import request
from marey.control.channel import PROTOCOL_VERSION, Channel, Message
from marey.control.on_demand import AcceptedRequest, OnDemand
from marey.control.request_machine import RefusedError, RequestState
from marey.integrations import process_group
from marey.patching.private_names import accept, sockets
from marey.sources import find_sources
from marey.storage import runtime_folder

_MOST_CHANNELS = 32
_SILENCE_NS = 10 * 10**9
_CHECK_NS = 60 * 10**9
_PROGRESS_NS = 250 * 10**6


def _status(on_demand: OnDemand) -> Message:
    files = lifecycle.live_files()
    state = (
        "ring" if any(file.options.is_ring for file in files) else "recording" if files else "idle"
    )
    return {
        "protocol": PROTOCOL_VERSION,
        "version": _native.__version__,
        "rank": process_group.current_rank(),
        "has_launcher": "launcher" in launcher.environment_ranks(),
        "job": launcher.find_job(),
        "step": process_steps.current(),
        "state": state if (accepted := on_demand.accepted) is None else str(accepted.machine.state),
        "command": metadata.own_command(),
    }


class ControlServer(control_thread.ControlTask):
    def __init__(self, folder: str, on_demand: OnDemand) -> None:
        self._path = os.path.join(folder, f"{runtime_folder.own_stem()}.sock")
        self._on_demand = on_demand
        self._listener = self._listen()
        self._channels: dict[Channel, int] = {}  # With when each is dropped, if it has no request.
        self._accepted: dict[Channel, AcceptedRequest] = {}
        self._check_ns = time.monotonic_ns() + _CHECK_NS
        self._progress_ns = self._accept_from_ns = 0

    def _listen(self) -> control_thread.OwnSocket:
        listener = control_thread.OwnSocket(sockets.socket(sockets.AF_UNIX, sockets.SOCK_STREAM))
        try:
            self._unlink()  # From before an exec.
            with runtime_folder.short_address(self._path) as address:
                listener.socket.bind(address)
            listener.socket.listen(_MOST_CHANNELS)
        except OSError:
            listener.close()
            raise
        return listener

    def _unlink(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def descriptors(self) -> list[int]:
        listening = [] if self._accept_from_ns else [self._listener.descriptor]
        return [*listening, *(channel.descriptor for channel in self._channels if channel.is_open)]

    def due_ns(self) -> int:
        idle = (until for channel, until in self._channels.items() if channel not in self._accepted)
        progress_ns = self._progress_ns if self._accepted else control_thread.NEVER
        return min(self._accept_from_ns or self._check_ns, progress_ns, *idle)

    def take_turn(self) -> None:
        now_ns = time.monotonic_ns()
        if now_ns >= self._accept_from_ns:
            self._accept(now_ns)
        for channel, until_ns in list(self._channels.items()):
            messages = channel.receive()
            for message in messages:
                if channel.is_open:  # Or else it has given up, or has been cut off.
                    self._answer(channel, message)
            if not messages and now_ns >= until_ns and channel not in self._accepted:
                channel.close()
            if not channel.is_open:
                self._forget(channel)
        if now_ns >= self._progress_ns:
            self._progress_ns = now_ns + _PROGRESS_NS
            for channel, accepted in list(self._accepted.items()):
                self._tell(channel, accepted)

    def _accept(self, now_ns: int) -> None:
        self._accept_from_ns = 0
        try:
            is_due = now_ns >= self._check_ns
            self._check_ns = now_ns + _CHECK_NS if is_due else self._check_ns
            if not self._listener.is_intact() or (is_due and not os.path.exists(self._path)):
                self._listener.close()
                runtime_folder.own_folder()  # A cleaner of old files may have taken it.
                self._listener = self._listen()
            for _ in range(_MOST_CHANNELS):
                self._admit(Channel(accept(self._listener.socket)))
        except BlockingIOError:
            pass
        except OSError:  # Out of descriptors, say. Trying again at once would spin.
            self._accept_from_ns = now_ns + 10**9

    def _admit(self, channel: Channel) -> None:
        if channel.peer_uid not in (0, os.geteuid()):
            channel.close()
            return
        self._channels[channel] = time.monotonic_ns() + _SILENCE_NS
        if len(self._channels) > _MOST_CHANNELS:
            self._forget(next(each for each in self._channels if each not in self._accepted))

    def _forget(self, channel: Channel) -> None:
        channel.close()
        del self._channels[channel]
        if (accepted := self._accepted.pop(channel, None)) is not None:
            accepted.machine.cancel("whoever asked for it went away.")

    def _answer(self, channel: Channel, message: Message) -> None:
        accepted = self._accepted.get(channel)
        match message:
            case {"command": "status"}:
                channel.send(**_status(self._on_demand))
            case {"command": "capture", "request": fields} if accepted is None:
                self._capture(channel, fields)
            case {"command": "release", "step": int(step)} if (
                accepted is not None and 0 <= step < 2**62
            ):
                accepted.machine.release(step)
                self._tell(channel, accepted)
            case {"command": "stop"} if accepted is not None:
                accepted.machine.cancel("it was stopped early.")
            case {"command": "stop" | "release"}:  # Its request has just ended.
                pass
            case _:
                channel.send(refused="that is no command of this marey's.")
                channel.close()

    def _capture(self, channel: Channel, fields: object) -> None:
        try:
            wanted = request.decode(fields, find_sources())
            channel.send(state="preparing")
            accepted = self._on_demand.submit(
                wanted, lambda accepted: self._tell(channel, accepted), includes_forks=True
            )
        except (ValueError, RefusedError) as error:
            channel.send(refused=str(error))
            return
        self._accepted[channel] = accepted

    def _tell(self, channel: Channel, accepted: AcceptedRequest) -> None:
        machine = accepted.machine
        if machine.state is RequestState.DONE and machine.outcome is not None:
            self._accepted.pop(channel, None)
            channel.send(outcome=machine.outcome._asdict())
        else:
            channel.send(
                state=str(machine.state),
                step=process_steps.current(),
                first_step=machine.first_step,
                steps_taken=machine.steps_taken,
                path=accepted.local_path,
            )

    def close(self) -> None:
        self._unlink()
        self.abandon()

    def abandon(self) -> None:
        self._listener.close()
        for channel in self._channels:
            channel.close()
