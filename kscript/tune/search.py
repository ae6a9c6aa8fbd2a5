"""A local search from the defaults. It learns what each value of a knob is worth, and tries its best guess."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, pairwise, product
from typing import NamedTuple

from kscript.tune.messages import Offered, Point

# All are differences in the logarithm of the time.
_OPTIMISM = 0.08  # about a value that has not been tried
_PER_STEP = 0.02  # for each step from the nearest value that has
_JITTER = 0.01
_FAILURE = 0.5

_PARENTS = 4
_PAIR_EVERY = 4  # Some knobs, such as the sides of a tile, only gain together.

_Key = frozenset[tuple[str, int]]


class _Visited(NamedTuple):
    cost: float
    point: Point
    offered: Offered

    def value(self, knob: str) -> int:
        return self.point.get(knob, self.offered[knob][0])

    def changed(self, changes: Point) -> Point:
        kept = {knob: value for knob, value in self.point.items() if knob not in changes}
        return kept | {knob: value for knob, value in changes.items() if value != self.offered[knob][0]}


class _Move(NamedTuple):
    parent: _Visited
    changes: Point

    @property
    def key(self) -> _Key:
        return frozenset(self.parent.changed(self.changes).items())


class Search:
    """It proposes each point once, and in the end every point. Several may be waiting for their results at a time."""

    def __init__(self, offered: Offered, is_timed: bool = True, seed: int = 0) -> None:
        """Unless the defaults' point `is_timed` already, it is the first to be proposed."""
        self._random, self._root = random.Random(seed), _Visited(0.0 if is_timed else math.inf, {}, offered)
        self._visited = [self._root]
        self._proposed: set[_Key] = {frozenset()} if is_timed else set()
        self._waiting: dict[_Key, _Move] = {}
        self._worth: defaultdict[str, dict[int, float]] = defaultdict(dict)

    def propose(self) -> Point | None:
        """None if nothing is left to try, unless results that are still to come offer more."""
        move = _Move(self._root, {}) if frozenset() not in self._proposed else self._pair() or self._single()
        if move is None:
            return None
        self._proposed.add(move.key)
        self._waiting[move.key] = move
        return move.parent.changed(move.changes)

    def retract(self, proposed: Point) -> None:
        """The point was not tried after all."""
        self._proposed.discard(key := frozenset(proposed.items()))
        self._waiting.pop(key, None)

    def tell(self, proposed: Point, ratio: float | None, point: Point, offered: Offered) -> None:
        """`ratio` is the time over the default's, or None for a failure. The rules may have used only `point`."""
        move = self._waiting.pop(frozenset(proposed.items()), _Move(self._root, {}))
        parent = move.parent
        cost = parent.cost + _FAILURE if ratio is None else math.log(ratio)
        if len(move.changes) == 1 and math.isfinite(parent.cost):
            [(knob, value)] = move.changes.items()
            self._worth[knob][value] = self._worth[knob].setdefault(parent.value(knob), 0.0) + cost - parent.cost
        self._proposed.add(frozenset(point.items()))
        self._visited.append(_Visited(cost, point, offered or parent.offered))
        self._visited.sort(key=lambda visited: visited.cost)

    def _untried(self, parent: _Visited) -> list[_Move]:
        moves = (_Move(parent, {knob: value}) for knob, values in parent.offered.items() for value in values)
        return [move for move in moves if move.key not in self._proposed]

    def _guess(self, move: _Move) -> float:
        [(knob, value)] = move.changes.items()
        order, current = sorted({*move.parent.offered[knob], move.parent.value(knob)}), move.parent.value(knob)
        worth = {current: 0.0} | self._worth[knob]
        gain = worth.get(value)
        if gain is None:
            steps = {known: abs(order.index(known) - order.index(value)) for known in worth if known in order}
            nearest = min(steps, key=steps.__getitem__)
            gain = worth[nearest] + _PER_STEP * steps[nearest] - _OPTIMISM
        crowding = _PER_STEP * sum(knob in other.changes for other in self._waiting.values())
        base = min(move.parent.cost, self._visited[0].cost + _FAILURE, 1 / _JITTER)
        return base + gain - worth[current] + crowding + self._random.gauss(0, _JITTER)

    def _single(self) -> _Move | None:
        groups = islice(filter(None, map(self._untried, self._visited)), _PARENTS)
        return min((move for group in groups for move in group), key=self._guess, default=None)

    def _nearby(self, knob: str) -> Iterator[int]:
        best = self._visited[0]
        order = sorted({*best.offered[knob], best.value(knob)})
        position = order.index(best.value(knob))
        return (value for index, value in enumerate(order) if 0 < abs(index - position) <= 2)

    def _pair(self) -> _Move | None:
        """Knobs that are listed side by side are the likeliest to depend on each other."""
        if len(self._proposed) % _PAIR_EVERY:
            return None
        best = self._visited[0]
        moves = (
            _Move(best, {first: one, second: other})
            for first, second in pairwise(best.offered)
            for one, other in product(self._nearby(first), self._nearby(second))
        )
        untried = [move for move in moves if move.key not in self._proposed]
        return self._random.choice(untried) if untried else None
