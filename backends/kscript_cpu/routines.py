"""A notation for the small native routines that surround kernels.

Integers and addresses are all 64-bit `Word`s, which the C conventions of x86-64 and AArch64 pass alike. Records are
ctypes structures, so that Python and native code share one definition of each layout.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from kscript_llvm.builder import FunctionBuilder, Loop, ModuleBuilder

Operand: TypeAlias = "Word | int"


@dataclass(frozen=True, slots=True)
class Flag:
    """A truth value. Both sides of `&` and `|` are always evaluated."""

    code: FunctionBuilder
    name: str

    def __and__(self, other: "Flag") -> "Flag":
        return Flag(self.code, self.code.value(f"and i1 {self.name}, {other.name}"))

    def __or__(self, other: "Flag") -> "Flag":
        return Flag(self.code, self.code.value(f"or i1 {self.name}, {other.name}"))

    def __invert__(self) -> "Flag":
        return Flag(self.code, self.code.value(f"xor i1 {self.name}, true"))

    def pick(self, then: Operand, otherwise: Operand) -> "Word":
        return Word(self.code, self.code.value(f"select i1 {self.name}, i64 {then}, i64 {otherwise}"))


def _arithmetic(instruction: str) -> Callable[["Word", Operand], "Word"]:
    return lambda left, right: Word(left.code, left.code.value(f"{instruction} i64 {left}, {right}"))


def _comparison(predicate: str) -> Callable[["Word", Operand], Flag]:
    return lambda left, right: Flag(left.code, left.code.value(f"icmp {predicate} i64 {left}, {right}"))


@dataclass(frozen=True, slots=True, eq=False)
class Word:
    """A signed integer or an address."""

    code: FunctionBuilder
    name: str

    __add__, __sub__, __mul__, __floordiv__, __mod__ = map(_arithmetic, ("add", "sub", "mul", "sdiv", "srem"))
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_arithmetic, ("and", "or", "xor", "shl", "lshr"))
    __lt__, __le__, __gt__, __ge__, equals, differs = map(_comparison, ("slt", "sle", "sgt", "sge", "eq", "ne"))

    def __str__(self) -> str:
        return self.name

    def __abs__(self) -> "Word":
        return (self < 0).pick(self * -1, self)

    def at_most(self, limit: Operand) -> "Word":
        return (self < limit).pick(self, limit)

    def at_least(self, limit: Operand) -> "Word":
        return (self > limit).pick(self, limit)

    def __getitem__(self, field: Any) -> "Cell":
        """A field, such as `Route.next`, of the record at this address."""
        return Cell(self.code, self._pointer("i8", field.offset), f"i{8 * field.size}")

    def word(self, index: Operand = 0) -> "Cell":
        """An element of the array of words at this address."""
        return Cell(self.code, self._pointer("i64", index), "i64")

    def record(self, kind: type[ctypes.Structure], index: Operand) -> "Word":
        """The address of an element of the array of records at this address."""
        size = ctypes.sizeof(kind)
        return self + index * size

    def _pointer(self, unit: str, offset: Operand) -> str:
        base = self.code.value(f"inttoptr i64 {self} to ptr")
        return self.code.value(f"getelementptr {unit}, ptr {base}, i64 {offset}") if offset != 0 else base


@dataclass(frozen=True, slots=True)
class Cell:
    """An integer in memory. The atomic operations take whole words."""

    code: FunctionBuilder
    pointer: str
    type: str

    @property
    def address(self) -> Word:
        return Word(self.code, self.code.value(f"ptrtoint ptr {self.pointer} to i64"))

    def get(self) -> Word:
        value = self.code.load(self.type, self.pointer)
        return Word(self.code, value if self.type == "i64" else self.code.value(f"sext {self.type} {value} to i64"))

    def set(self, value: Operand) -> None:
        stored = str(value) if self.type == "i64" else self.code.value(f"trunc i64 {value} to {self.type}")
        self.code.store(self.type, stored, self.pointer)

    def add(self, value: Operand) -> None:
        self.set(self.get() + value)

    def atomic_get(self) -> Word:
        return Word(self.code, self.code.value(f"load atomic i64, ptr {self.pointer} seq_cst, align 8"))

    def atomic_set(self, value: Operand, ordering: str = "release") -> None:
        self.code.do(f"store atomic i64 {value}, ptr {self.pointer} {ordering}, align 8")

    def atomic_add(self, value: Operand) -> Word:
        """Gives the value from before."""
        return Word(self.code, self.code.value(f"atomicrmw add ptr {self.pointer}, i64 {value} seq_cst"))

    def atomic_replace(self, old: Operand, new: Operand) -> Flag:
        """Store `new` if the cell holds `old`, and say whether it did."""
        outcome = self.code.value(f"cmpxchg ptr {self.pointer}, i64 {old}, i64 {new} seq_cst seq_cst")
        return Flag(self.code, self.code.value(f"extractvalue {{i64, i1}} {outcome}, 1"))


class Routine:
    """A native function that takes `arity` words, then values of the `extra` types, and returns a word.

    A `plain` one is not optimised, which takes five times as long as compiling it does.
    """

    def __init__(
        self,
        module: ModuleBuilder,
        name: str,
        arity: int,
        extra: Sequence[str] = (),
        *,
        exported: bool = False,
        plain: bool = True,
        returns: str = "i64",
    ) -> None:
        params, attributes = [*["i64"] * arity, *extra], "noinline optnone" * plain
        self.code = module.function(name, returns, params, internal=not exported, attributes=attributes)
        self.params = [Word(self.code, param) for param in self.code.params[:arity]]

    def external(self, name: str) -> Word:
        """The address of an object that the linker supplies."""
        return self.address_of(self.code.module.variable(name, "external global i8"))

    def address_of(self, symbol: "str | Routine") -> Word:
        name = symbol.code.symbol if isinstance(symbol, Routine) else symbol
        return Word(self.code, self.code.value(f"ptrtoint ptr {name} to i64"))

    def local(self, initial: Operand) -> Cell:
        cell = Cell(self.code, self.code.alloca("i64"), "i64")
        cell.set(initial)
        return cell

    def stack(self, size: Operand) -> Word:
        """The address of `size` bytes that last until the routine returns."""
        if isinstance(size, int):
            return self.address_of(self.code.alloca(f"[{size} x i8]"))
        return self.address_of(self.code.value(f"alloca i8, i64 {size}, align 8"))

    def call(self, callee: "str | Routine | Word", *args: Operand, returns: str = "i64") -> Word:
        """Call a C function by name, another routine, or an address. `returns` is "i32" for a C int."""
        if isinstance(callee, str):
            symbol = self.code.module.declare(callee, returns, *["i64"] * len(args))
        else:
            symbol = callee.code.symbol if isinstance(callee, Routine) else callee.word().pointer
        result = self.code.call(returns, symbol, *(f"i64 {arg}" for arg in args))
        return Word(self.code, result if returns == "i64" else self.code.value(f"sext {returns} {result} to i64"))

    def give(self, value: Operand = 0) -> None:
        """Return from the routine."""
        self.code.ret(str(value))

    def give_if(self, condition: Flag, value: Operand = 0) -> None:
        with self.when(condition):
            self.give(value)

    def when(self, condition: Flag) -> AbstractContextManager[None]:
        return self.code.when(condition.name)

    def branch(self, condition: Flag, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        self.code.choose(condition.name, then, otherwise)

    def jump_if(self, condition: Flag, label: str) -> None:
        self.code.jump_if(condition.name, label)

    def forever(self) -> AbstractContextManager[Loop]:
        return self.code.loop()

    @contextmanager
    def count(self, start: Operand, stop: Operand) -> Iterator[Word]:
        with self.code.count(str(start), str(stop)) as loop:
            yield Word(self.code, loop.counter)
