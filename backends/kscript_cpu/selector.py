"""The native entry of a kernel whose types are inferred: it passes each call on to the typed kernel that matches."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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
    WORD_BYTES,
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
_MOST_PARTS = 256


class _Choice(ctypes.Structure):
    """A call with `count` arguments, of which the last are named in the tuple `keywords`, and who serves it.

    Its parts are the arguments, and then the items of each tuple among the parts. Each has one of `patterns`. With
    `sources`, the callee gets those in place of the arguments, the last of them by `passed_keywords`.
    """

    _fields_ = words(
        *("next", "callee", "count", "keywords", "patterns", "part_count"),
        *("sources", "source_count", "passed_positional", "passed_keywords"),
    )


class _Pattern(ctypes.Structure):
    """A part's class. For an array, also its element type and which of its axes have length 1.

    Another library's tensor has the DLPack function `describe`, and DLPack's code for the type as its `tag`. A tuple
    has `length_code`, which is 1 more than its length. A string, a type or a function must be the `very` object.
    """

    _fields_ = words("type", "tag", "axes", "describe", "length_code", "very")


class _Source(ctypes.Structure):
    """The object `default`, or else the part with this `index`."""

    _fields_ = words("index", "default")


@dataclass(frozen=True, slots=True)
class Spread:
    """Calls `callee` with what `values` makes of a call's arguments. The last of those go by `keywords`."""

    callee: Callable[..., Any]
    values: Callable[[Sequence[Any], Mapping[str, Any]], list[Any]]
    keywords: tuple[str, ...]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self.values(args, kwargs)
        count = len(values) - len(self.keywords)
        return self.callee(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))


def is_constant(value: object) -> bool:
    """Whether a kernel is compiled for this very value."""
    return value is None or isinstance(value, (str, np.dtype)) or callable(value)


def _axes_code(shape: Sequence[int]) -> int:
    return functools.reduce(lambda code, length: 2 * code + (length == 1), shape, 1)


def _pattern(value: Any) -> _Pattern:
    kind = id(type(value))
    if isinstance(value, np.ndarray):
        return _Pattern(kind, type_tag(value.dtype), _axes_code(value.shape))
    if describe := dlpack.describing_function(type(value)):
        return _Pattern(kind, dlpack.described(value).dtype, _axes_code(value.shape), describe)
    if isinstance(value, tuple):
        return _Pattern(kind, length_code=len(value) + 1)
    return _Pattern(kind, very=id(value) * is_constant(value))


def _parts(values: Sequence[object]) -> tuple[list[object], list[object]]:
    """All of them, and for each of `values` its `_Source`, or for a tuple those of its items."""
    parts, starts = list(values), {}
    for index, part in enumerate(parts):
        if isinstance(part, tuple):
            starts[index] = range(len(parts), len(parts) + len(part))
            parts += part

    def source(index: int) -> object:
        return tuple(map(source, starts[index])) if index in starts else _Source(index)

    return parts, list(map(source, range(len(values))))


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
    routine = Routine(module, "matches", 5)
    choice, args, given, keywords, parts = routine.params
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
        parts.word(index).set(args.word(index).get())
    found = routine.local(choice[_Choice.count].get())
    with routine.count(0, choice[_Choice.part_count].get()) as index:
        pattern, value = choice[_Choice.patterns].get().record(_Pattern, index), parts.word(index).get()
        very, length = pattern[_Pattern.very].get(), pattern[_Pattern.length_code].get() - 1
        routine.give_if(value[Object.type].get().differs(pattern[_Pattern.type].get()))
        routine.give_if(very.differs(0) & very.differs(value))
        with routine.when(length >= 0):
            routine.give_if(value[Object.payload].get().differs(length))
            routine.call(
                "memcpy", parts.word(found.get()).address, value + Object.first_item.offset, length * WORD_BYTES
            )
            found.add(length)
        with routine.when(pattern[_Pattern.axes].get().differs(0)):
            _match_array(routine, pattern, value)
    routine.give(1)
    return routine


def _give_outcome(routine: Routine, choice: Word, parts: Word) -> None:
    callee, sources = choice[_Choice.callee].get(), choice[_Choice.sources].get()
    with routine.when(sources.equals(0)):
        routine.give(routine.call("PyObject_Vectorcall", callee, *routine.params[1:]))
    passed = routine.stack(choice[_Choice.source_count].get() * WORD_BYTES)
    with routine.count(0, choice[_Choice.source_count].get()) as index:
        source = sources.record(_Source, index)
        default = source[_Source.default].get()
        passed.word(index).set(default.differs(0).pick(default, parts.word(source[_Source.index].get()).get()))
    call = passed, choice[_Choice.passed_positional].get(), choice[_Choice.passed_keywords].get()
    routine.give(routine.call("PyObject_Vectorcall", callee, *call))


def selector_module(_: Target) -> ModuleBuilder:
    module = ModuleBuilder()
    matches, routine = _define_matches(module), Routine(module, _SELECT, 4, exported=True)
    owner, args, flagged_count, keywords = routine.params
    following, parts = routine.local(owner[Instance.signature].get()), routine.stack(_MOST_PARTS * WORD_BYTES)
    with routine.forever() as searching:
        choice = following.get()
        routine.jump_if(choice.equals(0), searching.done)
        given = flagged_count & ARGUMENT_COUNT_MASK
        with routine.when(routine.call(matches, choice, args, given, keywords, parts).differs(0)):
            _give_outcome(routine, choice, parts)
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
        parts, places = _parts(values)
        try:
            patterns = (_Pattern * len(parts))(*map(_pattern, parts))
        except BufferError:  # which the callee explains
            return
        if (key := (bytes(patterns), keywords)) in self._kept or len(parts) > _MOST_PARTS:
            return
        choice = _Choice(self._instance.signature, id(callee), len(values), id(keywords))
        choice.patterns, choice.part_count = ctypes.addressof(patterns), len(parts)
        kept = [choice, patterns, callee, *(part if is_constant(part) else type(part) for part in parts)]
        if isinstance(callee, Spread):
            count = len(values) - len(keywords)
            passed = callee.values(places[:count], dict(zip(keywords, places[count:], strict=True)))
            rows = [each if isinstance(each, _Source) else _Source(default=id(each)) for each in passed]
            kept += [passed, sources := (_Source * (len(rows) + 1))(*rows)]  # never empty, so it has an address
            choice.callee, choice.sources, choice.source_count = id(callee.callee), ctypes.addressof(sources), len(rows)
            choice.passed_positional = len(rows) - len(callee.keywords)
            choice.passed_keywords = id(callee.keywords) if callee.keywords else 0
        self._kept[key] = kept
        self._instance.signature = ctypes.addressof(choice)
        self._instance.entry = _entry()
