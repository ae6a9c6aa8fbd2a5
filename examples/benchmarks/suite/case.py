"""A benchmark kernel with its peers' versions, and that kernel at particular sizes."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kscript.ir.evaluate import evaluate
from kscript.ir.traverse import variables


@dataclass(frozen=True)
class Case:
    """The kernel's last parameter is its output. `numpy` takes the same arguments, and `torch` the module before them.
    Either may leave the output out and return it; then every contender allocates its own.

    numba compiles the kernel's own loops, or `numba` where another order suits it better.
    """

    kernel: Callable
    sizes: dict[str, int]  # typical ones
    numpy: Callable
    torch: Callable
    numba: Callable | None = None
    serial: bool = False  # threads over the outer loop would race
    work: Callable[..., float] = lambda **sizes: 0  # operations, where they outweigh the memory traffic
    most_work: float = 4e9
    data: Callable[..., dict] = lambda rng, **sizes: {}  # the arguments for which random numbers will not do
    tolerance: float | None = None

    @property
    def name(self):
        return self.kernel.function.name

    @property
    def buffers(self):
        return self.kernel.function.arguments

    @property
    def allocates(self):
        for_numpy, for_torch = (len(inspect.signature(peer).parameters) for peer in (self.numpy, self.torch))
        return min(for_numpy, for_torch - 1) < len(self.buffers)

    def at(self, **sizes):
        return Workload(self, self.sizes | sizes)


def case(**fields):
    return lambda kernel: Case(kernel, **fields)


@dataclass(frozen=True)
class Workload:
    case: Case
    sizes: dict[str, int]

    @property
    def label(self):
        return f"{self.case.name}:{','.join(f'{name}={value}' for name, value in self.sizes.items())}"

    def shape(self, buffer):
        values = {size: self.sizes[size.name] for size in variables(*buffer.shape)}
        return tuple(evaluate(extent, values) for extent in buffer.shape)

    @property
    def bytes(self):
        return sum(math.prod(self.shape(buffer)) * buffer.dtype.bytes for buffer in self.case.buffers)

    @property
    def work(self):
        return self.case.work(**self.sizes)

    def arguments(self):
        rng = np.random.default_rng(0)
        special = self.case.data(rng, **self.sizes)
        return [
            np.asarray(special[buffer.name], buffer.dtype.numpy)
            if buffer.name in special
            else _random(rng, self.shape(buffer), buffer.dtype)
            for buffer in self.case.buffers
        ]


def _random(rng, shape, dtype):
    if dtype.is_float:
        return (rng.random(shape, np.float32) * 2 - 1).astype(dtype.numpy, copy=False)
    return rng.integers(max(dtype.lowest, -1000), min(dtype.highest, 1000), shape, dtype.numpy, endpoint=True)
