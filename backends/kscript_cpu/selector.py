"""The native entry of a kernel whose types are inferred: it passes each call on to the typed kernel that matches."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from kscript.target import Target
from kscript_cpu.callable import Instance, NativeCallable
from kscript_cpu.jit import load_for_good
from kscript_cpu.records import TYPE_TAG_MASK, Array, NumpyType, Object, type_tag, verify_layouts, words
from kscript_cpu.routines import Routine
from kscript_llvm.builder import ModuleBuilder

_SELECT = "kscript_select"
_ARGUMENT_COUNT_MASK = (1 << 63) - 1
_MOST_AXES = 32


class _Choice(ctypes.Structure):
    """A call with `count` arguments, of which the last are named in the tuple `keywords`, and who serves it."""

    _fields_ = words("next", "callee", "count", "keywords", "patterns")


class _Pattern(ctypes.Structure):
    """An argument's class. For an array, also its element type and which of its axes have length 1."""

    _fields_ = words("type", "tag", "axes")


def _axes_code(shape: Sequence[int]) -> int:
    return functools.reduce(lambda code, length: 2 * code + (length == 1), shape, 1)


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
            tag = value[Array.dtype].get()[NumpyType.tag].get() & TYPE_TAG_MASK
            code = routine.local(1)
            with routine.count(0, value[Array.rank].get().at_most(_MOST_AXES + 1)) as axis:
                code.set(code.get() * 2 + value[Array.shape].get().word(axis).get().equals(1).pick(1, 0))
            routine.give_if(tag.differs(pattern[_Pattern.tag].get()) | code.get().differs(pattern[_Pattern.axes].get()))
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
            routine.call(matches, choice, args, flagged_count & _ARGUMENT_COUNT_MASK, keywords).differs(0)
        ):
            routine.give(
                routine.call("PyObject_Vectorcall", choice[_Choice.callee].get(), args, flagged_count, keywords)
            )
        following.set(choice[_Choice.next].get())
    method = routine.call("PyObject_GetAttrString", owner, routine.address_of(module.string("__call__")))
    routine.give_if(method.equals(0))
    outcome = routine.call("PyObject_Vectorcall", method, args, flagged_count, keywords)
    routine.call("Py_DecRef", method)
    routine.give(outcome)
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
        described = [
            (type(value), type_tag(value.dtype), _axes_code(value.shape))
            if isinstance(value, np.ndarray)
            else (type(value), 0, 0)
            for value in values
        ]
        key = *described, keywords
        if key not in self._kept:
            patterns = (_Pattern * len(values))(*(_Pattern(id(kind), *rest) for kind, *rest in described))
            choice = _Choice(
                self._instance.signature, id(callee), len(values), id(keywords), ctypes.addressof(patterns)
            )
            self._kept[key] = patterns, choice, callee
            self._instance.signature = ctypes.addressof(choice)
            self._instance.entry = _entry()
