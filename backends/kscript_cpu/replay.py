"""Lets the native entry repeat a launch on a GPU, with the addresses and scalars of a call that has the same shapes.

To the entry it is a kernel like any other, which declines the calls that match none of its recorded launches.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from kscript.ir.launches import WIDEST_ACCESS
from kscript.runtime.arguments import Array
from kscript.runtime.device import NativeContext, Recording
from kscript.target import Target
from kscript_cpu.jit import load_for_good
from kscript_cpu.records import WORD_BYTES, Argument, Call, Code, Object, words
from kscript_cpu.routines import Routine, Word
from kscript_llvm.abi import Status
from kscript_llvm.builder import ModuleBuilder

_REPLAY = "kscript_replay"
_MOST_LAUNCHES = 64


class _Piece(ctypes.Structure):
    """`size` bytes at `address`, and as many where the word at `offset` in the arguments points."""

    _fields_ = words("offset", "address", "size")


class _Pointer(ctypes.Structure):
    """The word at `offset` in the arguments goes to `address`, if it is `excess` past the start of a wide access."""

    _fields_ = words("offset", "address", "excess")


class _Launch(ctypes.Structure):
    """It is `function(*arguments)`, once the `fixed` pieces are found equal and the others are copied."""

    _fields_ = words(
        *("next", "function", "arguments"),
        *("fixed", "fixed_count", "scalars", "scalar_count", "pointers", "pointer_count"),
    )


class _Launches(ctypes.Structure):
    _fields_ = (("code", Code), *words("first", *NativeContext._fields))


def _define_fill(module: ModuleBuilder) -> Routine:
    """Gives 0 unless the launch serves these arguments."""
    routine = Routine(module, "fill", 2, plain=False)
    launch, arguments = routine.params

    def on_piece(function: str, piece: Word) -> Word:
        given = (arguments + piece[_Piece.offset].get()).word().get()
        return routine.call(function, piece[_Piece.address].get(), given, piece[_Piece.size].get(), returns="i32")

    with routine.count(0, launch[_Launch.fixed_count].get()) as index:
        routine.give_if(on_piece("memcmp", launch[_Launch.fixed].get().record(_Piece, index)).differs(0))
    with routine.count(0, launch[_Launch.scalar_count].get()) as index:
        on_piece("memcpy", launch[_Launch.scalars].get().record(_Piece, index))
    with routine.count(0, launch[_Launch.pointer_count].get()) as index:
        pointer = launch[_Launch.pointers].get().record(_Pointer, index)
        data = (arguments + pointer[_Pointer.offset].get()).word().get()
        routine.give_if((data & WIDEST_ACCESS - 1).differs(pointer[_Pointer.excess].get()))
        pointer[_Pointer.address].get().word().set(data)
    routine.give(1)
    return routine


def replay_module(_: Target) -> ModuleBuilder:
    """A launch that fails has had no effect, so Python can repeat it and explain."""
    module = ModuleBuilder()
    fill, routine = _define_fill(module), Routine(module, _REPLAY, 2, exported=True)
    arguments, call = routine.params
    launches, declined = call[Call.code].get(), Status.DECLINED.value
    routine.give_if(launches[_Launches.streams_in_use].get()[Object.payload].get().differs(0), declined)
    following = routine.local(launches[_Launches.first].get())
    with routine.forever() as searching:
        launch = following.get()
        routine.give_if(launch.equals(0), declined)
        following.set(launch[_Launch.next].get())
        routine.jump_if(routine.call(fill, launch, arguments).equals(0), searching.next)
        pushed = routine.call(launches[_Launches.push].get(), launches[_Launches.handle].get(), returns="i32")
        routine.give_if(pushed.differs(0), declined)
        outcome = routine.call("PyObject_CallObject", launch[_Launch.function].get(), launch[_Launch.arguments].get())
        routine.call(launches[_Launches.pop].get(), routine.local(0).address)
        routine.call("Py_DecRef", outcome)
        routine.give_if(outcome.differs(0), Status.OK.value)
        routine.call("PyErr_Clear")
        routine.give(declined)
    return module


@functools.cache
def _routine() -> int:
    return load_for_good("replay", [_REPLAY])[_REPLAY]


class Replays:
    """The launches of one kernel for one arrangement of arguments. The entry must run `code` with the GIL held."""

    def __init__(self, context: NativeContext) -> None:
        self._record = _Launches(Code(kernel=_routine()), 0, *context)
        self._kept: list[tuple[_Launch, list[object]]] = []
        self.code: Code = self._record.code

    def forget(self) -> None:
        self._record.first = 0
        self._kept = []

    def add(self, recording: Recording, arrays: Sequence[Array], addresses: Sequence[int]) -> None:
        """`arrays` and `addresses` are those of the recorded call. Only one thread at a time may do this."""
        if len(self._kept) == _MOST_LAUNCHES:
            self.forget()
        kept: list[object] = [recording]

        def table(kind: Any, rows: Sequence[object]) -> int:
            kept.append(made := (kind * len(rows))(*rows))
            return ctypes.addressof(made)

        start, unused = ctypes.addressof(ctypes.c_char.from_buffer(recording.parameters)), table(ctypes.c_int64, [0])
        fixed, scalars, pointers = [], [], []
        for position, (array, address) in enumerate(zip(arrays, addresses, strict=True)):
            offset, place = position * ctypes.sizeof(Argument), recording.places.get(position)
            if address:
                pointers.append(_Pointer(offset, unused if place is None else start + place, address % WIDEST_ACCESS))
                for field, numbers in ((Argument.shape, array.shape), (Argument.byte_strides, array.strides)):
                    fixed.append(_Piece(offset + field.offset, table(ctypes.c_int64, numbers), WORD_BYTES * array.ndim))
            elif position in recording.fixed_scalars:
                fixed.append(_Piece(offset, table(ctypes.c_char, array.tobytes()), array.nbytes))
            elif place is not None:
                scalars.append(_Piece(offset, start + place, array.nbytes))
        launch = _Launch(self._record.first, id(recording.function), id(recording.arguments))
        launch.fixed, launch.fixed_count = table(_Piece, fixed), len(fixed)
        launch.scalars, launch.scalar_count = table(_Piece, scalars), len(scalars)
        launch.pointers, launch.pointer_count = table(_Pointer, pointers), len(pointers)
        self._kept.append((launch, kept))
        self._record.first = ctypes.addressof(launch)
