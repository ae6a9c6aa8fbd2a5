"""Where the expected results come from: the user's reference, or the kernel's own source run by Python."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np

from kscript.driver.build import build
from kscript.driver.kernel import Kernel
from kscript.ir import nodes as ir
from kscript.ir.nodes import Buffer, Var
from kscript.ir.traverse import operands, statements
from kscript.script.parser.facts import facts_of
from kscript.testing.bounded import Array
from kscript.testing.cases import Case
from kscript.testing.domain import Domain
from kscript.testing.subject import call_with

MAX_PYTHON_WORK = 300_000  # statements
# A kernel computes these by exact operations, but may round, or order 0.0 and -0.0, otherwise than numpy.
_FORMULAS = (
    *(np.hypot, np.radians, np.deg2rad, np.degrees, np.rad2deg, np.power, np.interp),
    *(math.hypot, math.radians, math.degrees, np.sort, np.unique, np.median, sorted),
)


class NoAnswer(Exception):
    """The reference does not serve this case. With `sizes`, it would if the outputs had them."""

    def __init__(self, message: str, sizes: Mapping[Var, int] | None = None) -> None:
        super().__init__(message)
        self.sizes = sizes or {}


@dataclass(frozen=True, slots=True)
class Expected:
    """`troubles` are the floating-point exceptions that the reference ran into, by numpy's names."""

    arrays: Mapping[Buffer, Array]
    troubles: set[str] = field(default_factory=set)


class SourceOracle:
    """`outputs` are the arrays whose contents before the call must not matter."""

    name = "py_func"
    is_independent = False

    def __init__(self, domain: Domain, kernel: Kernel) -> None:
        self._domain, self._kernel = domain, kernel
        self.outputs = set(domain.written) - domain.read
        used = {id(thing) for thing in facts_of(kernel.source).expressions.values()} if kernel.source else set()
        self.rounds_otherwise = any(id(function) in used for function in _FORMULAS)

    @cached_property
    def _plain_loops(self) -> Callable[..., Any]:
        call: Callable[..., Any] = build(Kernel.from_function(self._kernel.function, auto=False))
        return call

    def expect(self, case: Case, work: float) -> Expected:
        call = self._kernel.py_func if work <= MAX_PYTHON_WORK else self._plain_loops
        with warnings.catch_warnings(action="ignore"):
            return Expected(call_with(self._domain, call, case.arguments(self._domain, plain=True)))


def _is_single_operation(domain: Domain) -> bool:
    """One correctly rounded operation on the inputs has one right result, however the reference is written."""
    match [stmt for stmt in statements(domain.program.body) if isinstance(stmt, (ir.Store, ir.Reduce))]:
        case [ir.Store(value=ir.Binary() | ir.Call("sqrt") as value)]:
            return all(isinstance(arg, ir.Load) and arg.buffer not in domain.written for arg in operands(value))
    return False


class ReferenceOracle:
    name = "the reference"
    is_independent = True

    def __init__(self, domain: Domain, reference: Callable[..., Any]) -> None:
        if not callable(reference):
            raise TypeError(f"a reference is a function of the kernel's parameters, not {reference!r}")
        self._domain, self._reference = domain, reference
        self._positional, self._keywords = self._wanted()
        self.rounds_otherwise = not _is_single_operation(domain)
        named = self._positional + self._keywords
        unnamed = [result for result in domain.results if result not in domain.made and result.name not in named]
        self.outputs = set(domain.program.arrays(unnamed))

    def _wanted(self) -> tuple[list[str], list[str]]:
        domain = self._domain
        known = list(dict.fromkeys([*(param.name for param in domain.params), *(size.name for size in domain.sizes)]))
        inputs = [param.name for param in domain.params if param.value not in domain.results]
        try:
            parameters = list(inspect.signature(self._reference).parameters.values())
        except ValueError:
            return inputs, []
        named = [parameter for parameter in parameters if parameter.name in known]
        is_users = isinstance(self._reference, FunctionType)
        if isinstance(self._reference, np.ufunc) or not (named or is_users):
            return inputs, []
        for parameter in parameters:
            if parameter.kind is parameter.VAR_POSITIONAL and not named:
                return inputs, []
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter not in named and parameter.default is parameter.empty and not is_variadic:
                raise TypeError(
                    f"the reference asks for {parameter.name!r}, but {domain.function.name} has: {', '.join(known)}"
                )
        positional = [parameter.name for parameter in named if parameter.kind is parameter.POSITIONAL_ONLY]
        return positional, [parameter.name for parameter in named if parameter.name not in positional]

    def expect(self, case: Case, work: float) -> Expected:
        given = {size.name: case.scalar(self._domain, size) for size in self._domain.sizes}
        given |= case.arguments(self._domain, plain=True)
        troubles: set[str] = set()
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                np.errstate(all="call", call=lambda trouble, _: troubles.add(trouble)),
            ):
                positional = (given[name] for name in self._positional)
                returned = self._reference(*positional, **{name: given[name] for name in self._keywords})
        except (ArithmeticError, LookupError, ValueError) as error:
            raise NoAnswer(f"the reference raises {type(error).__name__}: {error}") from error
        arrays = self._domain.as_arrays(self._matched(returned, given))
        return Expected({buffer: self._shaped(buffer, _numbers(x), case) for buffer, x in arrays.items()}, troubles)

    def _matched(self, returned: object, given: Mapping[str, Any]) -> dict[Buffer, object]:
        domain, results = self._domain, self._domain.results
        if returned is None and results and not self.outputs and not domain.made:
            return {buffer: given[buffer.name] for buffer in results}
        is_several = isinstance(returned, tuple) or (isinstance(returned, list) and len(results) > 1)
        values = [] if returned is None else list(returned) if is_several else [returned]  # type: ignore[call-overload]
        if len(values) == len(domain.made) > 0:
            results = results[-len(values) :]
        if len(values) != len(results):
            raise TypeError(
                f"the reference returns {len(values)} value(s), but {domain.function.name} has {len(results)} "
                f"result(s): {', '.join(buffer.name for buffer in results)}"
            )
        return dict(zip(results, values, strict=True))

    def _shaped(self, buffer: Buffer, array: Array, case: Case) -> Array:
        if self._domain.is_column(buffer):
            return array if array.size else np.zeros(0, buffer.dtype.numpy)
        shape = self._domain.shape(buffer, case.scalars)
        if array.shape == shape or (array.size == 1 and set(shape) <= {1}):
            return array.reshape(shape)
        message = f"the reference gives {buffer.name} the shape {array.shape}, not {shape}"
        settled = {size for other in case.arrays if other not in self.outputs for size in other.shape}
        if buffer in self.outputs and array.ndim == len(shape):
            differing = [
                (size, new) for size, old, new in zip(buffer.shape, shape, array.shape, strict=True) if new != old
            ]
            if all(isinstance(size, Var) and size not in settled for size, _ in differing):
                raise NoAnswer(message, {size: new for size, new in differing if isinstance(size, Var)})
        if 0 in shape or any(other.size == 0 for other in case.arrays.values()):
            raise NoAnswer(message)
        return array


def _numbers(value: object) -> Array:
    array = np.asarray(value)
    if array.dtype == object and all(isinstance(item, int) for item in array.flat):  # Python's unbounded integers
        return np.asarray(array % (1 << 64)).astype(np.uint64).astype(np.int64)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(f"the reference returns {value!r}, which is not an array of real numbers")
    return array
