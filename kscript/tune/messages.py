"""What passes between a campaign and its workers."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from kscript.runtime.interface import Binary

Point: TypeAlias = Mapping[str, int]
"""The knobs that differ from their defaults."""
Offered: TypeAlias = Mapping[str, tuple[int, ...]]
"""The values of each knob, the default first."""
Status: TypeAlias = Literal["ok", "duplicate", "failed", "wrong", "crashed", "timeout"]


@dataclass(frozen=True, slots=True)
class Start:
    """Build and time the default schedule. A worker that needs more than `limit` seconds for a stage is ended."""

    limit: float


@dataclass(frozen=True, slots=True)
class Try:
    """Build `point`, or `trace` if there is one, and time it beside the default. `known` traces are not built again."""

    limit: float
    default: Binary
    point: Point
    known: frozenset[bytes]
    trace: str = ""


@dataclass(frozen=True, slots=True)
class Race:
    """Time the default and the finalists by turns, for about `seconds`."""

    limit: float
    default: Binary
    finalists: tuple[Binary, ...]
    seconds: float


Order: TypeAlias = Start | Try | Race


@dataclass(slots=True)
class Outcome:
    """`samples` has the seconds of one call in each round, for the default and then for each of the others."""

    status: Status = "ok"
    reason: str = ""
    error: Exception | None = None  # from the default schedule, and so the caller's to see
    point: Point = field(default_factory=dict)
    offered: Offered = field(default_factory=dict)
    trace: str = ""
    binary: Binary | None = None
    samples: list[list[float]] = field(default_factory=list)
    planning: float = 0.0  # seconds
    cost: float = 0.0  # seconds in all

    @property
    def ratio(self) -> float:
        """Its time over the default's, which was measured beside it."""
        return min(self.samples[-1]) / min(self.samples[0])


@dataclass(frozen=True, slots=True)
class Errand:
    """An executor may run a task anywhere, so it has an order for each kind of machine, and one for a new kind.

    `job` is large, and comes along only if some process may lack it. `serial` keeps Dask from merging equal tasks.
    """

    campaign: str
    serial: int
    job: bytes | None
    orders: Mapping[str, Order | None]
    start: Start | None


@dataclass(frozen=True, slots=True)
class Reply:
    """`host` names the process that ran the task, and `slots` counts the tasks that it has been seen to run at once."""

    host: str
    slots: int
    machine: str
    outcome: Outcome | None


def trace_digest(trace: str) -> bytes:
    return hashlib.blake2b(trace.encode(), digest_size=8).digest()
