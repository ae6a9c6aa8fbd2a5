"""The stated limits on a kernel's size. Past one, the compiler refuses at once."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_RANK = 32
MAX_STATEMENT_DEPTH = 64
MAX_EXPRESSION_DEPTH = 1000
MAX_INLINE_DEPTH = 32
MAX_NODES = 200_000  # in one kernel, after inlining
MAX_UNROLLED_COPIES = 4096  # of one statement, over all the unrolled loops around it
MAX_INDEX_SCALAR = 1 << 47  # integer scalars that take part in index arithmetic, which must not wrap

_FRAMES_PER_LEVEL = 12
_OBJECTS_PER_COLLECTION = 50_000
_depth_lock = threading.RLock()
# A fork waits for the compile in progress, whose thread would never release the lock in the child.
os.register_at_fork(before=_depth_lock.acquire, after_in_parent=_depth_lock.release, after_in_child=_depth_lock.release)


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Let the recursive passes reach `MAX_EXPRESSION_DEPTH`. One thread compiles at a time.

    The cycle collector runs less often meanwhile: the passes make many objects and few cycles.
    """
    with _depth_lock:
        limit, (young, *older) = sys.getrecursionlimit(), gc.get_threshold()
        gc.set_threshold(young and max(young, _OBJECTS_PER_COLLECTION), *older)
        sys.setrecursionlimit(max(limit, _FRAMES_PER_LEVEL * MAX_EXPRESSION_DEPTH))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
            gc.set_threshold(young, *older)
