"""The task that an executor runs. It hands its errand to a worker process, and keeps that process for the next one."""

import os
import signal
import socket
import threading
import time

from kscript.driver.workers import start_worker
from kscript.errors import Error
from kscript.tune.messages import Errand, Order, Outcome, Reply

_IDLE_SECONDS = 10.0  # after which a crew disbands by itself
_PASS_SECONDS = 0.05  # for which a machine with nothing to do keeps its task, or it would get all of them


class _Process:
    def __init__(self) -> None:
        self._process, self._connection = start_worker("kscript.tune.worker")
        self.machine = ""

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def _end(self) -> str:
        code = self._process.wait()
        return signal.strsignal(-code) or "a signal" if code < 0 else f"exit status {code}"

    def brief(self, job: bytes) -> None:
        try:
            self._connection.send_bytes(job)
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise Error(f"a worker process ended as it started: {self._end()}") from None
        if isinstance(answer, Exception):
            raise answer
        self.machine = answer

    def ask(self, order: Order) -> Outcome:
        try:
            self._connection.send(order)
            outcome: Outcome = self._connection.recv()
        except (EOFError, OSError):
            if self._process.wait() == -signal.SIGALRM:
                return Outcome("timeout", f"it took more than {order.limit:.3g} s")
            return Outcome("crashed", f"its process ended: {self._end()}")
        return outcome

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class _Crew:
    """The workers that this process has for one campaign."""

    def __init__(self, campaign: str, job: bytes) -> None:
        self.campaign, self.job = campaign, job
        self.idle: list[_Process] = []
        self.busy: list[_Process] = []
        self.slots = 0
        self.timer: threading.Timer | None = None

    def take(self) -> _Process:
        if self.timer:
            self.timer.cancel()
        self.idle = [process for process in self.idle if process.is_alive]
        self.busy.append(self.idle.pop() if self.idle else _Process())
        self.slots = max(self.slots, len(self.busy))
        return self.busy[-1]

    def give_back(self, process: _Process) -> None:
        self.busy.remove(process)
        self.idle.append(process)
        if not self.busy and self.campaign in _crews:
            self.timer = threading.Timer(_IDLE_SECONDS, disband, [self.campaign])
            self.timer.daemon = True
            self.timer.start()


_crews: dict[str, _Crew] = {}
_lock = threading.Lock()


def disband(campaign: str) -> None:
    """End the workers that this process has for a campaign."""
    with _lock:
        if crew := _crews.pop(campaign, None):
            if crew.timer:
                crew.timer.cancel()
            for process in (*crew.idle, *crew.busy):
                process.kill()


def run_errand(errand: Errand) -> Reply | None:
    """None asks for the job to be sent along."""
    with _lock:
        if errand.campaign not in _crews:
            if errand.job is None:
                return None
            _crews[errand.campaign] = _Crew(errand.campaign, errand.job)
        crew = _crews[errand.campaign]
        process = crew.take()
    try:
        if not process.machine:
            process.brief(crew.job)
        order = errand.orders.get(process.machine, errand.start)
        if order is None:
            time.sleep(_PASS_SECONDS)
        outcome = process.ask(order) if order else None
        return Reply(f"{socket.gethostname()} {os.getpid()}", crew.slots, process.machine, outcome)
    except BaseException:
        process.kill()  # or its answer would be taken for that to the next order
        raise
    finally:
        with _lock:
            crew.give_back(process)
