"""Runs many kernels in one native call, from a table of their code and arguments."""

import ctypes
import functools
import math
from collections import abc
from typing import Any, TypeAlias

from kscript.target import Target
from kscript_cpu.jit import load_for_good
from kscript_cpu.native import Loaded
from kscript_cpu.records import Argument, Call, Code, words
from kscript_cpu.routines import Routine
from kscript_llvm.builder import ModuleBuilder

Operand: TypeAlias = tuple[int, int, tuple[int, ...], int]
"""A dense array: its block of memory, its offset there, its shape and the bytes of an element."""

_RUN = "kscript_run_sequence"


class _Step(ctypes.Structure):
    _fields_ = words("code", "arguments")


def sequence_module(target: Target) -> ModuleBuilder:
    """It leaves the number of the last step that it began in `reached`, and gives that step's status."""
    module = ModuleBuilder()
    routine = Routine(module, _RUN, 5, exported=True)
    steps, first, stop, call, reached = routine.params
    call[Call.fault].set(0)
    with routine.count(first, stop) as index:
        reached.word().set(index)
        step = steps.record(_Step, index)
        code = step[_Step.code].get()
        for name in ("allocate", "release", "parallel_for"):
            call[getattr(Call, name)].set(code[getattr(Code, name)].get())
        status = routine.call(code[Code.kernel].get(), step[_Step.arguments].get(), call, returns="i32")
        routine.give_if(status.differs(0), status)
    routine.give()
    return module


@functools.cache
def _entry() -> Any:
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(load_for_good("sequence", [_RUN])[_RUN])


class Sequence:
    """The first `free` blocks are bound before each run; `fixed` has the others' addresses. For one thread."""

    def __init__(
        self, calls: abc.Sequence[tuple[Loaded, abc.Sequence[Operand]]], free: int, fixed: abc.Sequence[int]
    ) -> None:
        self._codes = [code for code, _ in calls]
        self._kept: list[object] = []
        self._free: list[tuple[Argument, int, int]] = []
        self._steps = (_Step * len(calls))()
        self._call, self._reached = Call(), ctypes.c_int64()
        for step, (code, operands) in zip(self._steps, calls, strict=True):
            arguments = (Argument * len(operands))()
            for argument, (block, offset, shape, item) in zip(arguments, operands, strict=True):
                strides = [math.prod(shape[axis + 1 :]) * item for axis in range(len(shape))]
                argument.shape, argument.byte_strides = (
                    self._keep((ctypes.c_int64 * len(shape))(*values)) for values in (shape, strides)
                )
                if block < free:
                    self._free.append((argument, block, offset))
                else:
                    argument.data = fixed[block - free] + offset
            step.code, step.arguments = ctypes.addressof(code.record), self._keep(arguments)

    def _keep(self, table: Any) -> int:
        self._kept.append(table)
        return ctypes.addressof(table)

    @property
    def reached(self) -> int:
        return self._reached.value

    def bind(self, addresses: abc.Sequence[int]) -> None:
        for argument, block, offset in self._free:
            argument.data = addresses[block] + offset

    def run(self, first: int, stop: int) -> None:
        """Raises what the first kernel to fail raises."""
        steps, call, reached = map(ctypes.addressof, (self._steps, self._call, self._reached))
        if status := _entry()(steps, first, stop, call, reached):
            self._codes[self.reached].fail(status, call, self._steps[self.reached].arguments)
