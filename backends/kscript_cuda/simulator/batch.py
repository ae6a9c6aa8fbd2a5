"""The state of some whole blocks of a launch, whose threads run together as the lanes of numpy arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import numpy as np

from kscript_cuda.simulator import memory
from kscript_cuda.simulator.memory import Access, GlobalMemory, Lanes, Region, Violation, window
from kscript_cuda.simulator.parse import Entry, Register

WARP = 32
Extents: TypeAlias = tuple[int, int, int]

SPACES = {"shared": memory.SHARED, "local": memory.LOCAL, "param": memory.PARAMETERS, "const": memory.CONSTANTS}
RAW: dict[int, np.dtype[Any]] = {1: np.dtype(bool), **{bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}}
_UNSET = {bits: np.array([0xFFF9_DEAD_FFC1_FFAD], np.uint64).astype(dtype) for bits, dtype in RAW.items()}


@dataclass(frozen=True, slots=True)
class Launch:
    entry: Entry
    grid: Extents
    block: Extents
    shared_bytes: int
    parameters: bytes
    memory: GlobalMemory


class Batch:
    """`lanes` are the running threads, or None for all. A register that is the same in every lane has one element.

    Registers are never changed in place, so instructions may pass them on without copying.
    """

    def __init__(self, launch: Launch, blocks: range) -> None:
        self.launch = launch
        self.first_block = blocks.start
        self.block_size = prod(launch.block)
        self.size = len(blocks) * self.block_size
        self.everyone = np.arange(self.size)
        self.block, self.thread = np.divmod(self.everyone, self.block_size)
        self.lane = self.thread % WARP
        self.warp = self.block * -(-self.block_size // WARP) + self.thread // WARP
        self.stamps = (self.block + blocks.start) << memory.BLOCK_SHIFT | self.thread
        self.alive = np.ones(self.size, bool)
        self.lanes: Lanes | None = None
        self.instruction = 0
        self.shared = Region("shared memory", launch.entry.shared_bytes + launch.shared_bytes, len(blocks))
        self._windows = {
            memory.SHARED: self.shared,
            memory.LOCAL: Region("local memory", launch.entry.local_bytes, self.size, private=True),
            memory.PARAMETERS: Region.holding("the parameters", launch.parameters),
            memory.CONSTANTS: Region.holding("the constants", launch.entry.constants),
        }
        self._registers = {name: np.asarray(value, np.uint32).reshape(-1) for name, value in self._special()}
        self._units: dict[type, Any] = {}

    def _special(self) -> Iterator[tuple[str, Any]]:
        places = ("tid", self.thread, self.launch.block), ("ctaid", self.block + self.first_block, self.launch.grid)
        for name, number, extents in places:
            for axis, value, extent in zip("xyz", np.unravel_index(number, extents, order="F"), extents, strict=True):
                yield f"%{name}.{axis}", value if extent > 1 else 0
                yield f"%n{name}.{axis}", extent
        yield "%laneid", self.lane
        yield "%warpid", self.thread // WARP

    def unit(self, kind: type[Any]) -> Any:
        """The state that one family of instructions keeps, made on first use."""
        if kind not in self._units:
            self._units[kind] = kind(self)
        return self._units[kind]

    # The running threads

    @property
    def running(self) -> Lanes:
        return self.everyone if self.lanes is None else self.lanes

    def of_running(self, values: Lanes) -> Lanes:
        return values if self.lanes is None or len(values) == 1 else values[self.lanes]

    def spread(self, values: Lanes) -> Lanes:
        """With one element for each running thread."""
        count = len(self.running)
        return values if len(values) == count else values.repeat(count, axis=0)

    def check(self, holds: Lanes, problem: str, action: str) -> None:
        if not holds.all():
            raise Violation(problem, action, int(np.argmin(holds)))

    def get(self, register: Register) -> Lanes:
        values = self._registers.get(register.name)
        if values is None:
            return _UNSET[register.bits]
        return values if self.lanes is None or len(values) == 1 else values[self.lanes]

    def set(self, register: Register, values: Lanes) -> None:
        if self.lanes is not None:
            merged = np.empty(self.size, values.dtype)
            merged[:] = self._registers.get(register.name, _UNSET[register.bits])
            merged[self.lanes] = values
            values = merged
        self._registers[register.name] = values

    # Memory

    def locate(self, space: str | None, addresses: Lanes, width: int, kind: Access) -> Iterator[tuple[Region, Lanes]]:
        """Each region that the running threads address, with their offsets in it. Meanwhile only they run."""
        addresses = self.spread(addresses)
        if space in SPACES:
            yield self._checked(SPACES[space], addresses, width, kind)
            return
        numbers = addresses >> memory.WINDOW_BITS
        if (numbers == numbers[0]).all():
            yield self._checked(int(numbers[0]), addresses - window(int(numbers[0])), width, kind)
            return
        outer, running = self.lanes, self.running
        for number in np.unique(numbers).tolist():
            self.lanes = running[numbers == number]
            yield self._checked(number, addresses[numbers == number] - window(number), width, kind)
        self.lanes = outer

    def _checked(self, number: int, offsets: Lanes, width: int, kind: Access) -> tuple[Region, Lanes]:
        region = self._windows.get(number) or self.launch.memory.region(window(number))
        if region is None:
            address = (int(offsets[0]) + window(number)) % (1 << 64)
            raise Violation("out-of-bounds access", f"uses the address {address:#x}, which is in no allocation", 0)
        region.check_bounds(kind, offsets, width)
        if number in (memory.SHARED, memory.LOCAL):
            offsets = (
                offsets + self.of_running(self.block if number == memory.SHARED else self.everyone) * region.stride
            )
        return region, offsets

    def describe(self, block: int, thread: int) -> str:
        """A thread by its coordinates. `block` counts from the start of the launch."""
        places = ((thread, self.launch.block), (block, self.launch.grid))
        names = (tuple(map(int, np.unravel_index(number, extents, order="F"))) for number, extents in places)
        return "thread {} of block {}".format(*names)

    def describe_lane(self, lane: int) -> str:
        return self.describe(self.first_block + self.block[lane], self.thread[lane])
