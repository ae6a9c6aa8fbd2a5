"""Queues that run kernels, copies and host functions in the background, and the events that order them."""

import contextvars
import json
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from kscript.runtime.device import device_named
from kscript.runtime.files import FilePath, replace_file

TIMELINE_TASKS = 50_000
_IDLE_SECONDS = 0.05  # after which a queue's thread ends, so that it never holds up the interpreter's exit for long

_Task = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any], tuple["Event", ...], contextvars.Context]
_queues: "weakref.WeakSet[Queue]" = weakref.WeakSet()


class Event:
    """A submitted task. It is `cancelled` if one that it came after failed, and then raises that one's error."""

    __slots__ = ("__weakref__", "_error", "_queue", "_seconds", "_task", "_unfinished", "_value", "cancelled", "done")

    def __init__(self, queue: "Queue", task: _Task) -> None:
        self.done = self.cancelled = False
        self._queue = queue
        self._task: _Task | None = task
        self._value: Any = None
        self._error: BaseException | None = None
        self._seconds = 0.0
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def __repr__(self) -> str:
        ending = "cancelled" if self.cancelled else "done" if self._error is None else f"failed with {self._error!r}"
        return f"<event on {self._queue.device}: {ending if self.done else 'pending'}>"

    def _finish(self, error: BaseException | None) -> None:
        self._error, self._task, self.done = error, None, True
        self._unfinished.release()

    def _block(self, timeout: float | None = None) -> None:
        if not self.done:
            if not self._unfinished.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
                raise TimeoutError(f"the task is not done after {timeout} s")
            self._unfinished.release()

    def wait(self, timeout: float | None = None) -> None:
        """Return when the task is done, or raise its error, or `TimeoutError` after `timeout` seconds."""
        if not self.done:
            self._queue._work_towards(self, may_run=timeout is None)
            self._block(timeout)
        if self._error is not None:
            self._queue._report(self._error)
            raise self._error

    def result(self, timeout: float | None = None) -> Any:
        """Wait, and give what the task returned."""
        self.wait(timeout)
        return self._value

    @property
    def elapsed(self) -> float:
        """Wait, and give the seconds that the task ran for."""
        self.wait()
        return self._seconds


class Queue:
    """Runs tasks one at a time, in the order of submission. Different queues run side by side."""

    def __init__(self, device: str = "cpu") -> None:
        home = device_named(device)
        self.device = device
        self._stream: AbstractContextManager[object] = nullcontext() if home is None else home.new_stream()
        self._timeline: deque[tuple[str, float, float]] = deque(maxlen=TIMELINE_TASKS)
        self._unreported: dict[int, BaseException] = {}
        self._reset()
        _queues.add(self)
        weakref.finalize(self, _log_unreported, self._unreported)

    def __repr__(self) -> str:
        return f"<queue on {self.device} with {len(self._pending)} pending>"

    def _reset(self) -> None:
        self._pending: deque[Event] = deque()  # the first may be running
        self._turn = threading.Lock()  # held while running a task
        self._running_thread = 0
        self._news = threading.Condition(threading.Lock())
        self._has_thread = False

    def submit(
        self, fn: Callable[..., Any], /, *args: Any, after: Event | Iterable[Event] | None = None, **kwargs: Any
    ) -> Event:
        """Run `fn(*args, **kwargs)` once this queue's earlier tasks and the events `after` are done."""
        earlier = (after,) if isinstance(after, Event) else tuple(after or ())
        for event in earlier:
            if not isinstance(event, Event):
                raise TypeError(f"after takes the events that submit gives, but got {event!r}")
        if not callable(fn):
            got = f"a {type(fn).__name__}{'; submit its .build()' * hasattr(fn, 'build')}"
            raise TypeError(f"a task is a kernel or a function, followed by its arguments, but got {got}")
        if hasattr(type(fn), "for_call"):
            fn = fn.for_call(self.device, args, kwargs)  # type: ignore[attr-defined]
        event = Event(self, (fn, args, kwargs, earlier, contextvars.copy_context()))
        with self._news:
            if self._has_thread:
                self._news.notify()
            else:
                threading.Thread(target=self._serve, name=f"kscript queue on {self.device}", daemon=False).start()
                self._has_thread = True
            self._pending.append(event)
        return event

    def _serve(self) -> None:
        while True:
            with self._news:
                if not self._pending and not self._news.wait(_IDLE_SECONDS) and not self._pending:
                    self._has_thread = False
                    return
            with self._turn:
                while self._pending:
                    self._run_first()

    def _work_towards(self, event: Event, may_run: bool) -> None:
        """A thread that would only wait runs the tasks itself, which saves waking another and being woken by it."""
        if self._running_thread == threading.get_ident():
            raise RuntimeError("a task cannot wait for itself, or for a later task of its own queue")
        if may_run and self._turn.acquire(blocking=False):
            try:
                while not event.done:
                    if isinstance(error := self._run_first(), KeyboardInterrupt):
                        self._report(error)
                        raise error
            finally:
                self._turn.release()

    def _run_first(self) -> BaseException | None:
        event, error = self._pending[0], None
        assert event._task is not None
        fn, args, kwargs, earlier, context = event._task
        for other in earlier:
            other._block()  # Ctrl-C here leaves the task pending.
            if (error := other._error) is not None:
                event.cancelled = True
                break
        try:
            self._running_thread = threading.get_ident()
            if error is None:
                start = time.perf_counter()
                with self._stream:
                    event._value = context.run(fn, *args, **kwargs)
                event._seconds = time.perf_counter() - start
                self._timeline.append((getattr(fn, "__name__", type(fn).__name__), start, event._seconds))
        except BaseException as raised:
            error = raised
        self._running_thread = 0
        if error is not None:
            self._unreported[id(error)] = error
        del fn, args, kwargs
        self._pending.popleft()
        event._finish(error)
        return error

    def _report(self, error: BaseException) -> None:
        self._unreported.pop(id(error), None)

    def wait(self) -> None:
        """Wait for every task so far, and raise the first error that no wait on this queue has raised yet."""
        if pending := self._pending.copy():
            self._work_towards(pending[-1], may_run=True)
            pending[-1]._block()
        for error in list(self._unreported.values()):
            self._report(error)
            raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.wait()

    def save_timeline(self, path: FilePath, *others: "Queue") -> None:
        """Write the finished tasks of this queue and of `others` in Chrome's trace format, a row for each queue."""
        events: list[dict[str, object]] = []
        for row, queue in enumerate((self, *others)):
            place = {"pid": os.getpid(), "tid": row}
            events.append({"ph": "M", "name": "thread_name", "args": {"name": f"{queue.device} queue {row}"}, **place})
            for name, start, seconds in queue._timeline.copy():
                events.append({"ph": "X", "name": name, "ts": start * 1e6, "dur": seconds * 1e6, **place})
        replace_file(path, [json.dumps({"traceEvents": events}).encode()])


def _log_unreported(errors: dict[int, BaseException]) -> None:
    for error in errors.values():
        import logging

        logging.getLogger("kscript").error("a queued task failed, and nothing waited for it", exc_info=error)


def _abandon_tasks() -> None:
    for queue in _queues:
        for event in queue._pending:
            event._unfinished = threading.Lock()
            event._unfinished.acquire()
            event._finish(RuntimeError("this task belongs to the process that this one was forked from"))
        queue._reset()


os.register_at_fork(after_in_child=_abandon_tasks)
