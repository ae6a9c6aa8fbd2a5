"""The most that this machine can compute and copy in a second, measured with kernels that do nothing else."""

import functools
from dataclasses import dataclass

import numpy as np

from kscript.driver.benchmark import benchmark
from kscript.driver.kernel import parse
from kscript.driver.threads import get_num_threads
from kscript.script.annotations import sizes
from kscript.target import Target

_MULTIPLY_ADDS = """
@ks.kernel(auto=False, fastmath=True)
def multiply_adds(x: ks.Buffer((T, CHAINS, LANES), dtype), scale: dtype):
    for t in ks.parallel(T):
        with ks.block("chains"):
            held = ks.alloc_buffer((CHAINS, LANES), dtype, "local")
            for chain in ks.unroll(CHAINS):
                for lane in ks.vectorized(LANES):
                    held[chain, lane] = x[t, chain, lane]
            for step in range(STEPS):
                for chain in ks.unroll(CHAINS):
                    for lane in ks.vectorized(LANES):
                        held[chain, lane] = held[chain, lane] * scale + scale
            for chain in ks.unroll(CHAINS):
                for lane in ks.vectorized(LANES):
                    x[t, chain, lane] = held[chain, lane]
"""
_COPY = """
@ks.kernel(auto=False)
def copy(source: ks.float32[T, N], target: ks.float32[T, N]):
    for t in ks.parallel(T):
        for i in ks.vectorized(N):
            with ks.block("target", streaming=STREAMING):
                target[t, i] = source[t, i]
"""
_STEPS = 200_000
_SPARE_REGISTERS = 4


@dataclass(frozen=True, slots=True)
class Limits:
    """On all threads. A multiply-add is two operations, and a copy counts the bytes read and the bytes written."""

    gflops: float
    cache_gbps: float
    memory_gbps: float

    def __str__(self) -> str:
        copies = f"{self.cache_gbps:.0f} GB/s in the last cache and {self.memory_gbps:.0f} GB/s in memory"
        return f"multiply-adds at {self.gflops:.0f} GFLOP/s; copies at {copies}"


def _peak_gflops(dtype: str, threads: int) -> float:
    target = Target()
    chains, lanes = target.vector_registers - _SPARE_REGISTERS, target.vector_bytes // np.dtype(dtype).itemsize
    names = {"dtype": np.dtype(dtype).type, "T": threads, "CHAINS": chains, "LANES": lanes, "STEPS": _STEPS}
    x = np.ones((threads, chains, lanes), dtype)
    return 2 * _STEPS * x.size / benchmark(parse(_MULTIPLY_ADDS, names), x, 0.5).min / 1e9


def _copy_gbps(total_bytes: int, threads: int, streaming: bool) -> float:
    source, target = np.ones((2, threads, total_bytes // 8 // threads), np.float32)
    copy = parse(_COPY, {"T": threads, "N": sizes("N")[0], "STREAMING": streaming})
    return 2 * source.nbytes / benchmark(copy, source, target).min / 1e9


@functools.cache
def _measure(dtype: str, threads: int) -> Limits:
    cache = Target().cache_bytes[-1]
    past_the_cache = min(max(8 * cache, 128 << 20), 1 << 30)
    memory = max(_copy_gbps(past_the_cache, threads, streaming) for streaming in (False, True))
    return Limits(_peak_gflops(dtype, threads), _copy_gbps(cache // 4, threads, streaming=False), memory)


def machine_limits(dtype: str = "float32") -> Limits:
    """Measured once for each number of threads, in a second or two."""
    return _measure(dtype, get_num_threads())
