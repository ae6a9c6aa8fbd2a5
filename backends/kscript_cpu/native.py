"""Joins a kernel's compiled variants to the native entry, by filling the tables that drive it."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from kscript.ir.dtypes import BOOL, FLOAT32, FLOAT64
from kscript.runtime import dlpack
from kscript.runtime import interface as described
from kscript.runtime.arguments import Aliases, Array, Layout
from kscript.runtime.faults import fault_error
from kscript.runtime.interface import Binary, Interface
from kscript_cpu import records
from kscript_cpu.callable import Instance, NativeCallable
from kscript_cpu.jit import Library
from kscript_cpu.records import ALLOCATE, ENTRY, KERNEL, RELEASE, RUN, Form, layout_code
from kscript_cpu.support import allocator_library, entry_library
from kscript_cpu.threads import parallel_for_address
from kscript_llvm.abi import Status

_SALT = 0x1E3779B97F4A7C15
_Run = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_int64] * 2, ctypes.py_object, ctypes.c_int64, ctypes.py_object)


def _describe_call(interface: Interface, address: int) -> str:
    arguments = (records.Argument * len(interface.parameters)).from_address(address)
    parts = []
    for parameter, argument in zip(interface.parameters, arguments, strict=True):
        if parameter.rank is None:
            value = np.frombuffer(ctypes.string_at(argument.data, parameter.dtype.bytes), parameter.dtype.numpy)[0]
            parts.append(f"{parameter.name}={value}")
        else:
            shape = tuple((ctypes.c_int64 * parameter.rank).from_address(argument.shape))
            parts.append(f"{parameter.name} of shape {shape}")
    return ", ".join(parts)


def _fail(interface: Interface, faults: Sequence[Any], status: int, call: int, arguments: int) -> NoReturn:
    given = _describe_call(interface, arguments)
    if status == Status.OUT_OF_MEMORY:
        raise MemoryError(f"{interface.name}({given}) cannot allocate its temporaries or results")
    values = records.Call.from_address(call).values
    raise fault_error(interface.name, faults[status - Status.FIRST_FAULT], list(values), given)


class Loaded:
    """A `Binary` from `generate`, linked into this process."""

    def __init__(self, interface: Interface, binary: Binary) -> None:
        self._library = Library(binary.code, [KERNEL])
        self.fail = functools.partial(_fail, interface, binary.details["faults"])
        self.record = records.Code(kernel=self._library[KERNEL], fail=id(self.fail))
        if binary.details["allocates"]:
            self.record.allocate, self.record.release = allocator_library()[ALLOCATE], allocator_library()[RELEASE]
        if binary.details["is_parallel"]:
            self.record.parallel_for = parallel_for_address()


def _result_form(output: described.Output) -> Form:
    if output.rank is not None:
        return Form.ARRAY
    if not output.weak:
        return Form.NUMPY_SCALAR
    return Form.FLOAT64 if output.dtype.is_float else Form.BOOL if output.dtype is BOOL else Form.INTEGER


class Dispatcher:
    """Runs the variants of one kernel, and lets the native entry run those that have a route."""

    def __init__(self, interface: Interface, device_type: int = dlpack.CPU) -> None:
        self._device_type = device_type
        self._entry, self._run = entry_library()[ENTRY], _Run(entry_library()[RUN])
        self._kept: list[object] = []  # everything that a table points at
        self._routes: dict[object, records.Route] = {}
        parameters, conflicts = interface.parameters, list(interface.conflicts())
        aliases = [pair for pair in conflicts if interface.may_coincide(*pair)]
        self._alias_bits = {pair: 1 << bit for bit, pair in enumerate(aliases[: records.ALIAS_BITS])}
        self._salts = [pow(_SALT, index + 1, 1 << 63) for index in range(len(parameters))]
        pairs = [records.Pair(*pair, self._alias_bits.get(pair, 0)) for pair in conflicts]
        results = [
            records.Result(_result_form(output), self._keep(output.dtype.numpy), output.rank or 0, index)
            for index, output in enumerate(interface.outputs)
        ]
        returned = results.copy()
        for position, parameter in interface.handed_back:
            returned.insert(position, records.Result(Form.PARAMETER, source=parameter))
        self._signature = records.Signature(
            parameters=self._table(records.Parameter, list(map(self._parameter, parameters, self._salts))),
            parameter_count=len(parameters),
            positional_count=sum(not parameter.keyword_only for parameter in parameters),
            pairs=self._table(records.Pair, pairs),
            pair_count=len(pairs),
            results=self._table(records.Result, results),
            result_count=len(results),
            returned=self._table(records.Result, returned),
            returned_count=len(returned),
            returns_tuple=interface.returns_tuple,
            large=interface.large,
        )

    def _keep(self, thing: object) -> int:
        self._kept.append(thing)
        return id(thing)

    def _table(self, kind: type[ctypes.Structure], rows: Sequence[ctypes.Structure]) -> int:
        table = (kind * len(rows))(*rows)
        self._keep(table)
        return ctypes.addressof(table)

    def _parameter(self, parameter: described.Parameter, salt: int) -> records.Parameter:
        dtype, record = parameter.dtype, records.Parameter(name=self._keep(sys.intern(parameter.name)), salt=salt)
        if parameter.rank is not None:
            record.form, record.type_tag = Form.ARRAY, records.type_tag(dtype.numpy)
            record.dtype, record.dlpack_type = self._keep(dtype.numpy), dlpack.type_code(dtype)
            record.rank, record.item_bytes, record.device_type = parameter.rank, dtype.bytes, self._device_type
            record.numpy_type = id(np.ndarray) if self._device_type == dlpack.CPU else 0
            record.flags = records.ALIGNED | records.WRITEABLE * parameter.written
            return record
        floats = {FLOAT32: Form.FLOAT32, FLOAT64: Form.FLOAT64}
        record.form = floats.get(dtype, Form.NUMPY_SCALAR if dtype.is_float else Form.INTEGER)
        record.numpy_type = id(dtype.numpy.type)
        record.lowest, record.highest = int(max(dtype.lowest, -sys.maxsize)), int(min(dtype.highest, sys.maxsize))
        record.default = 0 if parameter.default is None else self._keep(parameter.default)
        return record

    def attach(self, owner: NativeCallable) -> None:
        """Send the calls of `owner`, which must keep this object alive, to the native entry."""
        instance = Instance.from_address(id(owner))
        instance.signature = ctypes.addressof(self._signature)
        instance.entry = self._entry

    def run(self, code: Loaded, arrays: Sequence[Array], elements: int, values: Sequence[object]) -> Any:
        """Gives `NotImplemented` if this variant does not serve the arrays, which must have passed every check."""
        tables = ctypes.addressof(self._signature), ctypes.addressof(code.record)
        return self._run(*tables, tuple(arrays), elements, tuple(values))

    def forget_routes(self) -> None:
        """Their code stays loaded, because a call may be running it."""
        self._signature.routes = 0
        self._keep(self._routes)
        self._routes = {}

    def route(self, code: records.Code, layouts: Sequence[Layout], aliases: Aliases, most_elements: int) -> None:
        """Have the entry try `code`, which must be kept alive, on such calls."""
        key = ctypes.addressof(code), tuple(layouts), aliases
        if key in self._routes or any(pair not in self._alias_bits for pair in aliases):
            return
        layout = sum(layout_code(steps) * salt for steps, salt in zip(layouts, self._salts, strict=True) if steps)
        bits = sum(self._alias_bits[pair] for pair in aliases)
        route = records.Route(0, ctypes.addressof(code), layout, bits, most_elements)
        address = ctypes.addressof(route)
        if self._routes.setdefault(key, route) is route:
            route.next, self._signature.routes = self._signature.routes, address  # No other thread runs meanwhile.
