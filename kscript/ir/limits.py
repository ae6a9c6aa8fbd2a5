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
_OBJECTS_PER_COLLECTION = 500_000
_depth_lock = threading.RLock()
# A fork waits for the compile in progress, whose thread would never release the lock in the child.
os.register_at_fork(before=_depth_lock.acquire, after_in_parent=_depth_lock.release, after_in_child=_depth_lock.release)


@contextmanager
def rare_collections() -> Iterator[None]:
    """Run the cycle collector less often: the compiler makes many objects and few cycles."""
    young, *older = gc.get_threshold()
    is_frequent = 0 < young < _OBJECTS_PER_COLLECTION  # unless another thread has been here, and will restore it
    if is_frequent:
        gc.set_threshold(_OBJECTS_PER_COLLECTION, *older)
    try:
        yield
    finally:
        if is_frequent:
            gc.set_threshold(young, *older)


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Let the recursive passes reach `MAX_EXPRESSION_DEPTH`. One thread compiles at a time."""
    with _depth_lock, rare_collections():
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _FRAMES_PER_LEVEL * MAX_EXPRESSION_DEPTH))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
