"""Runs many kernels in one native call, from a table of their code and arguments."""

import ctypes
import functools
import math
from collections import abc
from typing import Any, TypeAlias

from kscript.target import Target
from kscript_cpu.jit import load_for_good
from kscript_cpu.native import Loaded
from kscript_cpu.records import Argument, Array, Call, Code, Object, verify_layouts, words
from kscript_cpu.routines import Routine
from kscript_llvm.builder import ModuleBuilder

Operand: TypeAlias = tuple[int, int, tuple[int, ...], int]
"""A dense array: its block of memory, its offset there, its shape and the bytes of an element."""

_RUN = "kscript_run_sequence"


class _Step(ctypes.Structure):
    _fields_ = words("code", "arguments")


class _Binding(ctypes.Structure):
    """An argument that lies `offset` bytes into one of the arrays of a run."""

    _fields_ = words("argument", "array", "offset")


class _Program(ctypes.Structure):
    """`reached` is the number of the last step that was begun."""

    _fields_ = words("steps", "bindings", "binding_count", "call", "reached")


def sequence_module(target: Target) -> ModuleBuilder:
    """It takes a program, a tuple of numpy arrays and a range of steps, and gives the last step's status."""
    module = ModuleBuilder()
    routine = Routine(module, _RUN, 4, exported=True)
    program, arrays, first, stop = routine.params
    with routine.count(0, program[_Program.binding_count].get()) as index:
        binding = program[_Program.bindings].get().record(_Binding, index)
        array = (arrays + Object.first_item.offset).word(binding[_Binding.array].get()).get()
        binding[_Binding.argument].get()[Argument.data].set(array[Array.data].get() + binding[_Binding.offset].get())
    call = program[_Program.call].get()
    call[Call.fault].set(0)
    with routine.count(first, stop) as index:
        program[_Program.reached].set(index)
        step = program[_Program.steps].get().record(_Step, index)
        code = step[_Step.code].get()
        for name in ("allocate", "release", "parallel_for"):
            call[getattr(Call, name)].set(code[getattr(Code, name)].get())
        status = routine.call(code[Code.kernel].get(), step[_Step.arguments].get(), call, returns="i32")
        routine.give_if(status.differs(0), status)
    routine.give()
    return module


@functools.cache
def _entry() -> Any:
    verify_layouts()
    word = ctypes.c_int64
    return ctypes.CFUNCTYPE(word, word, ctypes.py_object, word, word)(load_for_good("sequence", [_RUN])[_RUN])


class Sequence:
    """The first `free` blocks are given to each run; `fixed` has the others' addresses. For one thread."""

    def __init__(
        self, calls: abc.Sequence[tuple[Loaded, abc.Sequence[Operand]]], free: int, fixed: abc.Sequence[int]
    ) -> None:
        self._codes = [code for code, _ in calls]
        self._kept: list[object] = []
        self._steps = (_Step * len(calls))()
        bindings = []
        for step, (code, operands) in zip(self._steps, calls, strict=True):
            arguments = (Argument * len(operands))()
            for argument, (block, offset, shape, item) in zip(arguments, operands, strict=True):
                strides = [math.prod(shape[axis + 1 :]) * item for axis in range(len(shape))]
                argument.shape, argument.byte_strides = (
                    self._keep((ctypes.c_int64 * len(shape))(*values)) for values in (shape, strides)
                )
                if block < free:
                    bindings.append(_Binding(ctypes.addressof(argument), block, offset))
                else:
                    argument.data = fixed[block - free] + offset
            step.code, step.arguments = ctypes.addressof(code.record), self._keep(arguments)
        table = self._keep((_Binding * len(bindings))(*bindings))
        self._program = _Program(ctypes.addressof(self._steps), table, len(bindings), self._keep(Call()))
        self._run = functools.partial(_entry(), ctypes.addressof(self._program))

    def _keep(self, table: Any) -> int:
        self._kept.append(table)
        return ctypes.addressof(table)

    @property
    def reached(self) -> int:
        return int(self._program.reached)

    def run(self, arrays: tuple[Any, ...], first: int, stop: int) -> None:
        """`arrays` are dense numpy arrays, one for each free block. Raises what the first kernel to fail raises."""
        if status := self._run(arrays, first, stop):
            self._codes[self.reached].fail(status, self._program.call, self._steps[self.reached].arguments)
