"""Loads, stores, atomics and asynchronous copies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kscript_cuda.simulator.batch import SPACES, Batch
from kscript_cuda.simulator.decode import (
    TYPES,
    Action,
    Decoder,
    Unknown,
    address,
    decodes,
    parts,
    reader,
    state_space,
    writer,
)
from kscript_cuda.simulator.floats import flush
from kscript_cuda.simulator.memory import IN_FLIGHT, Access, Lanes, Region, window
from kscript_cuda.simulator.rounding import narrow, widen

_CACHE_HINTS = ("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::evict_last", "L1::evict_first", "L2::128B")
_SCOPES = ("cta", "gpu", "sys")
_UPDATES: dict[str, Callable[..., Lanes]] = {
    **{"add": np.add, "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or},
    **{
        "xor": np.bitwise_xor,
        "exch": lambda old, new: new,
        "cas": lambda old, seen, new: np.asarray(np.where(old == seen, new, old)),
    },
}


def _kind(decoder: Decoder, plain: Access) -> Access:
    decoder.ignore(*_CACHE_HINTS, *_SCOPES, "weak", "v2", "v4")
    return "atomic" if decoder.take("volatile", "relaxed") else "guess" if decoder.take("guess") else plain


def _as_rows(values: Lanes) -> Lanes:
    return np.ascontiguousarray(values).view(np.uint8).reshape(len(values), -1)


@decodes("ld")
def _load(decoder: Decoder) -> Action:
    space, kind, dtype = state_space(decoder), _kind(decoder, "read"), TYPES[decoder.type()]
    writers, place = list(map(writer, parts(decoder.operands[0]))), address(decoder.operands[1], space)
    width = dtype.itemsize * len(writers)
    dtype = np.dtype(f"u{dtype.itemsize}") if dtype.kind == "f" else dtype

    def load(batch: Batch) -> None:
        for region, offsets in batch.locate(space, place(batch), width, kind):
            rows = region.read(offsets, width, batch.of_running(batch.stamps), batch.instruction, kind).view(dtype)
            for n, write in enumerate(writers):
                write(
                    batch, np.ascontiguousarray(rows[: 1 if space == "param" and len(place(batch)) == 1 else None, n])
                )

    return load


@decodes("st")
def _store(decoder: Decoder) -> Action:
    space, kind, type = state_space(decoder), _kind(decoder, "write"), decoder.type()
    readers, place = [reader(part, type) for part in parts(decoder.operands[1])], address(decoder.operands[0], space)
    width = TYPES[type].itemsize * len(readers)

    def store(batch: Batch) -> None:
        for region, offsets in batch.locate(space, place(batch), width, kind):
            rows = _as_rows(np.stack([batch.spread(read(batch)) for read in readers], axis=1))
            region.write(offsets, rows, batch.of_running(batch.stamps), batch.instruction, kind)

    return store


@decodes("cvta")
def _convert_address(decoder: Decoder) -> Action:
    sign, space, type = -1 if decoder.take("to") else 1, state_space(decoder), decoder.need("u64")
    shift = np.array([sign * window(SPACES[space]) if space in SPACES else 0]).view(np.uint64)
    return decoder.compute(lambda pointer: pointer + shift, type)


@decodes("prefetch", "membar", "fence")
def _no_effect(decoder: Decoder) -> Action:
    """A fence alone orders nothing that the race check would then accept."""
    decoder.ignore("global", "L1", "L2", "gl", "sc", "acq_rel", *_SCOPES)
    decoder.ignore("proxy", "async", "shared::cta", "mbarrier_init", "release", "cluster")
    return lambda batch: None


# Atomics


def _turns(offsets: Lanes) -> Iterator[Lanes]:
    """Groups of positions in which no offset occurs twice."""
    order = np.argsort(offsets, kind="stable")
    turn = np.arange(len(order)) - np.searchsorted(offsets[order], offsets[order])
    yield from np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


@decodes("atom", "red")
def _atomic(decoder: Decoder) -> Action:
    decoder.ignore("relaxed", "acq_rel", "acquire", "release", "noftz", *_SCOPES)
    space, name, type = state_space(decoder), decoder.need(*_UPDATES), decoder.type()
    if type.endswith("x2"):
        raise Unknown
    result, target, *operands = decoder.operands if decoder.name == "atom" else (None, *decoder.operands)
    write, place, readers = writer(result), address(target, space), [reader(operand, type) for operand in operands]
    dtype = TYPES[type]
    kind: Access = "guess" if name == "cas" else "atomic"

    def update(region: Region, batch: Batch, old: Lanes, *values: Lanes) -> Lanes:
        if type == "bf16":
            return narrow(_UPDATES[name](widen(old, type), widen(values[0], type)), type)
        if type == "f32" and name == "add" and region is not batch.shared:  # This one drops subnormals.
            return flush(flush(old) + flush(values[0]))
        return _UPDATES[name](old, *values)

    def run(batch: Batch) -> None:
        for region, offsets in batch.locate(space, place(batch), dtype.itemsize, "atomic"):
            stamps, values = batch.of_running(batch.stamps), [batch.spread(read(batch)) for read in readers]
            seen = region.read(offsets, dtype.itemsize, stamps, batch.instruction, kind).view(dtype)[:, 0].copy()
            region.check_writable(offsets, dtype.itemsize)
            cells, positions = region.data.view(dtype), offsets // dtype.itemsize
            left = seen.copy()
            for turn in _turns(offsets):
                seen[turn] = cells[positions[turn]]
                left[turn] = update(region, batch, seen[turn], *(value[turn] for value in values))
                cells[positions[turn]] = left[turn]
            if kind == "guess":
                region.swapped(offsets, _as_rows(seen) != _as_rows(left), stamps, batch.instruction)
            write(batch, seen)

    return run


# Asynchronous copies


@dataclass(frozen=True, slots=True)
class _Copy:
    lanes: Lanes
    groups: Lanes
    offsets: Lanes
    width: int
    instruction: int


class _CopyQueue:
    """The bytes of a copy arrive at once, but nobody may touch them until its thread has waited for its group."""

    def __init__(self, batch: Batch) -> None:
        self.committed = np.zeros(batch.size, np.int64)
        self.copies: list[_Copy] = []

    def wait(self, batch: Batch, pending_groups: int) -> None:
        limit = np.zeros(batch.size, np.int64)
        limit[batch.running] = self.committed[batch.running] - pending_groups
        copies, self.copies = self.copies, []
        for copy in copies:
            done = copy.groups < limit[copy.lanes]
            if done.any():
                batch.shared.restamp(copy.offsets[done], copy.width, batch.stamps[copy.lanes[done]], copy.instruction)
            if not done.all():
                rest = copy.lanes[~done], copy.groups[~done], copy.offsets[~done]
                self.copies.append(_Copy(*rest, copy.width, copy.instruction))


def _commit(batch: Batch) -> None:
    batch.unit(_CopyQueue).committed[batch.running] += 1


def copy_async(decoder: Decoder) -> Action:
    if decoder.take("commit_group"):
        return _commit
    if decoder.take("wait_all"):
        return lambda batch: batch.unit(_CopyQueue).wait(batch, -1)
    if decoder.take("wait_group"):
        return lambda batch: batch.unit(_CopyQueue).wait(batch, decoder.operands[0])
    decoder.ignore(*_CACHE_HINTS)
    to, source = (address(operand, state_space(decoder)) for operand in decoder.operands[:2])
    width = decoder.operands[2]
    if not isinstance(width, int):
        raise Unknown
    wanted = reader(decoder.operands[-1], "u32")

    def fetch(batch: Batch, addresses: Lanes, size: int) -> Lanes:
        """The first `size` bytes at each address."""
        piece = size & -size
        rows = np.empty((batch.size, size), np.uint8)
        for start in range(0, size, piece):
            for region, offsets in batch.locate("global", addresses + start, piece, "read"):
                stamps = batch.of_running(batch.stamps)
                rows[batch.running, start : start + piece] = region.read(offsets, piece, stamps, batch.instruction)
        return rows[batch.running]

    def start(batch: Batch) -> None:
        outer, running, sizes = batch.lanes, batch.running, batch.spread(wanted(batch))
        addresses, rows = batch.spread(source(batch)), np.zeros((len(sizes), width), np.uint8)
        batch.check(addresses % width * (sizes > 0) == 0, "misaligned read", f"copies {width} bytes from global memory")
        batch.check(sizes <= width, "invalid copy", f"asks for more than {width} bytes")
        for size in np.unique(sizes[sizes > 0]).tolist():
            batch.lanes = running[sizes == size]
            rows[sizes == size, :size] = fetch(batch, addresses[sizes == size], size)
        batch.lanes = outer
        ((shared, offsets),) = batch.locate("shared", to(batch), width, "write")
        stamps, queue = batch.of_running(batch.stamps), batch.unit(_CopyQueue)
        shared.write(offsets, rows, stamps, batch.instruction)
        shared.restamp(offsets, width, stamps | IN_FLIGHT, batch.instruction)
        queue.copies.append(_Copy(running, queue.committed[running], offsets, width, batch.instruction))

    return start
