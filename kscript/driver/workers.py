"""Worker processes, and compiling many kernels in them: side by side, and in memory that is given back afterwards.

They are plain subprocesses. `multiprocessing` would run the user's script again, and cannot start one from a daemon.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from kscript.driver.compiled import Compiled
from kscript.driver.threads import get_num_threads
from kscript.ir.limits import deep_recursion

MOST_WORKERS = 8
_KERNELS_PER_WORKER = 6  # that repay its start


def start_worker(module: str, **environment: str) -> tuple[subprocess.Popen[bytes], Connection]:
    """Run a module, which finds the other end of the connection with `parent`. Ctrl-C does not reach it."""
    ours, theirs = Pipe()
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | environment,
            start_new_session=True,
        )
    return process, ours


def parent() -> Connection:
    return Connection(int(sys.argv[1]))


def _prepared_by_workers(kernels: Sequence[Compiled], count: int) -> Iterator[Compiled]:
    """The largest go first, so that the workers end together."""
    with ExitStack() as stack:
        idle: list[Any] = []
        busy: dict[Any, Compiled] = {}
        for _ in range(count):
            process, connection = start_worker(__name__, KSCRIPT_NUM_THREADS=str(get_num_threads()))
            stack.enter_context(process)
            stack.callback(process.kill)
            idle.append(stack.enter_context(connection))
        with deep_recursion():
            waiting = sorted(((pickle.dumps(kernel), kernel) for kernel in kernels), key=lambda pair: len(pair[0]))
        while waiting or busy:
            while idle and waiting:
                connection = idle.pop()
                data, busy[connection] = waiting.pop()
                connection.send_bytes(data)
            idle = list[Any](wait(busy))
            for done in idle:
                busy[done].adopt(done.recv())
                yield busy.pop(done)


def prepared(kernels: Sequence[Compiled]) -> Iterator[Compiled]:
    """Compile each for dense arguments, and yield it. If a worker fails, this process takes over and shows why."""
    left = dict.fromkeys(kernels)
    missing = [kernel for kernel in left if not kernel.known_variants(kernel.dense)]
    if (count := min(get_num_threads(), MOST_WORKERS, len(missing) // _KERNELS_PER_WORKER)) > 1:
        with suppress(EOFError, OSError):
            for kernel in _prepared_by_workers(missing, count):
                del left[kernel]
                yield kernel
    for kernel in left:
        kernel.prepare()
        yield kernel


def _serve(connection: Connection) -> None:
    with suppress(Exception), deep_recursion():  # the parent meets the same error
        while True:
            kernel: Compiled = connection.recv()
            kernel.prepare()
            connection.send({kernel.dense: list(kernel.known_variants(kernel.dense))})


if __name__ == "__main__":
    _serve(parent())
