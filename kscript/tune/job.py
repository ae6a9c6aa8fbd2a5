"""What a worker needs to know: the kernel, the machine, and copies of the example arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from kscript.driver.backends import compiled_for, portable
from kscript.driver.compiled import Arrangement
from kscript.driver.handing import Handing
from kscript.driver.kernel import Kernel
from kscript.driver.signature import bind_sizes
from kscript.driver.threads import default_threads, get_num_threads
from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import Function, Var
from kscript.runtime.arguments import Aliases, Array, find_aliases, host_arguments
from kscript.runtime.device import device_named, device_of
from kscript.runtime.interface import Interface
from kscript.target import Target
from kscript.tune.spaces import UserSpace

_PAGE_BYTES = 4096


class Example(NamedTuple):
    """An argument's values, and how they lie in memory, on which the best schedule depends. `low` is its first byte."""

    values: Array
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    low: int
    high: int

    @classmethod
    def of(cls, array: Array) -> "Example":
        distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        return cls(distinct, array.shape, array.strides, array.ctypes.data, *byte_bounds(array))

    def placed(self) -> Array:
        """A new array with the same values, strides and place within a page."""
        if not self.values.size:
            return np.empty(self.shape, self.values.dtype)
        memory = np.empty(self.high - self.low + _PAGE_BYTES, np.uint8)
        offset = (self.low - memory.ctypes.data) % _PAGE_BYTES + self.address - self.low
        np.ndarray(self.values.shape, self.values.dtype, memory, offset, self.strides)[...] = self.values
        return np.ndarray(self.shape, self.values.dtype, memory, offset, self.strides)


@dataclass(frozen=True, slots=True)
class Job:
    """With only a kind of `target`, and with no `threads`, each worker takes those of its own machine."""

    function: Function
    target: str | Target
    threads: int | None
    arrangement: Arrangement
    examples: tuple[Example, ...]
    sizes: Mapping[Var, int]
    user_space: bytes | None

    @property
    def bytes(self) -> int:
        return sum(example.values.nbytes for example in self.examples)


def _from_gpu(interface: Interface, values: Sequence[Any], kind: str) -> tuple[list[Array], Aliases]:
    from kscript_cuda.arguments import argument
    from kscript_cuda.device import Gpu

    gpu = device_named(kind)
    assert isinstance(gpu, Gpu)
    given = [argument(interface.name, *pair, gpu) for pair in zip(interface.parameters, values, strict=True)]
    arrays = [each.array for each in given]
    aliases = find_aliases(interface, arrays)
    gpu.synchronize()
    for position, (array, address, *_) in enumerate(given):
        if address and array.size:
            low, high = byte_bounds(array)
            gpu.download(memory := np.empty(high - low, np.uint8), low)
            arrays[position] = np.ndarray(array.shape, array.dtype, memory, address - low, array.strides)
    return arrays, aliases


def _on_host(interface: Interface, values: Sequence[Any], target: Target) -> tuple[list[Array], Aliases]:
    if target.is_gpu and device_of(values) != "cpu":
        return _from_gpu(interface, values, target.kind)
    arrays = host_arguments(interface, values)
    return [array if array.flags.aligned else array.copy() for array in arrays], find_aliases(interface, arrays)


def make_job(kernel: Kernel, values: Sequence[Any], target: Target, space: UserSpace | None) -> Job:
    """Refuses the arguments that a call would refuse."""
    if containers := [buffer.name for buffer in kernel.function.arguments if buffer.container]:
        raise TypeError(f"{kernel.__name__} cannot be tuned, because it uses a list or a dict: {', '.join(containers)}")
    compiled = compiled_for(kernel, target)
    compiled = compiled.inner if isinstance(compiled, Handing) else compiled
    arrays, aliases = _on_host(compiled.interface, values, target)
    arrangement = compiled.arrangement_of(arrays, aliases)
    with deep_recursion():
        function = compiled.arranged(arrangement)
        sizes = bind_sizes(function, arrays)
    return Job(
        replace(function, params=tuple(replace(param, keyword_only=False) for param in function.params)),
        portable(target),
        None if get_num_threads() == default_threads() else get_num_threads(),
        arrangement,
        tuple(map(Example.of, arrays)),
        sizes,
        space.to_bytes() if space else None,
    )
