"""How many threads kernels use."""

from kscript_cpu.threads import forced_threads, get_num_threads, set_num_threads

__all__ = ["forced_threads", "get_num_threads", "set_num_threads"]
