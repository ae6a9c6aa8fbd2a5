"""`ks.benchmark`."""

import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import suppress
from copy import copy as shallow_copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from kscript.driver.build import build
from kscript.driver.compiled import Compiled
from kscript.driver.containers import Dict, List
from kscript.driver.kernel import Kernel
from kscript.driver.signature import bind_sizes
from kscript.driver.work import float_operations
from kscript.ir.limits import deep_recursion
from kscript.runtime import dlpack
from kscript.runtime.arguments import Array, scalar
from kscript.runtime.arrays import DeviceArray, copy
from kscript.runtime.device import device_named, device_of

_SAMPLE_SECONDS, _TOTAL_SECONDS = 0.002, 0.25
_FEWEST_SAMPLES = 3
_CHANGEABLE = (list, dict, List, Dict)


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit to show this time in, and its seconds."""
    return next((unit for unit in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= unit[1]), ("ns", 1e-9))


@dataclass(frozen=True, slots=True, repr=False)
class Timing:
    """The seconds that one call took in each sample, with the floating-point operations and the bytes of one call."""

    samples: tuple[float, ...]
    operations: float | None
    bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def min(self) -> float:
        return min(self.samples)

    @property
    def spread(self) -> float:
        """The distance between the quartiles."""
        lower, _, upper = statistics.quantiles(self.samples, method="inclusive")
        return upper - lower

    @property
    def gflops(self) -> float | None:
        """None for what is not a kernel, and for loops whose length depends on data."""
        return None if self.operations is None else self.operations / self.median / 1e9

    @property
    def gbps(self) -> float:
        """Counts each argument and result once."""
        return self.bytes / self.median / 1e9

    def __repr__(self) -> str:
        unit, scale = time_unit(self.median)
        median, spread, least = (f"{seconds / scale:.4g}" for seconds in (self.median, self.spread, self.min))
        rates = (f", {rate:.4g} {name}" for rate, name in ((self.gflops, "GFLOP/s"), (self.gbps, "GB/s")) if rate)
        return f"{median} {unit} ± {spread} (min {least} {unit}){''.join(rates)}"


def _view(value: Any) -> Array:
    return np.asarray(value) if isinstance(value, (np.ndarray, np.generic)) else dlpack.borrow(value).view()


def _arrays_in(values: Sequence[Any]) -> Iterator[tuple[Any, Array]]:
    for value in values:
        if isinstance(value, (tuple, list)):
            yield from _arrays_in(value)
        elif hasattr(value, "__dlpack__"):
            with suppress(BufferError):
                yield value, _view(value)


def _bytes_moved(arguments: Sequence[Any], result: Any) -> int:
    """A result that is one of the arguments has been counted."""
    given = list(_arrays_in(arguments))
    fresh = [pair for pair in _arrays_in([result]) if not any(pair[0] is value for value, _ in given)]
    return sum(view.nbytes for _, view in (*given, *fresh))


class _Snapshot:
    """The contents of those arguments that a call could change."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._saved: list[tuple[Any, Any]] = []
        self._containers: list[tuple[Any, Any]] = [
            (value, value.copy()) for value in values if isinstance(value, _CHANGEABLE)
        ]
        for value, view in _arrays_in(values):
            if isinstance(value, DeviceArray):
                self._saved.append((value, value.numpy()))
            elif not dlpack.is_on_host(value):
                self._saved.append((value, value.clone() if hasattr(value, "clone") else value.copy()))
            elif view.flags.writeable:
                self._saved.append((view, view.copy("K")))

    def differs(self) -> bool:
        on_host = (pair for pair in self._saved if isinstance(pair[0], np.ndarray))
        grew = any(len(container) != len(saved) for container, saved in self._containers)
        return grew or any(view.tobytes() != saved.tobytes() for view, saved in on_host)

    def restore(self) -> None:
        for container, saved in self._containers:
            container.clear()
            (container.extend if isinstance(container, MutableSequence) else container.update)(saved)
        for array, saved in self._saved:
            if isinstance(array, DeviceArray):
                copy(array, saved)
            else:
                array[...] = saved


def _samples(call: timeit.Timer, written: Sequence[Any], before: _Snapshot) -> Iterator[float]:
    settled = _Snapshot(written)
    once = call.timeit(1)
    drifts = settled.differs()  # as `a[i] += 1` does: such a call gets its arguments back before each sample
    del settled
    repeats = 1
    while once * repeats < _SAMPLE_SECONDS:
        repeats *= 2
        once = call.timeit(repeats) / repeats
    deadline, taken = time.perf_counter() + _TOTAL_SECONDS, 0
    while taken < _FEWEST_SAMPLES or time.perf_counter() < deadline:
        if drifts:
            before.restore()
        yield call.timeit(repeats) / repeats
        taken += 1


def timer_for(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> timeit.Timer:
    """Spells the call out, since unpacking the arguments would take longer than a small kernel does."""
    names = {f"argument_{index}": value for index, value in enumerate(args)}
    statement = f"fn({', '.join([*names, *['**kwargs'] * bool(kwargs)])})"
    device = device_named(getattr(getattr(fn, "target", None), "kind", "cpu"))

    def clock() -> float:
        if device is not None:
            device.synchronize()
        return time.perf_counter()

    return timeit.Timer(statement, timer=clock, globals={"fn": fn, "kwargs": kwargs, **names})


def _own(value: Any) -> Any:
    """A list or a dict is copied. The arrays in it are not."""
    return shallow_copy(value) if isinstance(value, (MutableSequence, MutableMapping)) else value


def benchmark(fn: Any, /, *args: Any, **kwargs: Any) -> Timing:
    """Time `fn(*args, **kwargs)` for a kernel, a `Schedule` or any function. The arguments are left as they were."""
    fn = fn if callable(fn) else build(fn)
    args, kwargs = tuple(map(_own, args)), {name: _own(value) for name, value in kwargs.items()}
    values = written = [*args, *kwargs.values()]
    if isinstance(fn, Kernel):
        fn = fn.for_call(device_of(values), args, kwargs)
    function = fn.kernel.function if isinstance(fn, Compiled) and not fn.interface.needs_python else None
    if function is not None:
        values = fn.interface.bind(args, kwargs)
        written = [value for each, value in zip(fn.interface.parameters, values, strict=True) if each.written]
    before = _Snapshot(written)
    try:
        moved = _bytes_moved(values, fn(*args, **kwargs))
        samples = tuple(_samples(timer_for(fn, args, kwargs), written, before))
    finally:
        before.restore()
    if function is None:
        return Timing(samples, None, moved)
    given = zip(fn.interface.parameters, values, strict=True)
    arrays = [scalar(function.name, each, value) if each.rank is None else _view(value) for each, value in given]
    with deep_recursion():
        return Timing(samples, float_operations(function.body, bind_sizes(function, arrays)), moved)
