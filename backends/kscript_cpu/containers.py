"""The native routines behind `ks.List` and `ks.Dict`, which kernels and Python both call.

A list is a growing array of words. A dict keeps its entries in order of insertion, each chained to the next one in
its bucket. A removed entry stays in place until the dict next runs out of room.
"""

import ctypes
from collections.abc import Callable, Iterable

from kscript.ir.containers import ACCESSES
from kscript.ir.nodes import Body, Call
from kscript.ir.traverse import all_expressions
from kscript.target import Target
from kscript_cpu.records import WORD_BYTES, words
from kscript_cpu.routines import Cell, Routine, Word
from kscript_llvm.builder import ModuleBuilder
from kscript_llvm.containers import ROUTINE_PREFIX

REMOVED = -1  # the `next` of an entry that is no longer in its dict

_LEAST_CAPACITY = 8
_FIBONACCI_HASH = 0x9E3779B97F4A7C15 - (1 << 64)


class Header(ctypes.Structure):
    """All zeros is an empty container. `used` counts a dict's entries with the removed ones."""

    _fields_ = words("items", "length", "capacity", "used", "buckets", "shift")


class Entry(ctypes.Structure):
    _fields_ = words("value", "key", "next")


class Routines:
    """Defines each routine in `module` when it is first asked for."""

    def __init__(self, module: ModuleBuilder, exported: bool) -> None:
        self._module, self._exported = module, exported
        self._defined: dict[str, Routine] = {}

    def __getitem__(self, name: str) -> Routine:
        if name not in self._defined:
            define = DEFINITIONS[name]
            is_cold = name == "list_reserve"
            routine = Routine(self._module, ROUTINE_PREFIX + name, arity(name), exported=self._exported, plain=is_cold)
            define(self, routine, *routine.params)
            self._defined[name] = routine
        return self._defined[name]


DEFINITIONS: dict[str, Callable[..., None]] = {}


def _routine(define: Callable[..., None]) -> None:
    DEFINITIONS[define.__name__] = define


def arity(name: str) -> int:
    return DEFINITIONS[name].__code__.co_argcount - 2


def _module_with(names: Iterable[str], exported: bool) -> ModuleBuilder:
    routines = Routines(module := ModuleBuilder(), exported)
    for name in names:
        routines[name]
    return module


def containers_module(_: Target) -> ModuleBuilder:
    """Every routine, for Python to call."""
    return _module_with(DEFINITIONS, exported=True)


def routines_for(body: Body) -> str:
    """The LLVM IR that a kernel with this body must be compiled with, or "" if it uses no container."""
    calls = [expr.name for expr in all_expressions(body) if isinstance(expr, Call) and expr.name in ACCESSES]
    return _module_with((ACCESSES[name].routine for name in calls), exported=False).definitions() if calls else ""


@_routine
def length(_: Routines, code: Routine, header: Word) -> None:
    code.give(header[Header.length].get())


@_routine
def release(_: Routines, code: Routine, header: Word) -> None:
    code.call("free", header[Header.items].get())
    code.call("memset", header, 0, ctypes.sizeof(Header))
    code.give()


@_routine
def list_reserve(_: Routines, code: Routine, header: Word, wanted: Word) -> None:
    """Make room for `wanted` elements. On failure the list is as it was."""
    code.give_if(wanted <= header[Header.capacity].get(), 1)
    capacity = (header[Header.capacity].get() * 2).at_least(wanted).at_least(_LEAST_CAPACITY)
    items = code.call("realloc", header[Header.items].get(), capacity * WORD_BYTES)
    code.give_if(items.equals(0))
    header[Header.items].set(items)
    header[Header.capacity].set(capacity)
    code.give(1)


@_routine
def list_cell(_: Routines, code: Routine, header: Word, index: Word) -> None:
    count = header[Header.length].get()
    place = (index < 0).pick(index + count, index)
    code.give_if((place < 0) | (place >= count))
    code.give(header[Header.items].get() + place * WORD_BYTES)


@_routine
def list_push_some(routines: Routines, code: Routine, header: Word, added: Word) -> None:
    """The cell past the end, which joins the list if `added` is 1 and not if it is 0."""
    count = header[Header.length].get()
    with code.when(count.equals(header[Header.capacity].get())):
        code.give_if(code.call(routines["list_reserve"], header, count + 1).equals(0))
    header[Header.length].set(count + added)
    code.give(header[Header.items].get() + count * WORD_BYTES)


@_routine
def list_push(routines: Routines, code: Routine, header: Word) -> None:
    code.give(code.call(routines["list_push_some"], header, 1))


@_routine
def list_open(routines: Routines, code: Routine, header: Word, index: Word) -> None:
    """Make a gap before `index`, which is clamped as in Python."""
    count = header[Header.length].get()
    code.give_if(code.call(routines["list_push"], header).equals(0))
    place = (index < 0).pick(index + count, index).at_least(0).at_most(count)
    cell = header[Header.items].get() + place * WORD_BYTES
    code.call("memmove", cell + WORD_BYTES, cell, (count - place) * WORD_BYTES)
    code.give(cell)


