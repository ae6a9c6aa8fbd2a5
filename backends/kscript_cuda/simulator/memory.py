"""Simulated memory, which knows its bounds, which bytes were written, and who touched them since the last barrier."""

from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Lanes: TypeAlias = NDArray[Any]
Access: TypeAlias = Literal["read", "write", "atomic", "guess"]  # A guess is a read that a swap will check.

# Each region lies in the middle of its own window of addresses, so that a stray address still names its region.
WINDOW_BITS = 40
SHARED, LOCAL, PARAMETERS, CONSTANTS = range(1, 5)
_FIRST_ALLOCATION = 256  # above the host's addresses

# A stamp says who made an access: block, barriers passed, and thread, from the high bits down.
THREAD_MASK = (1 << 10) - 1
SEVERAL_THREADS = 1 << 10
BARRIER = 1 << 11
BLOCK_SHIFT = 35
SEVERAL_BLOCKS = 1 << 61
IN_FLIGHT = 1 << 62
NOBODY = -1

_WIDEST_ACCESS = 16
_POISON = 0xFF
_BY_WORD = ("atomic", "guess")
_CONFLICTS: dict[Access, tuple[Access, ...]] = {
    "read": ("write", "atomic"),
    "atomic": ("write", "read"),
    "write": ("write", "read", "atomic"),
}


def window(number: int) -> int:
    return (2 * number + 1) << WINDOW_BITS - 1


class Violation(Exception):
    """The access of the running thread at `position` is wrong. `other` is the stamp and instruction of a rival."""

    def __init__(self, problem: str, action: str, position: int, other: tuple[Access, int, int] | None = None) -> None:
        super().__init__(problem)
        self.problem, self.action, self.position, self.other = problem, action, position, other


def _unordered(earlier: Lanes, stamps: Lanes) -> tuple[Lanes, Lanes]:
    """Where the earlier access came from another thread since the last barrier, and where from another block."""
    difference = earlier ^ stamps
    return (difference - 1).view(np.uint64) < BARRIER - 1, difference >= 1 << BLOCK_SHIFT


