"""Takes one request through several processes, for `marey attach`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from marey.control.channel import Message
from marey.control.request import Request
from marey.operate import attach_workers, client
from marey.operate.client import Target
from marey.operate.targets import ANSWER_SECONDS, why_no_answer

_PREPARE_SECONDS = 600  # It may have to compile the torch bridge, twice.
_FINISH_SECONDS = 60
_PACE_SECONDS = 0.1
_MARGIN_SECONDS = 0.3
_LOOK_AGAIN_SECONDS = 0.25


class Attachment:
    def __init__(
        self, targets: Sequence[Target], on_progress: Callable[[Attachment], None]
    ) -> None:
        self.targets = targets
        self.news: dict[Target, Message] = {target: {} for target in targets}
        self._on_progress = on_progress
        self._heard_at = dict.fromkeys(targets, time.monotonic())
        self._asked: list[Target] = []
        self._made_ns = time.time_ns()
        self.leaders = {target: leader for target in targets if (leader := self._leader_of(target))}

    def _leader_of(self, target: Target) -> Target | None:
        """One that takes no steps, as a DataLoader's worker, records along with its parent."""
        above = [
            other
            for other in self.targets
            if other.pid in target.ancestors
            and target.status["rank"] in (None, other.status["rank"])
        ]
        if target.status["step"] or not above:
            return None
        nearest_first = sorted(above, key=lambda other: target.ancestors.index(other.pid))
        return next((other for other in nearest_first if other.status["step"]), nearest_first[-1])

    def start(self, request: Request) -> None:
        leaders = [target for target in self.targets if target not in self.leaders]
        if request.steps and any(each.status["step"] for each in leaders):
            # A parent that takes no steps, while those under it do, only launched them.
            parents = {pid for each in leaders for pid in each.ancestors}
            leaders = [each for each in leaders if each.status["step"] or each.pid not in parents]
        # Several are held until all are ready, unless the request itself says when to start.
        is_held = len(self.targets) > 1 and not request.start_step and not request.start_at_ns
        for target in leaders:
            self._ask(target, request._replace(is_held=is_held))
        self._wait_until_prepared()
        warm_at = time.monotonic() + request.warmup_ns / 1e9
        for target, leader in self.leaders.items():
            if (path := self.news[leader].get("path")) and not self.has_ended(leader):
                self._ask(target, Request(request.folder, request.options, leader_path=path))
        self._wait_until_prepared()
        if is_held:
            self._wait_until(warm_at)
            first_steps = self._first_steps(_jobs_of(leaders), request) if request.steps else {}
            for target in leaders:
                target.send(command="release", step=first_steps.get(target, 0))

    def _ask(self, target: Target, request: Request) -> None:
        self._asked.append(target)
        self._heard_at[target] = time.monotonic()
        target.connect()  # The first connection may have been dropped as idle.
        target.send(command="capture", request=request.encode())

    def _wait_until_prepared(self) -> None:
        self._wait(lambda target: "path" in self.news[target], _PREPARE_SECONDS)

    def _wait_until(self, moment: float) -> None:
        self._wait(lambda target: time.monotonic() >= moment, _FINISH_SECONDS)

    def _first_steps(self, groups: list[list[Target]], request: Request) -> dict[Target, int]:
        """Ranks start at one step, far enough ahead that each hears of it in time."""
        if not groups:
            return {}
        ranks = [target for group in groups for target in group]
        began = time.monotonic()
        before = self._ask_steps(ranks)
        time.sleep(_PACE_SECONDS)
        steps = self._ask_steps(ranks)
        seconds = time.monotonic() - began
        first_steps: dict[Target, int] = {}
        for group in groups:
            pace = max(steps[each] - before[each] for each in group) / seconds
            margin = 2 + math.ceil(pace * (_MARGIN_SECONDS + seconds - _PACE_SECONDS))
            first = max(steps[each] for each in group) + margin + request.warmup_steps
            first += (request.round_offset - first) % request.round_up
            first_steps |= dict.fromkeys(group, first)
        return first_steps

    def _ask_steps(self, ranks: list[Target]) -> dict[Target, int]:
        for target in ranks:
            self._heard_at[target] = time.monotonic()
            self.news[target].pop("rank", None)
            target.send(command="status")
        self._wait(lambda each: each not in ranks or "rank" in self.news[each], _FINISH_SECONDS)
        return {each: (each.status | self.news[each])["step"] for each in ranks}

    def has_ended(self, target: Target) -> bool:
        news = self.news[target]
        return "outcome" in news or "refused" in news or not target.is_connected

    def _wait(self, is_ready: Callable[[Target], bool], patience_seconds: float) -> None:
        """Gives up on a process that says nothing for that long."""

        def waited_for() -> list[Target]:
            return [each for each in self._asked if not self.has_ended(each) and not is_ready(each)]

        def on_message(target: Target, message: Message) -> None:
            self.news[target] |= message
            self._heard_at[target] = time.monotonic()

        while waited_for():
            client.exchange(self._asked, on_message, lambda: not waited_for(), 0.1)
            self._on_progress(self)
            for target in waited_for():
                patience = patience_seconds if self.news[target] else ANSWER_SECONDS
                if time.monotonic() > self._heard_at[target] + patience:
                    self.news[target]["silence"] = why_no_answer(target)
                    target.hang_up()

    def wait_for_a_step(self, choose_again: Callable[[], list[Target]]) -> list[Target]:
        """Before a job's first step, a launcher looks like the process that will take it.

        Returns whom to ask instead, if the step comes from another process.
        """
        leaders = [each for each in self._asked if each not in self.leaders]
        while not all(map(self.has_ended, leaders)):
            self._wait_until(time.monotonic() + _LOOK_AGAIN_SECONDS)
            if any((each.status | self.news[each])["step"] for each in leaders):
                break
            chosen = choose_again()
            stepping = {each.pid for each in chosen if each.status["step"]}
            if stepping and stepping.isdisjoint(each.pid for each in leaders):
                return chosen
            for target in chosen:
                target.hang_up()
        return []

    def wait(self, step_timeout_seconds: float) -> None:
        self._wait(lambda target: False, max(_FINISH_SECONDS, step_timeout_seconds))

    def stop(self) -> None:
        for target in self._asked:
            self._heard_at[target] = time.monotonic()
            target.send(command="stop")
        self._wait(lambda target: False, _FINISH_SECONDS)

    def has_recorded(self, target: Target) -> bool:
        """One that was cut off may have."""
        news = self.news[target]
        return "refused" not in news and news.get("outcome", {}).get("has_events", True)

    def close(self, folder: str) -> None:
        for target in self.targets:
            target.hang_up()
        is_kept = any(self.has_recorded(each) for each in self._asked if each not in self.leaders)
        pids = [each.pid for each in self._asked if "outcome" in self.news[each]]
        attach_workers.settle(folder, pids, self._made_ns, is_kept=is_kept)

    @property
    def asked(self) -> list[Target]:
        return sorted(self._asked, key=lambda each: (each.status["rank"] or 0, each.pid))


def _jobs_of(leaders: Sequence[Target]) -> list[list[Target]]:
    """The groups of ranks that should record the same steps."""
    groups: dict[object, list[Target]] = {}
    ranks = {target.pid: target for target in leaders if target.status["rank"] is not None}
    for target in ranks.values():
        # Rank 0 may have started the others itself.
        launcher = next((pid for pid in target.ancestors if pid not in ranks), 0)
        groups.setdefault(target.status["job"] or launcher, []).append(target)
    return [group for group in groups.values() if len(group) > 1]
