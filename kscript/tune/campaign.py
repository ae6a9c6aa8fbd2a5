"""One call of `ks.tune`: it keeps an executor busy for the budget, and gives each result to its machine's contest."""

import itertools
import statistics
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from typing import Any

from kscript.driver.records import Record
from kscript.errors import Error
from kscript.tune.contest import Contest
from kscript.tune.crew import disband, run_errand
from kscript.tune.messages import Errand, Order, Outcome, Race, Reply, Start, Try
from kscript.tune.report import Progress, Trial
from kscript.tune.spaces import UserSpace

_REFRESH_SECONDS = 0.1
_OVERTIME = 0.12  # of the budget, for a last race that is late
_HURRIED_RACE_SECONDS, _HURRIED_WAIT_SECONDS = 0.25, 1.5  # after Ctrl-C
_MOST_ERRORS = 8  # in a row, from the executor itself


class Campaign:
    """It starts with `width` tasks at a time. If it `widens`, it adds more for as long as the executor takes them."""

    def __init__(
        self,
        job: bytes,
        space: UserSpace | None,
        stored: Callable[[str], Record | None],
        started: float,
        budget: float,
        timeout: float | None,
        progress: Progress,
    ) -> None:
        self._job, self._space, self._stored, self._progress = job, space, stored, progress
        self._started, self._budget, self._timeout = started, budget, timeout
        self._name, self._serials = uuid.uuid4().hex, itertools.count()
        self._pending: dict[Future[Reply | None], Mapping[str, Order | None]] = {}
        self._slots: dict[str, int] = {}
        self._unusable: set[str] = set()
        self._costs: list[float] = []
        self._jobs_owed = self._errors_in_a_row = 0
        self.contests: dict[str, Contest] = {}
        self.trials: list[Trial] = []
        self.error: BaseException | None = None
        self.interrupted = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def run(self, executor: Executor, width: int, widens: bool) -> None:
        self._jobs_owed = width
        try:
            try:
                self._search(executor, width, widens)
            except KeyboardInterrupt:
                self.interrupted = True
            self._confirm(executor)
        except KeyboardInterrupt:
            self.interrupted = True
        except BrokenExecutor as error:
            self.error = error
        finally:
            for future in self._pending:
                future.cancel()
            disband(self._name)
            self._progress.close()

    def _limit(self, contest: Contest) -> float:
        return self._timeout or max(1.0, self._budget / 10, 5 * contest.default.cost)

    def _race_seconds(self) -> float:
        return max((contest.race_seconds(self._budget) for contest in self.contests.values()), default=0.0)

    def _replay_seconds(self) -> float:
        """For making a `Schedule` of the winner's trace."""
        return max((contest.default.planning for contest in self.contests.values()), default=0.0)

    def _until_race(self) -> float:
        return self._budget - self._replay_seconds() - self._race_seconds() - self.elapsed

    def _search(self, executor: Executor, width: int, widens: bool) -> None:
        while self._until_race() > 0 and self._errors_in_a_row < _MOST_ERRORS:
            slots = sum(self._slots.values())
            wanted = max(width, slots + (slots + 1) // 2) if widens else width
            has_time = self._until_race() > statistics.median(self._costs or [0])
            while has_time and len(self._pending) < wanted and (self.contests or not self._unusable):
                orders = {name: contest.propose(self._limit(contest)) for name, contest in self.contests.items()}
                if self.contests and not any(orders.values()):
                    break
                self._submit(executor, orders, Start(self._budget - self.elapsed + _REFRESH_SECONDS))
            if not self._pending:
                return
            self._collect(self._until_race())

    def _confirm(self, executor: Executor) -> None:
        """Race each contest's finalists against the default."""
        seconds, end = self._race_seconds(), self._budget * (1 + _OVERTIME) - self._replay_seconds()
        if self.interrupted:
            seconds, end = min(seconds, _HURRIED_RACE_SECONDS), min(end, self.elapsed + _HURRIED_WAIT_SECONDS)
            while self.contests and self._pending and self.elapsed < end - _HURRIED_WAIT_SECONDS / 2:
                self._collect(_REFRESH_SECONDS)
        for future in self._pending:
            future.cancel()
        self._pending.clear()
        while self.elapsed < end and self._errors_in_a_row < _MOST_ERRORS:
            races = {
                name: contest.final_race(self._budget, seconds, self._limit(contest))
                for name, contest in self.contests.items()
            }
            if not any(races.values()):
                return
            while len(self._pending) < (1 if len(races) == 1 else sum(self._slots.values())):
                self._submit(executor, races, None)
            self._collect(end - self.elapsed)

    def _submit(self, executor: Executor, orders: Mapping[str, Order | None], start: Start | None) -> None:
        job, self._jobs_owed = self._job if self._jobs_owed else None, max(self._jobs_owed - 1, 0)
        orders = {**orders, **dict.fromkeys(self._unusable)}
        errand = Errand(self._name, next(self._serials), job, orders, start)
        self._pending[executor.submit(run_errand, errand)] = orders

    def _collect(self, seconds: float) -> None:
        for future in wait(self._pending, min(seconds, _REFRESH_SECONDS), FIRST_COMPLETED).done:
            orders, reply = self._pending.pop(future), self._reply(future)
            for machine, order in orders.items():
                if isinstance(order, Try) and not (reply and reply.machine == machine):
                    self.contests[machine].retract(order)
            if reply and reply.outcome:
                self._take(reply.machine, orders.get(reply.machine), reply.outcome)
        leader = next(iter(self.contests.values()), None)
        self._progress.show(self.elapsed, len(self.trials), leader.shortest_times() if leader else None)

    def _reply(self, future: Future[Reply | None]) -> Reply | None:
        if error := Error("the executor cancelled a task") if future.cancelled() else future.exception():
            self.error, self._errors_in_a_row = error, self._errors_in_a_row + 1
            return None
        if reply := future.result():
            self._slots[reply.host], self._errors_in_a_row = reply.slots, 0
        else:
            self._jobs_owed += 1
        return reply

    def _take(self, machine: str, order: Order | None, outcome: Outcome) -> None:
        if isinstance(order, Try):
            self.contests[machine].tell(order, outcome)
            speedup = 1 / outcome.ratio if outcome.status == "ok" else None
            choices = self.choices(outcome.point if outcome.trace else order.point)
            self.trials.append(Trial(self.elapsed, machine, choices, outcome.status, speedup, outcome.reason))
            self._costs += [outcome.cost] * (outcome.status == "ok")
        elif isinstance(order, Race):
            self.contests[machine].tell_race(outcome)
        elif machine not in self.contests:
            if outcome.status == "ok":
                offered = self._space.offered if self._space else None
                self.contests[machine] = Contest(outcome, offered, self._stored(machine))
            elif outcome.status != "timeout":
                self._unusable.add(machine)
                self.error = outcome.error or Error(f"the default schedule cannot be run: {outcome.reason}")

    def choices(self, point: Mapping[str, int]) -> Mapping[str, Any]:
        return self._space.values(point) if self._space else point
