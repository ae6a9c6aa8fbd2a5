"""The search on one kind of machine. Times from other kinds never reach it."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from kscript.driver.records import Record
from kscript.tune.bench import SAMPLE_SECONDS
from kscript.tune.messages import Offered, Outcome, Race, Try, trace_digest
from kscript.tune.search import Search

_MOST_FINALISTS = 5
_ROUNDS = 8  # that the last race should have time for
_LEAST_GAIN = 0.97
_SURE_GAIN = 0.67  # in one trial, which noise does not explain
_SURE_SHARE = 0.75  # of the rounds


class Verdict(NamedTuple):
    """`is_confirmed` says whether the last race took place, or was not needed."""

    winner: Outcome
    seconds: float
    default_seconds: float
    beats_default: bool
    is_confirmed: bool


def _ratio(times: Sequence[float], rival: Sequence[float]) -> float:
    return statistics.median(mine / theirs for mine, theirs in zip(times, rival, strict=True))


def is_faster(times: Sequence[float], rival: Sequence[float]) -> bool:
    """Whether it wins typically, in most rounds and at its best."""
    wins = sum(mine < theirs for mine, theirs in zip(times, rival, strict=True))
    return _ratio(times, rival) < _LEAST_GAIN and wins >= _SURE_SHARE * len(times) and min(times) < min(rival)


class Contest:
    """With a user's knobs (`offered`), only the user's schedules can win, and the one to beat has the first choices."""

    def __init__(self, default: Outcome, offered: Offered | None, stored: Record | None) -> None:
        self.default, self._is_users = default, offered is not None
        self._search = Search(default.offered) if offered is None else Search(offered, is_timed=False)
        self._timed: dict[bytes, Outcome] = {} if self._is_users else {trace_digest(default.trace): default}
        self._incumbent = None if self._is_users else default
        self._stored = self._untried = None if self._is_users else stored
        self._entrants: list[Outcome] = []
        self._race: list[list[float]] = []
        self.default_seconds = min(default.samples[0])
        self.beaten = ""  # the stored trace, once it has had its chance

    @property
    def best(self) -> Outcome | None:
        return min(self._timed.values(), key=lambda outcome: outcome.ratio, default=None)

    def shortest_times(self) -> tuple[float, float] | None:
        """Of any schedule, and of the default. On a busy machine they are steadier than the ratio of one trial."""
        seconds = min((min(outcome.samples[-1]) for outcome in self._timed.values()), default=None)
        return None if seconds is None else (seconds, self.default_seconds)

    def propose(self, limit: float) -> Try | None:
        assert self.default.binary
        known, stored, self._untried = frozenset(self._timed), self._untried, None
        if stored:
            return Try(limit, self.default.binary, stored.choices, known, stored.trace)
        point = self._search.propose()
        return None if point is None else Try(limit, self.default.binary, point, known)

    def retract(self, order: Try) -> None:
        if order.trace:
            self._untried = self._stored
        else:
            self._search.retract(order.point)

    def tell(self, order: Try, outcome: Outcome) -> None:
        if outcome.status == "ok":
            self._timed.setdefault(trace_digest(outcome.trace), outcome)
            self.default_seconds = min(self.default_seconds, *outcome.samples[0])
        timed = self._timed.get(trace_digest(outcome.trace))
        if self._is_users and not order.point:
            self._incumbent = timed
        if order.trace and (outcome.status in ("failed", "wrong") or timed is self.default):
            self.beaten = order.trace
        point = outcome.point if outcome.trace else order.point
        self._search.tell(order.point, timed.ratio if timed else None, point, outcome.offered)

    def _finalists(self, budget: float) -> list[Outcome]:
        """The best few that a quarter of the budget has time for, and those that the winner would replace."""
        ranked = sorted(self._timed.values(), key=lambda outcome: outcome.ratio)
        ranked = [outcome for outcome in ranked if self._is_users or outcome.ratio < 1]
        count = int(budget / 4 / _ROUNDS / self._turn_seconds(self.default)) - 1
        chosen = ranked[: max(1, min(count, _MOST_FINALISTS))]
        holders = self._incumbent, self._stored and self._timed.get(trace_digest(self._stored.trace))
        unique = {id(outcome): outcome for outcome in (*chosen, *holders) if outcome and outcome is not self.default}
        return list(unique.values())

    def _turn_seconds(self, outcome: Outcome) -> float:
        return 2 * max(self.default_seconds * outcome.ratio, SAMPLE_SECONDS)

    def race_seconds(self, budget: float) -> float:
        one_round = sum(map(self._turn_seconds, (self.default, *self._finalists(budget))))
        return max(min(budget * 0.08, 2.0), min(_ROUNDS * one_round, budget / 3))

    def final_race(self, budget: float, seconds: float, limit: float) -> Race | None:
        """None if it has been run, or has no entrants."""
        self._entrants = self._entrants or self._finalists(budget)
        if self._race or not self._entrants:
            return None
        assert self.default.binary
        binaries = tuple(outcome.binary for outcome in self._entrants if outcome.binary)
        return Race(limit + 2 * seconds, self.default.binary, binaries, seconds)

    def tell_race(self, outcome: Outcome) -> None:
        self._race = self._race or outcome.samples
        if self._race and self._stored and any(each.trace == self._stored.trace for each in self._entrants):
            self.beaten = self._stored.trace

    def verdict(self) -> Verdict | None:
        """None if none of a user's schedules worked."""
        if self._race:
            return self._judge_race()
        if (best := self.best) is None:
            return None
        if self._incumbent and best.ratio > _SURE_GAIN * self._incumbent.ratio:
            best = self._incumbent
        is_unopposed = best is self.default and not any(each.ratio < 1 for each in self._timed.values())
        return Verdict(best, self.default_seconds * best.ratio, self.default_seconds, False, is_unopposed)

    def _judge_race(self) -> Verdict:
        """The best of several is partly lucky, so the early rounds choose it and the later ones must confirm it."""
        runners, default = [self.default, *self._entrants], self._race[0]
        split = len(default) // 2 if len(runners) > 2 else 0
        winner = min(
            range(1, len(runners)), key=lambda at: _ratio(self._race[at][: split or None], default[: split or None])
        )
        for at, runner in enumerate(runners):
            if runner is self._incumbent and not is_faster(self._race[winner][split:], self._race[at][split:]):
                winner = at
        times, default, typical = self._race[winner][split:], default[split:], statistics.median(default)
        return Verdict(runners[winner], typical * _ratio(times, default), typical, is_faster(times, default), True)
