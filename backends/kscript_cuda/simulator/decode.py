"""Turns an instruction into a step that runs on a batch. Each family of instructions registers itself here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from kscript_cuda.simulator.batch import RAW, Batch
from kscript_cuda.simulator.memory import Lanes
from kscript_cuda.simulator.parse import Address, Instruction, Operand, Register

Reader: TypeAlias = Callable[[Batch], Lanes]
Writer: TypeAlias = Callable[[Batch, Lanes], None]
Action: TypeAlias = Callable[[Batch], None]

# A bfloat16 is held as its bits, and a pair as one word.
TYPES: dict[str, np.dtype[Any]] = {
    "pred": np.dtype(bool),
    **{f"{letter}{bits}": np.dtype(f"u{bits // 8}") for letter in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    **{"bf16": np.dtype("u2"), "f16x2": np.dtype("u4"), "bf16x2": np.dtype("u4"), "f32x2": np.dtype("u8")},
}


class Unknown(Exception):
    """The simulator does not implement this form of the instruction."""


@dataclass(frozen=True, slots=True)
class Gated:
    """An action that threads wait for: `gate` says which of those that have arrived may go on."""

    action: Action
    gate: Reader
    problem: str


class Decoder:
    """A modifier that no `take` asks for makes the instruction unknown, so none is ever ignored."""

    def __init__(self, instruction: Instruction) -> None:
        self.name = instruction.name
        self.operands = instruction.operands
        self.left = list(instruction.modifiers)

    def take(self, *choices: str) -> str | None:
        """The first modifier that is among `choices`."""
        for modifier in self.left:
            if modifier in choices:
                self.left.remove(modifier)
                return modifier
        return None

    def need(self, *choices: str) -> str:
        modifier = self.take(*choices)
        if modifier is None:
            raise Unknown
        return modifier

    def ignore(self, *choices: str) -> None:
        self.left = [modifier for modifier in self.left if modifier not in choices]

    def type(self) -> str:
        return self.need(*TYPES)

    def compute(self, function: Callable[..., Lanes], *types: str) -> Action:
        """The usual instruction: the first operand becomes a function of the others, which have `types`."""
        if len(types) != len(self.operands) - 1:
            raise Unknown
        write, reads = writer(self.operands[0]), list(map(reader, self.operands[1:], types))
        if len(reads) == 2:
            first, second = reads
            return lambda batch: write(batch, function(first(batch), second(batch)))
        return lambda batch: write(batch, function(*[read(batch) for read in reads]))


Family: TypeAlias = Callable[[Decoder], Action | Gated]
FAMILIES: dict[str, Family] = {}


def decodes(*names: str) -> Callable[[Family], Family]:
    def register(family: Family) -> Family:
        FAMILIES.update(dict.fromkeys(names, family))
        return family

    return register


def reader(operand: Operand, type: str) -> Reader:
    """Reads a value of this type. A wider register gives its low bits."""
    dtype = TYPES[type]
    raw = RAW[1 if type == "pred" else 8 * dtype.itemsize]
    if isinstance(operand, int):
        constant = np.array([operand % (1 << 64)], np.uint64).astype(raw).view(dtype)
        return lambda batch: constant
    if not isinstance(operand, Register):
        raise Unknown
    if operand.negated:
        return lambda batch: ~batch.get(operand)
    if RAW[operand.bits] != raw:
        return lambda batch: batch.get(operand).astype(raw).view(dtype)
    return (lambda batch: batch.get(operand)) if dtype == raw else lambda batch: batch.get(operand).view(dtype)


def writer(operand: Operand) -> Writer:
    """Writes a value's bits. A wider register gets an integer extended by its sign."""
    if operand is None:
        return lambda batch, values: None
    if not isinstance(operand, Register):
        raise Unknown
    raw = RAW[operand.bits]

    def write(batch: Batch, values: Lanes) -> None:
        if values.dtype is not raw:
            values = values.view(raw) if values.itemsize == raw.itemsize else values.astype(raw)
        batch.set(operand, values)

    return write


def parts(operand: Operand) -> tuple[Operand, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def address(operand: Operand, space: str | None) -> Reader:
    """Reads an int64 address. Those in shared memory have 32 bits."""
    if not isinstance(operand, Address):
        raise Unknown
    base, offset = reader(operand.base, "s32" if space == "shared" else "s64"), operand.offset
    return lambda batch: (base(batch) + offset).astype(np.int64, copy=False)


def state_space(decoder: Decoder) -> str | None:
    """None stands for a generic address."""
    space = decoder.take(
        "global", "shared", "shared::cta", "shared::cluster", "local", "param", "param::entry", "const"
    )
    return space and space.partition("::")[0]
