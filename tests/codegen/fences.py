"""Runs compiled kernels on arrays that touch an unmapped page, so that even a read past the end cannot go unseen."""

import ctypes
import mmap

import numpy as np

import kscript as ks
from kscript.driver.threads import forced_threads
from kscript.ir.evaluate import evaluate
from kscript.ir.traverse import variables

M, N, K = ks.sizes("M N K")
_libc = ctypes.CDLL(None)


def fenced(array, at_start):
    pages = -(-array.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        assert not _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0)
    start = mmap.PAGESIZE if at_start else (pages - 1) * mmap.PAGESIZE - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def small_integers(kernel, sizes, rng):
    """Arguments whose sums are exact in any order."""
    arrays = []
    for buffer in kernel.function.arguments:
        values = {size: sizes[size.name] for size in variables(*buffer.shape)}
        shape = [evaluate(extent, values) for extent in buffer.shape]
        arrays.append(rng.integers(0 if buffer.dtype.kind == "uint" else -4, 5, shape).astype(buffer.dtype.numpy))
    return arrays


def agrees(thing, cases, reference=None):
    """Each case is a dict of sizes or a list of arguments. `reference` changes its arguments as the kernel does."""
    sch = thing if isinstance(thing, ks.Schedule) else ks.Schedule(thing)
    compiled, rng = sch.build(), np.random.default_rng(0)
    for case in cases:
        arguments = small_integers(sch.original, case, rng) if isinstance(case, dict) else case
        expected = [array.copy() for array in arguments]
        with np.errstate(all="ignore"):
            (reference or sch.original.py_func)(*expected)
        for at_start in (False, True):
            arrays = [fenced(array, at_start) for array in arguments]
            with forced_threads():
                compiled(*arrays)
            for array, wanted in zip(arrays, expected, strict=True):
                np.testing.assert_array_equal(array, wanted, f"shapes {[array.shape for array in arrays]}")
    return compiled


def parse(text, **names):
    return ks.parse(text, {"M": M, "N": N, "K": K, **names})


def lengths(*numbers):
    return [{"N": number} for number in numbers or (0, 1, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 100, 257, 300)]
