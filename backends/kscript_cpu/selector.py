"""The native entry of a kernel whose types are inferred: it passes each call on to the typed kernel that matches."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kscript.ir.limits import MAX_RANK
from kscript.runtime import dlpack
from kscript.runtime.dlpack import Tensor
from kscript.target import Target
from kscript_cpu.callable import Instance, NativeCallable
from kscript_cpu.execute import pass_to_python
from kscript_cpu.foreign import refuse_if
from kscript_cpu.jit import load_for_good
from kscript_cpu.records import (
    ARGUMENT_COUNT_MASK,
    TYPE_TAG_MASK,
    Array,
    NumpyType,
    Object,
    type_tag,
    verify_layouts,
    words,
)
from kscript_cpu.routines import Routine, Word
from kscript_llvm.builder import ModuleBuilder

_SELECT = "kscript_select"


class _Choice(ctypes.Structure):
    """A call with `count` arguments, of which the last are named in the tuple `keywords`, and who serves it."""

    _fields_ = words("next", "callee", "count", "keywords", "patterns")


class _Pattern(ctypes.Structure):
    """An argument's class. For an array, also its element type and which of its axes have length 1.

    Another library's tensor has the DLPack function `describe`, and DLPack's code for the type as its `tag`.
    """

    _fields_ = words("type", "tag", "axes", "describe")


def _axes_code(shape: Sequence[int]) -> int:
    return functools.reduce(lambda code, length: 2 * code + (length == 1), shape, 1)


def _pattern(value: Any) -> tuple[type, int, int, int]:
    if isinstance(value, np.ndarray):
        return type(value), type_tag(value.dtype), _axes_code(value.shape), 0
    if describe := dlpack.describing_function(type(value)):
        return type(value), dlpack.described(value).dtype, _axes_code(value.shape), describe
    return type(value), 0, 0, 0


def _match_array(routine: Routine, pattern: Word, value: Word) -> None:
    def compare(tag: Word, rank: Word, shape: Word) -> None:
        code = routine.local(1)
        with routine.count(0, rank.at_most(MAX_RANK + 1)) as axis:
            code.set(code.get() * 2 + shape.word(axis).get().equals(1).pick(1, 0))
        routine.give_if(tag.differs(pattern[_Pattern.tag].get()) | code.get().differs(pattern[_Pattern.axes].get()))

    def from_numpy() -> None:
        tag = value[Array.dtype].get()[NumpyType.tag].get() & TYPE_TAG_MASK
        compare(tag, value[Array.rank].get(), value[Array.shape].get())

    def through_dlpack() -> None:
        tensor = routine.stack(ctypes.sizeof(Tensor))
        refuse_if(routine, routine.call(pattern[_Pattern.describe].get(), value, tensor, returns="i32").differs(0))
        compare(tensor[Tensor.dtype].get(), tensor[Tensor.rank].get(), tensor[Tensor.shape].get())

    routine.branch(pattern[_Pattern.describe].get().equals(0), from_numpy, through_dlpack)


def _define_matches(module: ModuleBuilder) -> Routine:
    routine = Routine(module, "matches", 4)
    choice, args, given, keywords = routine.params
    named = routine.local(0)
    with routine.when(keywords.differs(0)):
        named.set(keywords[Object.payload].get())
    names = choice[_Choice.keywords].get()
    routine.give_if(names[Object.payload].get().differs(named.get()))
    routine.give_if(choice[_Choice.count].get().differs(given + named.get()))
    with routine.count(0, named.get()) as index:
        wanted, seen = ((each + Object.first_item.offset).word(index).get() for each in (names, keywords))
        routine.give_if(wanted.differs(seen))
    with routine.count(0, choice[_Choice.count].get()) as index:
        pattern, value = choice[_Choice.patterns].get().record(_Pattern, index), args.word(index).get()
        routine.give_if(value[Object.type].get().differs(pattern[_Pattern.type].get()))
        with routine.when(pattern[_Pattern.axes].get().differs(0)):
            _match_array(routine, pattern, value)
    routine.give(1)
    return routine


def selector_module(_: Target) -> ModuleBuilder:
    module = ModuleBuilder()
    matches, routine = _define_matches(module), Routine(module, _SELECT, 4, exported=True)
    owner, args, flagged_count, keywords = routine.params
    following = routine.local(owner[Instance.signature].get())
    with routine.forever() as searching:
        choice = following.get()
        routine.jump_if(choice.equals(0), searching.done)
        with routine.when(
            routine.call(matches, choice, args, flagged_count & ARGUMENT_COUNT_MASK, keywords).differs(0)
        ):
            routine.give(
                routine.call("PyObject_Vectorcall", choice[_Choice.callee].get(), args, flagged_count, keywords)
            )
        following.set(choice[_Choice.next].get())
    pass_to_python(routine)
    return module


@functools.cache
def _entry() -> int:
    verify_layouts()
    return load_for_good("selector", [_SELECT])[_SELECT]


class Selector:
    """Calls that no choice matches go to the owner's `__call__`. The owner must keep this object alive."""

    def __init__(self, owner: NativeCallable) -> None:
        self._instance = Instance.from_address(id(owner))
        self._kept: dict[object, object] = {}

    def add(self, values: Sequence[object], keywords: tuple[str, ...], callee: object) -> None:
        """Send to `callee` the calls whose arguments are like `values`. Only one thread at a time may do this."""
        try:
            described = list(map(_pattern, values))
        except BufferError:  # which the callee explains
            return
        key = *described, keywords
        if key not in self._kept:
            patterns = (_Pattern * len(values))(*(_Pattern(id(kind), *rest) for kind, *rest in described))
            choice = _Choice(
                self._instance.signature, id(callee), len(values), id(keywords), ctypes.addressof(patterns)
            )
            self._kept[key] = patterns, choice, callee
            self._instance.signature = ctypes.addressof(choice)
            self._instance.entry = _entry()
