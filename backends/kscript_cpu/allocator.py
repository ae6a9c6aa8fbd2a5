"""The allocator behind a kernel's heap temporaries. It is free of Python and of locks.

malloc hands large blocks back to the system, so that a kernel would fault their pages in again on every call. Such
blocks are therefore rounded up to a power of two, and kept in a table with one row of slots for each size.
"""

import ctypes

from kscript.target import Target
from kscript_cpu.records import ALLOCATE, RELEASE, words
from kscript_cpu.routines import Cell, Routine, Word
from kscript_llvm.abi import ALIGNMENT
from kscript_llvm.builder import ModuleBuilder

_SMALLEST_KEPT_BITS, _LARGEST_KEPT_BITS = 16, 26
_MOST_KEPT_BYTES = 128 << 20
_SLOT_BITS = 6
_SLOTS = 1 << _SLOT_BITS
_HUGE_PAGE_BYTES = 2 << 20
_MADV_HUGEPAGE = 14
_FIBONACCI_HASH = 0x61C8864680B583EB


class _Header(ctypes.Structure):
    """Lies just before each block. `bits` is 0 for a block that is not to be kept."""

    _fields_ = words("allocation", "bits")


_HEADER_BYTES = ctypes.sizeof(_Header)


class _Table:
    """The kept blocks, as one routine sees them."""

    def __init__(self, routine: Routine) -> None:
        module, rows = routine.code.module, _LARGEST_KEPT_BITS - _SMALLEST_KEPT_BITS + 1
        self._slots = routine.address_of(
            module.variable("kept_blocks", f"internal global [{rows * _SLOTS} x i64] zeroinitializer")
        )
        self.kept_bytes = routine.address_of(module.variable("kept_bytes", "internal global i64 0")).word()
        # Each thread starts at a slot of its own, so it tends to get back the block that is in its cache.
        self._first = routine.call("pthread_self") * _FIBONACCI_HASH >> 64 - _SLOT_BITS

    def slot(self, bits: Word, attempt: Word) -> Cell:
        return self._slots.word((bits - _SMALLEST_KEPT_BITS) * _SLOTS + (self._first + attempt & _SLOTS - 1))


def _power_of_two(bits: Word) -> Word:
    return Word(bits.code, "1") << bits


def _define_allocate(module: ModuleBuilder, target: Target) -> None:
    routine = Routine(module, ALLOCATE, 1, exported=True)
    (wanted,) = routine.params
    routine.give_if((wanted >> 62).differs(0))
    size, size_bits = routine.local(wanted), routine.local(0)
    with routine.when((wanted > 1 << _SMALLEST_KEPT_BITS - 1) & (wanted <= 1 << _LARGEST_KEPT_BITS)):
        zeros = routine.code.call_external("i64", "llvm.ctlz.i64", ("i64", str(wanted - 1)), ("i1", "false"))
        bits = Word(routine.code, "64") - Word(routine.code, zeros)
        table = _Table(routine)
        with routine.count(0, _SLOTS) as attempt:
            slot = table.slot(bits, attempt)
            kept = slot.atomic_get()
            with routine.when(kept.differs(0)), routine.when(slot.atomic_replace(kept, 0)):
                table.kept_bytes.atomic_add(_power_of_two(bits) * -1)
                routine.give(kept)
        size.set(_power_of_two(bits))
        size_bits.set(bits)

    is_huge = size.get() >= 2 * _HUGE_PAGE_BYTES
    alignment = is_huge.pick(_HUGE_PAGE_BYTES, ALIGNMENT)
    allocation = routine.call("malloc", size.get() + alignment + _HEADER_BYTES)
    routine.give_if(allocation.equals(0))
    block = allocation + _HEADER_BYTES + alignment - 1 & alignment * -1
    header = block - _HEADER_BYTES
    header[_Header.allocation].set(allocation)
    header[_Header.bits].set(size_bits.get())
    if "linux" in target.triple:
        with routine.when(is_huge):
            routine.call("madvise", block, size.get(), _MADV_HUGEPAGE)
    routine.give(block)


def _define_release(module: ModuleBuilder) -> None:
    routine = Routine(module, RELEASE, 1, exported=True)
    (block,) = routine.params
    header = block - _HEADER_BYTES
    bits = header[_Header.bits].get()
    with routine.when(bits.differs(0)):
        table, size = _Table(routine), _power_of_two(bits)
        has_room = table.kept_bytes.atomic_add(size) + size <= _MOST_KEPT_BYTES
        with routine.when(has_room), routine.count(0, _SLOTS) as attempt:
            routine.give_if(table.slot(bits, attempt).atomic_replace(0, block))
        table.kept_bytes.atomic_add(size * -1)
    routine.call("free", header[_Header.allocation].get())
    routine.give()


def allocator_module(target: Target) -> ModuleBuilder:
    module = ModuleBuilder()
    _define_allocate(module, target)
    _define_release(module)
    return module