@_routine
def list_close(routines: Routines, code: Routine, header: Word, index: Word) -> None:
    cell = code.call(routines["list_cell"], header, index)
    code.give_if(cell.equals(0))
    header[Header.length].add(-1)
    following = header[Header.items].get() + header[Header.length].get() * WORD_BYTES - cell
    with code.when(following > 0):
        code.call("memmove", cell, cell + WORD_BYTES, following)
    code.give(1)


@_routine
def list_clear(_: Routines, code: Routine, header: Word) -> None:
    header[Header.length].set(0)
    code.give(1)


def _bucket(header: Word, key: Word) -> Cell:
    """Floats differ in their high bits, which are therefore folded down first."""
    return header[Header.buckets].get().word((key ^ key >> 32) * _FIBONACCI_HASH >> header[Header.shift].get())


def _add_entry(header: Word, key: Word) -> Word:
    entry, bucket = header[Header.items].get().record(Entry, header[Header.used].get()), _bucket(header, key)
    entry[Entry.key].set(key)
    entry[Entry.next].set(bucket.get())
    bucket.set(entry)
    header[Header.used].add(1)
    return entry


@_routine
def dict_cell(_: Routines, code: Routine, header: Word, key: Word) -> None:
    code.give_if(header[Header.length].get().equals(0))
    following = code.local(_bucket(header, key).get())
    with code.forever():
        entry = following.get()
        code.give_if(entry.equals(0))
        code.give_if(entry[Entry.key].get().equals(key), entry)
        following.set(entry[Entry.next].get())


@_routine
def dict_rebuild(_: Routines, code: Routine, header: Word) -> None:
    """Move the entries to a block with room for as many again. On failure the dict is as it was."""
    wanted = (header[Header.length].get() * 2).at_least(_LEAST_CAPACITY) - 1
    zeros = Word(code.code, code.code.call_external("i64", "llvm.ctlz.i64", ("i64", str(wanted)), ("i1", "false")))
    capacity = (Word(code.code, "-1") >> zeros) + 1
    block = code.call("malloc", capacity * (ctypes.sizeof(Entry) + 2 * WORD_BYTES))
    code.give_if(block.equals(0))
    old, old_count = header[Header.items].get(), header[Header.used].get()
    header[Header.items].set(block)
    header[Header.capacity].set(capacity)
    header[Header.used].set(0)
    header[Header.buckets].set(block.record(Entry, capacity))
    header[Header.shift].set(zeros - 1)
    code.call("memset", header[Header.buckets].get(), 0, capacity * (2 * WORD_BYTES))
    with code.count(0, old_count) as place:
        entry = old.record(Entry, place)
        with code.when(entry[Entry.next].get().differs(REMOVED)):
            _add_entry(header, entry[Entry.key].get())[Entry.value].set(entry[Entry.value].get())
    code.call("free", old)
    code.give(1)


@_routine
def dict_claim(routines: Routines, code: Routine, header: Word, key: Word) -> None:
    """The entry of `key`, which is added if there is none."""
    entry = code.call(routines["dict_cell"], header, key)
    code.give_if(entry.differs(0), entry)
    with code.when(header[Header.used].get().equals(header[Header.capacity].get())):
        code.give_if(code.call(routines["dict_rebuild"], header).equals(0))
    header[Header.length].add(1)
    code.give(_add_entry(header, key))


@_routine
def dict_remove(routines: Routines, code: Routine, header: Word, key: Word) -> None:
    entry = code.call(routines["dict_cell"], header, key)
    code.give_if(entry.equals(0))
    link = code.local(_bucket(header, key).address)
    with code.forever() as searching:
        code.jump_if(link.get().word().get().equals(entry), searching.done)
        link.set(link.get().word().get()[Entry.next].address)
    link.get().word().set(entry[Entry.next].get())
    entry[Entry.next].set(REMOVED)
    header[Header.length].add(-1)
    code.give(1)


@_routine
def dict_clear(_: Routines, code: Routine, header: Word) -> None:
    """Takes time for the entries that were used, however large the dict once was."""
    with code.count(0, header[Header.used].get()) as place:
        _bucket(header, header[Header.items].get().record(Entry, place)[Entry.key].get()).set(0)
    header[Header.used].set(0)
    header[Header.length].set(0)
    code.give(1)


@_routine
def dict_next(_: Routines, code: Routine, header: Word, first: Word) -> None:
    with code.count(first.at_least(0), header[Header.used].get()) as place:
        code.give_if(header[Header.items].get().record(Entry, place)[Entry.next].get().differs(REMOVED), place)
    code.give(-1)


@_routine
def dict_entry(_: Routines, code: Routine, header: Word, place: Word) -> None:
    code.give_if((place < 0) | (place >= header[Header.used].get()))
    code.give(header[Header.items].get().record(Entry, place))


@_routine
def dict_key_cell(routines: Routines, code: Routine, header: Word, place: Word) -> None:
    entry = code.call(routines["dict_entry"], header, place)
    code.give(entry.equals(0).pick(0, entry + Entry.key.offset))
