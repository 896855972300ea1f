"""The options of `marey attach` that say when to record, and for how long."""

from __future__ import annotations

import datetime
import re
import time
from typing import NamedTuple

from marey.base import options
from marey.base.units import parse_duration_ns
from marey.cli.recording_options import parse_length_ns
from marey.control.request import Request


class AttachWindow(NamedTuple):
    duration: str | None = None
    steps: str | None = None
    warmup: str | None = None
    delay: str | None = None
    start_at: str | None = None
    round_up: int | None = None
    timeout: str | None = None

    def applied_to(self, request: Request) -> Request:
        """A delay counts from now. Raises ValueError."""
        return self._with_warmup(self._with_start(self._with_length(request)))

    def _with_length(self, request: Request) -> Request:
        if self.timeout is not None:
            request = request._replace(step_timeout_ns=parse_length_ns("--timeout", self.timeout))
        if self.duration is not None and self.steps is not None:
            raise ValueError("--steps cannot be used with --duration. Choose one way.")
        if self.duration is not None:
            duration_ns = parse_length_ns("--duration", self.duration)
            return request._replace(duration_ns=duration_ns, steps=0, start_step=0, is_exact=False)
        if self.steps is not None:
            first, end = options.parse_steps("--steps", self.steps)
            return request._replace(steps=end - first, start_step=first, is_exact=":" in self.steps)
        return request

    def _with_start(self, request: Request) -> Request:
        if self.round_up is not None:
            if not request.steps or request.is_exact:
                raise ValueError("--round-up moves the start of --steps N. Add that.")
            request = request._replace(round_up=self.round_up, round_offset=0)
        if self.delay is not None and self.start_at is not None:
            raise ValueError("--delay cannot be used with --start-at. Choose one way.")
        if self.delay is not None:
            delay_ns = parse_duration_ns("--delay", self.delay)
            return request._replace(start_at_ns=time.time_ns() + delay_ns if delay_ns else 0)
        if self.start_at is not None:
            return request._replace(start_at_ns=_parse_moment_ns(self.start_at))
        return request

    def _with_warmup(self, request: Request) -> Request:
        if self.warmup is None:
            return request
        if request.steps and re.fullmatch(r"\s*\d{1,9}\s*", self.warmup):
            return request._replace(warmup_steps=int(self.warmup))
        return request._replace(warmup_ns=parse_duration_ns("--warmup", self.warmup))


def _parse_moment_ns(start_at: str) -> int:
    text = start_at.strip()
    try:
        if re.fullmatch(r"@?\d{9,10}(\.\d*)?", text):
            seconds = float(text.lstrip("@"))
        elif re.fullmatch(r"\d{13}", text):  # Milliseconds, as dyno takes them.
            seconds = int(text) / 1000
        elif re.match(r"\d\d?:", text):
            clock = datetime.time.fromisoformat(text if text[2] == ":" else f"0{text}")
            today = datetime.datetime.now(clock.tzinfo).date()
            seconds = datetime.datetime.combine(today, clock).timestamp()
        else:
            seconds = datetime.datetime.fromisoformat(text).timestamp()
        if seconds >= 2**62 / 1e9:
            raise ValueError
    except (ValueError, OverflowError, IndexError):
        raise ValueError(
            f"--start-at cannot be {start_at!r}. Give a time such as 14:30:05, "
            "2030-01-31T14:30:05Z, or Unix seconds."
        ) from None
    return round(seconds * 1e6) * 1000
