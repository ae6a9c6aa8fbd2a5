"""Loads and stores, each in the cheapest form that the pattern of its lanes allows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kscript.ir.dtypes import BOOL, INT64, UINT8, DType
from kscript.ir.nodes import Stmt
from kscript_llvm.abi import ALIGNMENT
from kscript_llvm.builder import NON_TEMPORAL
from kscript_llvm.indices import Index, Indices
from kscript_llvm.operators import Operators
from kscript_llvm.partial import read_first, write_first
from kscript_llvm.values import ELEMENT, TRUE, Value, constant, constant_vector, vector_type

_LEAST_VECTOR_BYTES = 16
_MAX_CHUNKS = 8  # contiguous accesses that may stand in for one gather or scatter


@dataclass(frozen=True, slots=True)
class Mask:
    """The lanes that are running. Code under a mask also runs when there are none, unless it is `nonempty`."""

    lanes: Value
    nonempty: bool = False

    @property
    def is_full(self) -> bool:
        return bool(self.lanes.known)


FULL = Mask(TRUE, True)


@dataclass(frozen=True, slots=True)
class Storage:
    """Where a buffer is. Storages overlap only if they have the same `group`.

    `stack_size` is set for a buffer on this function's stack, which has a spare vector before and after it.
    If it was allocated under a mask, the lanes outside `lanes_in_use` have cells that nothing reads.
    Nothing reads any of them after `last_user`.
    """

    pointer: str
    dtype: DType
    group: int
    stack_size: int | None = None
    lanes_in_use: Mask | None = None
    last_user: Stmt | None = None

    @property
    def cell(self) -> DType:
        return UINT8 if self.dtype is BOOL else self.dtype


def _chunks(offsets: Sequence[int]) -> tuple[int, list[int]]:
    """The width and starts of runs that cover `offsets` and stay between the lowest and the highest."""
    lowest, highest = min(offsets), max(offsets)
    width = min(len(offsets), 1 << (highest - lowest + 1).bit_length() - 1)
    starts: list[int] = []
    for offset in sorted(offsets):
        if not starts or offset >= starts[-1] + width:
            starts.append(min(offset, highest - width + 1))
    return width, starts


def _is_contiguous(index: Index) -> bool:
    return index.spread is None and index.offsets == tuple(range(index.lanes))


class Memory:
    """With `tag_groups`, accesses tell LLVM's optimiser which storages cannot overlap."""

    def __init__(self, ops: Operators, indices: Indices, tag_groups: bool) -> None:
        self._ops = ops
        self._function = ops.function
        self._target = ops.target
        self._indices = indices
        self._tag_groups = tag_groups
        self._writes: Counter[int] = Counter()
        self._narrowest: dict[str, int] = {}  # the lanes of the vectors stored in each buffer on the stack
        self._epoch = 0
        self._sink = ""
        self._unchanging: frozenset[int] = frozenset()  # the groups that the innermost loop does not write
        self._spare_registers = 0
        self.vectors_are_aligned = False  # to their whole width, as lowering promises on a GPU
        self.zero_outside: dict[str, str] = {}  # for a loaded vector, the mask outside which it is zero

    def forget(self) -> None:
        """Load everything afresh from here on: other code may have written it."""
        self._epoch += 1

    @contextmanager
    def unchanging(self, groups: Iterable[int]) -> Iterator[None]:
        """Inside a loop that does not write `groups`, so that it can load from them in advance."""
        outer = self._unchanging, self._spare_registers
        self._unchanging, self._spare_registers = frozenset(groups), self._target.vector_registers
        yield
        self._unchanging, self._spare_registers = outer

    def on_stack(self, dtype: DType, size: int, group: int, lanes: int) -> Storage:
        """Reserve `size` elements, for vectors of up to `lanes`."""
        spare = 0 if lanes == 1 else max(lanes, ALIGNMENT // dtype.bytes)
        element = "i8" if dtype is BOOL else ELEMENT[dtype]
        block = self._function.alloca(f"[{size + 2 * spare} x {element}]", ALIGNMENT)
        return Storage(self._function.inside_alloca(element, block, spare) if spare else block, dtype, group, size)

    def address(self, storage: Storage, index: Index, mask: Mask = FULL, instead: str = "") -> str:
        """The address of the index's base, or `instead` if no lane is running."""
        element, pointer = ELEMENT[storage.cell], storage.pointer
        for term in self._indices.products(index):
            pointer = self._function.element(element, pointer, term.ref)
        pointer = self._function.element(element, pointer, index.constant)
        if mask.nonempty:
            return pointer
        running = self._ops.any(mask.lanes).ref
        return self._function.pure(f"select i1 {running}, ptr {pointer}, ptr {instead}", running, pointer)

    # Loads

    def load(self, storage: Storage, index: Index, mask: Mask) -> Value:
        cells = self._load_cells(storage, index, mask)
        return self._ops.cast(cells, BOOL) if storage.dtype is BOOL else cells

    def _load_cells(self, storage: Storage, index: Index, mask: Mask) -> Value:
        if storage.stack_size is not None and index.is_literal:
            return self._load_registers(storage, index.literals(1))
        if index.lanes == 1:
            instead = "" if mask.nonempty else self._zeros()
            return self._read(storage, self.address(storage, index, mask, instead), 1)
        if _is_contiguous(index):
            if storage.stack_size is not None:
                return self._read(storage, self.address(storage, index, mask, storage.pointer), index.lanes)
            return self._read_masked(storage, self.address(storage, index), index.lanes, mask.lanes)
        offsets = index.offsets
        if not index.spread and (mask.is_full or len(set(offsets)) == len(offsets)):
            width, starts = _chunks(offsets)
            if len(starts) <= max(2, min(index.lanes // 2, _MAX_CHUNKS)) and (mask.is_full or self._masks(storage)):
                return self._load_chunks(storage, index, mask, width, starts)
        return self._gather(storage, index, mask)

    def _load_registers(self, storage: Storage, positions: Sequence[int]) -> Value:
        """Reads only whole, aligned vectors, which LLVM can then keep in registers."""
        width = len(positions)
        inside = [position if 0 <= position < (storage.stack_size or 0) else None for position in positions]
        numbers = sorted({position // width for position in inside if position is not None})
        if not numbers:
            return constant(0, storage.cell, width)
        parts = [self._read(storage, self._at(storage, number * width), width) for number in numbers]
        picks = [
            lane if position is None else numbers.index(position // width) * width + position % width
            for lane, position in enumerate(inside)
        ]
        return self._ops.shuffle(parts, picks)

    def _load_chunks(self, storage: Storage, index: Index, mask: Mask, width: int, starts: list[int]) -> Value:
        parts = []
        found: dict[int, int] = {}
        for number, start in enumerate(starts):
            wanted = TRUE if mask.is_full else self._chunk_mask(mask, index.offsets, start, width)
            parts.append(self._read_masked(storage, self._shifted(storage, index, start), width, wanted))
            found |= {start + lane: number * width + lane for lane in range(width)}
        return self._ops.shuffle(parts, [found[offset] for offset in index.offsets])

    def _gather(self, storage: Storage, index: Index, mask: Mask) -> Value:
        if mask.is_full and not self._gathers(storage):
            cells = [self._load_cells(storage, self._indices.lane(index, n), FULL) for n in range(index.lanes)]
            return self._ops.from_lanes(cells)
        zero = constant(0, storage.cell, index.lanes)
        addresses = self._scattered(storage, index, mask, "" if self._gathers(storage) else self._zeros())
        name = f"masked.gather.{zero.suffix}.v{index.lanes}p0"
        call = self._ops.intrinsic(name, zero.type, *addresses, (zero.type, zero.ref))
        return Value(storage.cell, self._function.once(call, self._state(storage)), index.lanes)

    def _read(self, storage: Storage, address: str, lanes: int) -> Value:
        early = storage.group in self._unchanging and self._spare_registers > 0 and self._function.is_invariant(address)
        self._spare_registers -= early
        if self._narrowest.get(storage.pointer, lanes) < lanes:
            # LLVM 22's SROA makes invalid IR of narrow stores that are out of order, if only one load reads them all.
            self._function.value(self._plain_load(storage, address, lanes))
        ref = self._function.once(self._plain_load(storage, address, lanes), self._state(storage), early)
        return Value(storage.cell, ref, lanes)

    def _plain_load(self, storage: Storage, address: str, lanes: int) -> str:
        return f"load {vector_type(ELEMENT[storage.cell], lanes)}, ptr {address}, {self._aligned(storage, lanes)}"

    def _read_masked(self, storage: Storage, address: str, lanes: int, wanted: Value) -> Value:
        if wanted.known:
            return self._read(storage, address, lanes)
        zero = constant(0, storage.cell, lanes)
        place = self._place("ptr", address, storage, self._ops.broadcast(wanted, lanes))
        call = self._ops.intrinsic(f"masked.load.{zero.suffix}.p0", zero.type, *place, (zero.type, zero.ref))
        if self._masks(storage):
            ref = self._function.once(call, self._state(storage))
        else:

            def read(offset: Value, width: int) -> Value:
                return self._read(storage, self._function.element(ELEMENT[storage.cell], address, offset.ref), width)

            def some() -> str:
                if wanted.count is None:
                    return self._function.value(call)
                return read_first(self._ops, read, storage.cell, lanes, wanted.count).ref

            ref = self._if_partial(wanted, some, lambda: self._read(storage, address, lanes).ref, zero.type)
        self.zero_outside[ref] = wanted.ref
        return Value(storage.cell, ref, lanes)

    # Stores

    def store(self, storage: Storage, index: Index, value: Value, mask: Mask, streaming: bool = False) -> None:
        cells = self._ops.broadcast(self._ops.cast(value, storage.cell), index.lanes)
        if self._target.has_cheap_masks and ELEMENT[storage.cell] in ("i8", "i16", "i32"):
            # LLVM 22 folds a truncation into a store that one lane of a mask makes, and then writes the wider value.
            cells = self._ops.fenced(cells)
        if mask is storage.lanes_in_use and index.is_literal:
            mask = FULL
        if cells.lanes > index.lanes:
            self._scatter(storage, index, cells, mask)
        elif storage.stack_size is not None and index.is_literal and len(set(index.literals(1))) == index.lanes:
            self._store_registers(storage, index.literals(1), cells, mask)
        elif index.lanes == 1:
            instead = "" if mask.nonempty else self.sink()
            self._write(storage, self.address(storage, index, mask, instead), cells)
        elif not _is_contiguous(index):
            self._store_pattern(storage, index, cells, mask)
        elif storage.stack_size is not None:
            self._blend(storage, self.address(storage, index, mask, storage.pointer), cells, mask.lanes)
        elif streaming and mask.is_full:
            self._stream(storage, self.address(storage, index), cells)
        else:
            self._write_masked(storage, self.address(storage, index), cells, mask.lanes)
        self._writes[storage.group] += 1
        is_whole = mask.is_full and cells.lanes == index.lanes and (index.lanes == 1 or _is_contiguous(index))
        if is_whole and storage.stack_size is None:
            reload = self._plain_load(storage, self.address(storage, index), cells.lanes)
            self._function.foresee(reload, self._state(storage), cells.ref)

    def _stream(self, storage: Storage, address: str, cells: Value) -> None:
        """Such stores need an aligned address. Those of the least width fill a cache line as well as any."""
        align = min(cells.lanes * storage.cell.bytes, _LEAST_VECTOR_BYTES)
        place = Value(INT64, self._function.pure(f"ptrtoint ptr {address} to i64", address))
        self._function.choose(
            self._ops.test("icmp eq", self._ops.op("and", place, align - 1), 0).ref,
            lambda: self._function.do(f"store {cells.typed}, ptr {address}, align {align}{NON_TEMPORAL}"),
            lambda: self._write(storage, address, cells),
        )

    def _store_registers(self, storage: Storage, positions: Sequence[int], cells: Value, mask: Mask) -> None:
        width = len(positions)
        for number in sorted(
            {position // width for position in positions if 0 <= position < (storage.stack_size or 0)}
        ):
            start = number * width
            if width == 1:
                wanted = TRUE if mask.nonempty else self._ops.any(mask.lanes)
            else:
                wanted = self._chunk_mask(mask, positions, start, width)
            self._blend(storage, self._at(storage, start), self._chunk(cells, positions, start, width), wanted)

    def _store_pattern(self, storage: Storage, index: Index, cells: Value, mask: Mask) -> None:
        offsets = index.offsets
        if not index.spread and len(set(offsets)) == len(offsets):
            width, starts = _chunks(offsets)
            is_dense = mask.is_full and len(starts) == 1
            if is_dense or (self._target.has_cheap_masks and len(starts) <= min(index.lanes // 2, _MAX_CHUNKS)):
                for start in starts:
                    part, wanted = (
                        self._chunk(cells, offsets, start, width),
                        self._chunk_mask(mask, offsets, start, width),
                    )
                    self._write_masked(storage, self._shifted(storage, index, start), part, wanted)
                return
        self._scatter(storage, index, cells, mask)

    def _scatter(self, storage: Storage, index: Index, cells: Value, mask: Mask) -> None:
        """Where lanes share a cell, the last one wins."""
        in_hardware = self._gathers(storage) and self._target.has_cheap_masks
        if mask.is_full and not in_hardware:
            for lane in range(cells.lanes):
                address = self.address(storage, self._indices.lane(index, lane))
                self._write(storage, address, self._ops.lane(cells, lane))
            return
        if index.lanes == 1:
            index = Index(index.terms, index.constant, index.bound, (0,) * cells.lanes)
        addresses = self._scattered(storage, index, mask, "" if in_hardware else self.sink())
        name = f"masked.scatter.{cells.suffix}.v{cells.lanes}p0"
        self._function.do(self._ops.intrinsic(name, "void", (cells.type, cells.ref), *addresses))

    def _write(self, storage: Storage, address: str, cells: Value) -> None:
        width = self._target.vector_bytes // storage.cell.bytes
        if storage.stack_size is not None and cells.lanes > 1:
            self._narrowest[storage.pointer] = min(self._narrowest.get(storage.pointer, cells.lanes), cells.lanes)
        if cells.lanes <= width or storage.stack_size is not None or self.vectors_are_aligned:
            self._function.do(f"store {cells.typed}, ptr {address}, {self._aligned(storage, cells.lanes)}")
            return
        for start in range(0, cells.lanes, width):  # LLVM would store them last to first, which fills lines slowly.
            part = self._ops.shuffle([cells], range(start, start + width))
            self._write(storage, self._function.element(ELEMENT[storage.cell], address, start), part)

    def _blend(self, storage: Storage, address: str, cells: Value, wanted: Value) -> None:
        if not wanted.known:
            cells = self._ops.select(wanted, cells, self._read(storage, address, cells.lanes))
        self._write(storage, address, cells)

    def _write_masked(self, storage: Storage, address: str, cells: Value, wanted: Value) -> None:
        if wanted.known:
            self._write(storage, address, cells)
            return
        place = self._place("ptr", address, storage, self._ops.broadcast(wanted, cells.lanes))
        call = self._ops.intrinsic(f"masked.store.{cells.suffix}.p0", "void", (cells.type, cells.ref), *place)
        is_one_register = cells.lanes * storage.cell.bytes <= self._target.vector_bytes
        is_slow = not self._masks(storage) or (is_one_register and self._target.cpu.startswith("znver"))

        def write(offset: Value, piece: Value) -> None:
            self._write(storage, self._function.element(ELEMENT[storage.cell], address, offset.ref), piece)

        def some() -> None:
            if wanted.count is not None and (is_slow or wanted.count.known is not None):
                write_first(self._ops, write, cells, wanted.count)
            else:
                self._function.do(call)

        if self._target.has_cheap_masks:
            self._function.do(call)
        else:
            self._if_partial(wanted, some, lambda: self._write(storage, address, cells))

    def _if_partial(
        self, wanted: Value, some: Callable[[], str | None], every: Callable[[], str | None], type: str = ""
    ) -> str:
        if wanted.count is None:
            return self._function.choose(self._ops.any(self._ops.negate(wanted)).ref, some, every, type)
        if wanted.count.known is not None:
            return some() or ""
        return self._function.choose(self._ops.test("icmp slt", wanted.count, wanted.lanes).ref, some, every, type)

    # Shared by loads and stores

    def sink(self) -> str:
        """A cell that takes the stores of lanes that are not running."""
        self._sink = self._sink or self._function.alloca("i64")
        return self._sink

    def _zeros(self) -> str:
        return self._function.module.constant("i64 0")

    def _at(self, storage: Storage, position: int) -> str:
        return self._function.element(ELEMENT[storage.cell], storage.pointer, position)

    def _shifted(self, storage: Storage, index: Index, offset: int) -> str:
        return self.address(storage, Index(index.terms, index.constant + offset))

    def _chunk(self, cells: Value, offsets: Sequence[int], start: int, width: int) -> Value:
        """The lanes that belong at `start` and after, in the order of memory."""
        lane_at = {offset: lane for lane, offset in enumerate(offsets)}
        return self._ops.shuffle([cells], [lane_at.get(start + n, n) for n in range(width)])

    def _chunk_mask(self, mask: Mask, offsets: Sequence[int], start: int, width: int) -> Value:
        present = set(offsets)
        covered = constant_vector([start + n in present for n in range(width)], BOOL)
        if mask.is_full:
            return covered
        running = self._ops.broadcast(mask.lanes, len(offsets))
        return self._ops.both(covered, self._chunk(running, offsets, start, width))

    def _place(self, type: str, address: str, storage: Storage, wanted: Value) -> list[tuple[str, str]]:
        return [(type, address), ("i32", str(storage.cell.bytes)), (wanted.type, wanted.ref)]

    def _scattered(self, storage: Storage, index: Index, mask: Mask, instead: str) -> list[tuple[str, str]]:
        """Arguments for a gather or scatter. Sending idle lanes to `instead` spares a branch for each lane."""
        base, varying = self.address(storage, index), self._indices.varying_part(index)
        assert varying is not None
        type, pure = f"<{index.lanes} x ptr>", self._function.pure
        addresses = pure(f"getelementptr {ELEMENT[storage.cell]}, ptr {base}, {varying.typed}", base, varying.ref)
        wanted = self._ops.broadcast(mask.lanes, index.lanes)
        if instead:
            idle = self._ops.splat("ptr", instead, index.lanes)
            addresses = pure(f"select {wanted.typed}, {type} {addresses}, {type} {idle}", wanted.ref, addresses, idle)
            wanted = constant(True, BOOL, index.lanes)
        return self._place(type, addresses, storage, wanted)

    def _masks(self, storage: Storage) -> bool:
        """Whether the machine has masked loads of these cells."""
        return self._target.masks(storage.cell.bytes)

    def _gathers(self, storage: Storage) -> bool:
        """Whether the machine gathers these cells faster than it loads them one by one."""
        return self._target.has_cheap_masks and storage.cell.bits >= 32 and not self._target.cpu.startswith("znver")

    def _state(self, storage: Storage) -> tuple[int, int]:
        return self._epoch, self._writes[storage.group]

    def _aligned(self, storage: Storage, lanes: int) -> str:
        return f"align {storage.cell.bytes * (lanes if self.vectors_are_aligned else 1)}{self._tag(storage)}"

    def _tag(self, storage: Storage) -> str:
        if not self._tag_groups:
            return ""
        metadata = self._function.module.metadata
        root = metadata('!"buffers"')
        type = metadata(f'!"group {storage.group}", {root}, i64 0')
        return f", !tbaa {metadata(f'{type}, {type}, i64 0')}"
