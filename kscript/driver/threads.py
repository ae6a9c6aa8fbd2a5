"""How many threads kernels use."""

from kscript.driver import records
from kscript_cpu import threads
from kscript_cpu.threads import default_threads, forced_threads, get_num_threads

__all__ = ["default_threads", "forced_threads", "get_num_threads", "set_num_threads"]


def set_num_threads(count: int) -> None:
    """Let parallel loops use up to `count` threads, the calling one included."""
    threads.set_num_threads(count)
    records.announce()  # each holds for one number of threads
