"""The process that builds and runs candidates. Whatever one of them does, only this process suffers."""

import gc
import pickle
import resource
import signal
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection

from kscript.driver.compiled import Compiled
from kscript.driver.records import machine_name
from kscript.driver.threads import set_num_threads
from kscript.driver.workers import parent
from kscript.ir.limits import deep_recursion
from kscript.runtime.interface import Binary
from kscript.schedule.scheduler import Scheduler
from kscript.schedule.trace import Trace
from kscript.target import as_target
from kscript.tune import turns
from kscript.tune.bench import Bench
from kscript.tune.job import Job
from kscript.tune.messages import Order, Outcome, Race, Start, Try, trace_digest
from kscript.tune.spaces import Planned, UserSpace, by_rules

_TRIAL_SECONDS, _TRIAL_ROUNDS = 0.04, 4
_RACE_ROUNDS = 60
_START_PATIENCE = 0.5
_YOUNG_OBJECTS = 50_000  # The compiler makes many objects and few cycles.


@contextmanager
def _stage(turn: AbstractContextManager[None], limit: float) -> Iterator[None]:
    """The alarm has no handler, so it ends the process even inside native code."""
    with turn:
        signal.setitimer(signal.ITIMER_REAL, limit)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


class Worker:
    def __init__(self, job: Job) -> None:
        if job.threads:
            set_num_threads(job.threads)
        self._job, self._target = job, as_target(job.target)
        self._space: UserSpace | None = pickle.loads(job.user_space) if job.user_space else None
        self._bench: Bench | None = None
        self._default: Compiled | None = None
        self.machine = machine_name(self._target)

    @property
    def bench(self) -> Bench:
        self._bench = self._bench or Bench(self._job, self._target)
        return self._bench

    def _default_code(self, binary: Binary) -> Compiled:
        if self._default is None:
            code = self.bench.load(binary)
            self.bench.check(code)
            self._default = code
        return self._default

    def _plan(self, order: Start | Try, outcome: Outcome) -> Scheduler:
        job, started = self._job, time.monotonic()
        point = order.point if isinstance(order, Try) else {}
        if isinstance(order, Try) and self._space:
            planned = self._space.plan(job.function, point)
        else:
            planned = by_rules(job.function, self._target, job.sizes, point)
        if isinstance(order, Try) and order.trace and order.trace != planned.sch.trace.to_json():
            planned = Planned(Trace.from_json(order.trace).apply(Scheduler(job.function)), planned.offered)
        outcome.offered, outcome.trace = planned.offered, planned.sch.trace.to_json()
        outcome.point = {
            name: point[name] for name in point if point[name] != planned.offered.get(name, [point[name]])[0]
        }
        outcome.planning = time.monotonic() - started
        return planned.sch

    def _start(self, order: Start, outcome: Outcome) -> None:
        with _stage(turns.building(_START_PATIENCE), order.limit), deep_recursion():
            outcome.binary = self.bench.generate(self._plan(order, outcome).function)
            default = self._default_code(outcome.binary)
        with _stage(turns.timing(_START_PATIENCE), order.limit):
            outcome.samples = self.bench.race([default], _TRIAL_SECONDS, _TRIAL_ROUNDS)

    def _try(self, order: Try, outcome: Outcome) -> None:
        with _stage(turns.building(order.limit / 2), order.limit), deep_recursion():
            sch = self._plan(order, outcome)
            if trace_digest(outcome.trace) in order.known:
                outcome.status = "duplicate"
                return
            outcome.binary = self.bench.generate(sch.function)
            codes = [self._default_code(order.default), self.bench.load(outcome.binary)]
            outcome.reason = self.bench.check(codes[1])
        if outcome.reason:
            outcome.status = "wrong"
            return
        with _stage(turns.timing(order.limit / 2), order.limit):
            outcome.samples = self.bench.race(codes, _TRIAL_SECONDS, _TRIAL_ROUNDS)

    def _race(self, order: Race, outcome: Outcome) -> None:
        with _stage(turns.timing(order.seconds / 2), order.limit):
            codes = [self._default_code(order.default), *map(self.bench.load, order.finalists)]
            outcome.samples = self.bench.race(codes, order.seconds, _RACE_ROUNDS)

    def carry_out(self, order: Order) -> Outcome:
        outcome, started = Outcome(), time.monotonic()
        try:
            match order:
                case Start():
                    self._start(order, outcome)
                case Try():
                    self._try(order, outcome)
                case Race():
                    self._race(order, outcome)
        except Exception as error:  # from a user's function too, so it can be anything
            outcome.status, outcome.reason = "failed", f"{type(error).__name__}: {error}"
            outcome.error = error if isinstance(order, Start) else None
        outcome.cost = time.monotonic() - started
        return outcome


def serve(connection: Connection) -> None:
    """Takes a job and names this machine, then answers each order with its outcome."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.set_threshold(_YOUNG_OBJECTS)
    with suppress(EOFError, ConnectionError):
        try:
            with deep_recursion():
                worker = Worker(connection.recv())
        except (ImportError, AttributeError, ValueError) as error:
            connection.send(error)
            return
        connection.send(worker.machine)
        while True:
            connection.send(worker.carry_out(connection.recv()))


if __name__ == "__main__":
    serve(parent())
