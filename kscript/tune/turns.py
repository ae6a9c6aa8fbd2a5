"""Keeps the workers of one computer from disturbing each other: many may build at once, but one times alone."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_POLL_SECONDS = 0.001


@contextmanager
def _holding(name: str, mode: int, deadline: float) -> Iterator[None]:
    """Past the deadline it goes on without the lock, so a worker that hangs holds the others up only that long."""
    with ExitStack() as stack:
        with suppress(OSError):
            path = os.path.join(tempfile.gettempdir(), f"kscript-{os.geteuid()}-{name}.lock")
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, descriptor)
            while not _lock(descriptor, mode) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        yield


def _lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def building(patience: float) -> Iterator[None]:
    """Waits until nobody times or is queueing to."""
    deadline = time.monotonic() + patience
    with ExitStack() as stack:
        with _holding("queue", fcntl.LOCK_EX, deadline):
            stack.enter_context(_holding("machine", fcntl.LOCK_SH, deadline))
        yield


@contextmanager
def timing(patience: float) -> Iterator[None]:
    """Waits for the builds that have begun, and for other timings."""
    deadline = time.monotonic() + patience
    with _holding("queue", fcntl.LOCK_SH, deadline), _holding("machine", fcntl.LOCK_EX, deadline):
        yield
