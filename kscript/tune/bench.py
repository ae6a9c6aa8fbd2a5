"""Runs compiled candidates on a worker's own copies of the arguments, checks their outputs and times them."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kscript.driver.backends import compiled_class
from kscript.driver.benchmark import timer_for
from kscript.driver.compiled import Compiled, Variant
from kscript.driver.kernel import Kernel
from kscript.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from kscript.ir.nodes import Function, Load, Reduce, Store
from kscript.ir.scalars import as_dtype
from kscript.ir.traverse import all_expressions, find
from kscript.runtime.arguments import Array
from kscript.runtime.arrays import array, copy
from kscript.runtime.interface import Binary
from kscript.target import Target
from kscript.tune.job import Job

SAMPLE_SECONDS = 0.001

_LONG_CALL_SECONDS = 0.025  # for which it hardly matters what ran before
_HOPELESS_RATIO = 2.0
# Reordered sums keep about half of their bits, relative to the largest value.
_TOLERANCES = {FLOAT64: 2.0**-26, FLOAT32: 2.0**-11, FLOAT16: 2.0**-5, BFLOAT16: 2.0**-4}


def _tolerance(function: Function) -> float:
    """Zero unless the kernel leaves its schedule some freedom in rounding."""
    sums = (cell.dtype.is_float for update in find(Reduce, function.body) for cell in update.cells)
    if not function.fastmath and not any(sums):
        return 0.0
    return max((_TOLERANCES.get(expr.dtype, 0.0) for expr in all_expressions(function.body)), default=0.0)


def difference(found: Array, expected: Array, tolerance: float) -> str:
    """What is wrong with an output, or nothing."""
    if found.shape != expected.shape:
        return f"its shape is {found.shape}, not {expected.shape}"
    if not (differs := found != expected).any():
        return ""
    got, wanted = found[differs], expected[differs]
    if (dtype := as_dtype(expected.dtype)).is_float:
        limit = tolerance and max(tolerance, _TOLERANCES[dtype]) * float(
            np.abs(expected[np.isfinite(expected)]).max(initial=0)
        )
        wrong = ~np.isclose(got.astype(np.float64), wanted.astype(np.float64), 0, limit, equal_nan=True)
        got, wanted = got[wrong], wanted[wrong]
    return f"{got.size} cells differ, such as {got[0]} for {wanted[0]}" if got.size else ""


class Bench:
    """The first code that it checks is the default's, whose outputs all others must match."""

    def __init__(self, job: Job, target: Target) -> None:
        self._job, self._target, self._kernel = job, target, Kernel(job.function)
        self._tolerance = _tolerance(job.function)
        self._expected: dict[str, Array] | None = None
        parameters, aliases = self._kernel.interface.parameters, job.arrangement.aliases
        self._arguments = [
            example.values[()] if parameter.rank is None else self._moved(example.placed())
            for parameter, example in zip(parameters, job.examples, strict=True)
        ]
        for source, destination in aliases:
            self._arguments[source] = self._arguments[destination]
        self._written = {at: parameter.name for at, parameter in enumerate(parameters) if parameter.written}
        loaded = {expr.buffer for expr in all_expressions(job.function.body) if isinstance(expr, Load)}
        pure_outputs = {store.buffer for store in find(Store, job.function.body)} - loaded
        self._updated = {
            at: self._moved(job.examples[at].values)
            for at in self._written
            if job.function.params[at].value not in pure_outputs or any(at in pair for pair in aliases)
        }

    def _moved(self, values: Array) -> Any:
        return array(values, self._target.kind) if self._target.is_gpu else values

    def _compiled(self) -> Compiled:
        return compiled_class(self._target.kind)(self._kernel, self._target)

    def generate(self, scheduled: Function) -> Binary:
        """Candidates stay out of the disk cache."""
        binary = self._compiled().generate(scheduled, self._job.arrangement.aliases)
        if binary is None:
            raise ValueError(f"this schedule of {scheduled.name} cannot work in place; tune it on separate arrays")
        return binary

    def load(self, binary: Binary) -> Compiled:
        compiled = self._compiled()
        compiled.adopt({self._job.arrangement: [Variant("", binary)]})
        return compiled

    def _restore(self) -> None:
        for position, values in self._updated.items():
            copy(self._arguments[position], values)

    def _outputs(self, code: Compiled) -> dict[str, Array]:
        """Cells that the code fails to write must not still hold an earlier run's answers."""
        self._restore()
        for position in self._written.keys() - self._updated.keys():
            argument = self._arguments[position]
            dtype = as_dtype(argument.dtype)
            copy(argument, np.broadcast_to(np.array(dtype.highest, dtype.numpy), argument.shape))
        returned = code(*self._arguments)
        results = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
        return {name: np.asarray(self._arguments[at]) for at, name in self._written.items()} | {
            f"result {number}": np.asarray(result) for number, result in enumerate(results)
        }

    def check(self, code: Compiled) -> str:
        """What is wrong with its outputs, or nothing."""
        outputs = self._outputs(code)
        if self._expected is None:
            self._expected = {name: output.copy() for name, output in outputs.items()}
            return ""
        with np.errstate(all="ignore"):
            faults = ((name, difference(outputs[name], self._expected[name], self._tolerance)) for name in outputs)
            return next((f"{name} is wrong: {fault}" for name, fault in faults if fault), "")

    def _sampler(self, code: Compiled) -> Callable[[], float]:
        timer, repeats = timer_for(code, self._arguments, {}), 1

        def once() -> float:
            self._restore()
            return timer.timeit(1)

        def sample() -> float:
            """The first call also pays for what ran before it, and tells how many calls make a sample."""
            first, started = once(), time.perf_counter()
            if first > _LONG_CALL_SECONDS:
                return first
            if self._updated:  # each call gets the same data, which may decide how long it takes
                times = [first, once()]
                while time.perf_counter() < started + SAMPLE_SECONDS:
                    times.append(once())
                return min(times)
            nonlocal repeats
            seconds = timer.timeit(repeats) / repeats
            repeats = math.ceil(SAMPLE_SECONDS / seconds)
            return seconds

        return sample

    def race(self, codes: Sequence[Compiled], seconds: float, most_rounds: int) -> list[list[float]]:
        """Time them by turns, each round in another order. It ends early if all are far behind the first."""
        samplers, samples = list(map(self._sampler, codes)), [list[float]() for _ in codes]
        started = time.perf_counter()
        for done in range(1, most_rounds + 1):
            for turn in range(len(codes)):
                index = (turn + done) % len(codes)
                samples[index].append(samplers[index]())
            is_late = (time.perf_counter() - started) * (done + 1) / done > seconds
            if is_late or (done > 1 and min(map(min, samples[1:]), default=0) > _HOPELESS_RATIO * max(samples[0])):
                break
        return samples