class _History:
    """The last access of each kind to each cell. Cells are as wide as the narrowest access so far."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._cell_bytes = _WIDEST_ACCESS
        self._last: dict[Access, tuple[Lanes, Lanes]] = {}

    def cells(self, offsets: Lanes, width: int) -> Lanes:
        """A row of cells for each access."""
        if width < self._cell_bytes:
            parts, self._cell_bytes = self._cell_bytes // width, width
            self._last = {kind: (who.repeat(parts), at.repeat(parts)) for kind, (who, at) in self._last.items()}
        first: Lanes = (offsets // self._cell_bytes)[:, None]
        return first if width == self._cell_bytes else first + np.arange(width // self._cell_bytes)

    def conflict(self, kind: Access, cells: Lanes, stamps: Lanes, changes: Lanes | None) -> Violation | None:
        """Two writes of one value do not conflict: `changes` says which accesses write something new."""
        for earlier_kind in _CONFLICTS[kind]:
            if earlier_kind in self._last:
                who, at = self._last[earlier_kind]
                earlier = who[cells]
                clash = np.logical_or(*_unordered(earlier, stamps))
                if changes is not None and earlier_kind == "write":
                    clash &= changes[:, None] | (earlier >= IN_FLIGHT)
                if clash.any():
                    row, column = np.argwhere(clash)[0]
                    return Violation("race", "", row, (earlier_kind, earlier[row, column], at[cells[row, column]]))
        return None

    def record(self, kind: Access, cells: Lanes, stamps: Lanes, instruction: int, replacing: bool = False) -> None:
        if kind not in self._last:
            count = self._size // self._cell_bytes
            self._last[kind] = np.full(count, NOBODY), np.zeros(count, np.int32)
        who, at = self._last[kind]
        earlier = who[cells]
        who[cells], at[cells] = stamps, instruction
        if replacing:
            return
        # Whoever was there before, or got there in this same instruction, must not be forgotten.
        before, now = _unordered(earlier, stamps), _unordered(who[cells], stamps)
        for flag, old, new in zip((SEVERAL_THREADS, SEVERAL_BLOCKS), before, now, strict=True):
            who[cells[old | new]] |= flag


class Region:
    """`copies` stretches of `size` bytes: one of global memory, one per block of shared, one per thread of local."""

    def __init__(self, name: str, size: int, copies: int = 1, *, private: bool = False) -> None:
        self.name = name
        self.size = size
        self.stride = -(-size // _WIDEST_ACCESS) * _WIDEST_ACCESS
        self.data = np.full(self.stride * copies, _POISON, np.uint8)
        self.writable = True
        self._private = private
        self._written = None if private else np.zeros(len(self.data), np.uint8)
        self._history: _History | None = None

    @classmethod
    def holding(cls, name: str, data: bytes) -> "Region":
        region = cls(name, len(data))
        region.fill(np.frombuffer(data, np.uint8))
        region.writable = False
        return region

    def fill(self, data: Lanes, offset: int = 0) -> None:
        self.data[offset : offset + len(data)] = data
        if self._written is not None:
            self._written[offset : offset + len(data)] = 1
            if len(data) == self.size:
                self._written = None

    def forget_accesses(self) -> None:
        self._history = None

    def check_bounds(self, kind: Access, offsets: Lanes, width: int) -> None:
        """An atomic on a narrow cell takes the aligned word around it, so there one byte inside is enough."""
        for problem, wrong in (
            ("out-of-bounds", offsets.view(np.uint64) > self.size - (1 if kind in _BY_WORD else width)),
            ("misaligned", offsets & width - 1),
        ):
            if wrong.any():
                position = int(np.flatnonzero(wrong)[0])
                action = f"{self._action(kind, offsets[position], width)}, which has {self.size} bytes"
                raise Violation(f"{problem} {'read' if kind == 'read' else 'write'}", action, position)

    def check_writable(self, offsets: Lanes, width: int) -> None:
        if not self.writable:
            raise Violation("write to read-only memory", self._action("write", offsets[0], width), 0)

    def read(self, offsets: Lanes, width: int, stamps: Lanes, instruction: int, kind: Access = "read") -> Lanes:
        """A row of `width` bytes for each offset."""
        self._track(kind, offsets, width, stamps, instruction)
        written = np.ones((1, 1)) if self._written is None else _rows(self._written, offsets, width)
        if not written.all() and not (complete := (np.any if kind in _BY_WORD else np.all)(written, axis=1)).all():
            position = int(np.argmin(complete))
            action = f"{self._action(kind, offsets[position] % self.stride, width)}, which nothing has written"
            raise Violation("uninitialised read", action, position)
        return _rows(self.data, offsets, width)

    def write(self, offsets: Lanes, rows: Lanes, stamps: Lanes, instruction: int, kind: Access = "write") -> None:
        width = rows.shape[1]
        self.check_writable(offsets, width)
        if self._private:
            _set_rows(self.data, offsets, rows)
            return
        self._track(kind, offsets, width, stamps, instruction, _differ(_rows(self.data, offsets, width), rows))
        _set_rows(self.data, offsets, rows)
        if self._written is not None:
            _set_rows(self._written, offsets, np.ones((1, width), np.uint8))
        if (lost := _differ(_rows(self.data, offsets, width), rows)).any():
            loser = int(np.flatnonzero(lost)[0])
            winner = np.flatnonzero(offsets == offsets[loser])[-1]
            action = self._action(kind, offsets[loser] % self.stride, width)
            raise Violation("race", action, loser, ("write", stamps[winner], instruction))

    def swapped(self, offsets: Lanes, changed: Lanes, stamps: Lanes, instruction: int) -> None:
        """A compare-and-swap touches only the bytes that it changes: the rest of its word may be other cells."""
        if changed.any():
            positions, places = np.nonzero(changed)
            try:
                self._track("atomic", offsets[positions] + places, 1, stamps[positions], instruction)
            except Violation as violation:
                violation.position = positions[violation.position]
                raise

    def restamp(self, offsets: Lanes, width: int, stamps: Lanes, instruction: int) -> None:
        """Make `stamps` the only writers of these bytes: an asynchronous copy has started or has ended."""
        assert self._history is not None
        cells = self._history.cells(offsets, width)
        self._history.record("write", cells, stamps[:, None], instruction, replacing=True)

    def _track(
        self, kind: Access, offsets: Lanes, width: int, stamps: Lanes, instruction: int, changes: Lanes | None = None
    ) -> None:
        if self._private or not self.writable or kind == "guess":
            return
        history = self._history = self._history or _History(len(self.data))
        cells = history.cells(offsets, width)
        if violation := history.conflict(kind, cells, stamps[:, None], changes):
            violation.action = self._action(kind, offsets[violation.position] % self.stride, width)
            raise violation
        history.record(kind, cells, stamps[:, None], instruction)

    def _action(self, kind: Access, offset: int, width: int) -> str:
        verb = {"read": "reads", "write": "writes", "atomic": "updates", "guess": "updates"}[kind]
        return f"{verb} {width} bytes at offset {offset} of {self.name}"


def _rows(data: Lanes, offsets: Lanes, width: int) -> Lanes:
    return data.view(f"V{width}").take(offsets // width).view(np.uint8).reshape(-1, width)


def _set_rows(data: Lanes, offsets: Lanes, rows: Lanes) -> None:
    width = rows.shape[1]
    data.view(f"V{width}").put(offsets // width, rows.view(f"V{width}"))


def _differ(first: Lanes, second: Lanes) -> Lanes:
    word = f"u{min(first.shape[1], 8)}"
    return np.asarray((first.view(word) != second.view(word)).any(axis=1))


class GlobalMemory:
    """The allocations of one simulated device."""

    def __init__(self) -> None:
        self._regions: dict[int, Region] = {}
        self._freed: list[int] = []

    def allocate(self, size: int, name: str = "an allocation") -> int:
        number = self._freed.pop() if self._freed else _FIRST_ALLOCATION + len(self._regions)
        self._regions[number] = Region(name, size)
        return window(number)

    def free(self, address: int) -> None:
        del self._regions[address >> WINDOW_BITS]
        self._freed.append(address >> WINDOW_BITS)

    def region(self, address: int) -> Region | None:
        return self._regions.get(address >> WINDOW_BITS)

    def write(self, address: int, data: Lanes) -> None:
        region, offset = self._stretch(address, len(data))
        region.fill(data, offset)

    def read(self, address: int, size: int) -> Lanes:
        region, offset = self._stretch(address, size)
        return region.data[offset : offset + size]

    def _stretch(self, address: int, size: int) -> tuple[Region, int]:
        region, offset = self.region(address), address - window(address >> WINDOW_BITS)
        if region is None or not 0 <= offset <= region.size - size:
            raise ValueError(f"{size} bytes at {address:#x} are not inside an allocation")
        return region, offset

    def __iter__(self) -> Iterator[Region]:
        return iter(list(self._regions.values()))
