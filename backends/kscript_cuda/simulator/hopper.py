"""Hopper's asynchronous instructions: memory barriers, tensor copies (TMA) and the warpgroup's matrix product."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kscript_cuda.simulator import accesses
from kscript_cuda.simulator.batch import WARP, Batch
from kscript_cuda.simulator.decode import (
    TYPES,
    Action,
    Decoder,
    Gated,
    Reader,
    Unknown,
    address,
    decodes,
    parts,
    reader,
    state_space,
    writer,
)
from kscript_cuda.simulator.memory import IN_FLIGHT, NOBODY, SEVERAL_THREADS, Lanes, Violation
from kscript_cuda.simulator.parse import Address
from kscript_cuda.simulator.rounding import widen
from kscript_cuda.simulator.warps import DIVERGENT_WARP, accumulators, left_operand, tiles, together

_WARPGROUP = 4 * WARP
_CHUNK = 16  # bytes, the unit that swizzling moves
_SWIZZLE = 128  # bytes in a row of a copied box
_MOST_AXES = 5
_TENSOR_MAP = struct.Struct(f"<{2 + 2 * _MOST_AXES}Q{_MOST_AXES}I12x")


def tensor_map(
    pointer: int, item_bytes: int, shape: Sequence[int], byte_strides: Sequence[int], box: Sequence[int]
) -> bytes:
    """Stands in for what the driver encodes, under the same conditions. The real layout of the bytes is not public."""
    if any(each % _CHUNK for each in (pointer, *byte_strides[:-1])) or min(shape) < 1 or max(box) > 256:
        raise ValueError("a tensor map needs an array that is not empty, with rows aligned to 16 bytes")
    if box[-1] * item_bytes != _SWIZZLE:
        raise ValueError(f"the rows of a box must have {_SWIZZLE} bytes")
    units = [1] * (_MOST_AXES - len(shape))
    return _TENSOR_MAP.pack(pointer, item_bytes, *units, *shape, *units, *byte_strides, *units, *box)


def _swizzled(addresses: Lanes, width: Lanes | int) -> Lanes:
    return np.asarray(addresses ^ (addresses >> 7 & width // _CHUNK - 1) * _CHUNK)


# Memory barriers


@dataclass(slots=True)
class _Barrier:
    """Copied bytes stay in flight until a thread has seen their phase end."""

    expected: int
    arrived: int = 0
    pending_bytes: int = 0
    phase: int = 0
    copies: defaultdict[int, list[Lanes]] = field(default_factory=lambda: defaultdict(list))

    def settle(self) -> None:
        if self.arrived == self.expected and not self.pending_bytes:
            self.phase, self.arrived = self.phase + 1, 0


class _Barriers(dict[int, _Barrier]):
    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def offsets(self, place: Reader) -> list[int]:
        ((_, offsets),) = self._batch.locate("shared", place(self._batch), 8, "atomic")
        return list(offsets.tolist())

    def __missing__(self, offset: int) -> _Barrier:
        raise Violation("uninitialised read", "uses a memory barrier that was not initialised", 0)


def _wait_for_phase(decoder: Decoder) -> Gated:
    decoder.need("parity")
    write, place = writer(decoder.operands[0]), address(decoder.operands[1], "shared")
    parity = reader(decoder.operands[2], "u32")

    def has_ended(batch: Batch) -> Lanes:
        barriers = batch.unit(_Barriers)
        phases = np.array([barriers[offset].phase for offset in barriers.offsets(place)])
        return np.asarray(phases & 1 != parity(batch) & 1)

    def go_on(batch: Batch) -> None:
        barriers = batch.unit(_Barriers)
        for offset in set(barriers.offsets(place)):
            for copied in barriers[offset].copies.pop(barriers[offset].phase - 1, ()):
                batch.shared.restamp(copied, _CHUNK, np.array([NOBODY]), batch.instruction)
        write(batch, np.ones(1, bool))

    return Gated(go_on, has_ended, "deadlock")


@decodes("mbarrier")
def _memory_barrier(decoder: Decoder) -> Action | Gated:
    decoder.ignore("shared", "shared::cta", "b64", "acquire", "release", "cta")
    name = decoder.need("init", "inval", "arrive", "try_wait")
    if name == "try_wait":
        return _wait_for_phase(decoder)
    if name == "arrive" and (decoder.operands[0] is not None or not decoder.take("expect_tx")):
        raise Unknown
    place = address(decoder.operands[name == "arrive"], "shared")
    count = reader(0 if name == "inval" else decoder.operands[-1], "u32")

    def update(batch: Batch) -> None:
        barriers = batch.unit(_Barriers)
        for offset, number in zip(barriers.offsets(place), batch.spread(count(batch)).tolist(), strict=True):
            if name == "init":
                barriers[offset] = _Barrier(number)
            elif name == "inval":
                barriers.pop(offset, None)
            else:
                barriers[offset].arrived += 1
                barriers[offset].pending_bytes += number
                barriers[offset].settle()

    return update


@decodes("elect")
def _elect(decoder: Decoder) -> Gated:
    decoder.need("sync")
    leader, is_leader = map(writer, parts(decoder.operands[0]))

    def elect(batch: Batch) -> None:
        leader(batch, np.zeros(1, np.uint32))
        is_leader(batch, batch.of_running(batch.lane) == 0)

    return Gated(elect, together(WARP), DIVERGENT_WARP)


# Tensor copies


def _read_box(batch: Batch, encoded: bytes, corner: Sequence[int]) -> Lanes:
    """The chunks of a box, with zeros outside the array. `corner` starts with the last axis."""
    pointer, item, *fields = _TENSOR_MAP.unpack(encoded)
    shape, byte_strides, extents = np.array(fields).reshape(3, _MOST_AXES)
    cells = np.indices(extents).reshape(_MOST_AXES, -1).T + np.array([*corner, *[0] * _MOST_AXES])[_MOST_AXES - 1 :: -1]
    inside = ((cells >= 0) & (cells < shape)).all(axis=1)
    box = np.zeros((len(cells), item), np.uint8)
    if inside.any():
        thread = batch.running
        batch.lanes = thread.repeat(inside.sum())
        for region, offsets in batch.locate("global", pointer + cells[inside] @ byte_strides, item, "read"):
            box[inside] = region.read(offsets, item, batch.of_running(batch.stamps), batch.instruction)
        batch.lanes = thread
    return box.reshape(-1, _CHUNK)


def _copy_tensor(decoder: Decoder) -> Action:
    for modifier in ("tensor", "mbarrier::complete_tx::bytes"):
        decoder.need(modifier)
    decoder.ignore("tile")
    source = decoder.operands[1]
    if (state_space(decoder), state_space(decoder)) != ("shared", "global") or not isinstance(source, Address):
        raise Unknown
    to, encoded, signal = map(address, decoder.operands, ("shared", None, "shared"))
    decoder.need(f"{len(source.coordinates)}d")
    coordinates = [reader(coordinate, "s32") for coordinate in source.coordinates]

    def copy_one(batch: Batch) -> None:
        ((region, (start,)),) = batch.locate(None, encoded(batch), _CHUNK, "read")
        description = region.data[start : start + _TENSOR_MAP.size].tobytes()
        chunks = _read_box(batch, description, [int(read(batch)[0]) for read in coordinates])
        batch.check(to(batch) % 128 == 0, "misaligned write", "copies a tensor to an address not aligned to 128 bytes")
        barriers = batch.unit(_Barriers)
        barrier, places = barriers[barriers.offsets(signal)[0]], to(batch) + np.arange(len(chunks)) * _CHUNK
        batch.lanes = batch.running.repeat(len(chunks))
        ((shared, offsets),) = batch.locate("shared", _swizzled(places, _SWIZZLE), _CHUNK, "write")
        stamps = batch.of_running(batch.stamps)
        shared.write(offsets, chunks, stamps, batch.instruction)
        shared.restamp(offsets, _CHUNK, stamps | IN_FLIGHT, batch.instruction)
        barrier.copies[barrier.phase].append(offsets)
        barrier.pending_bytes -= chunks.size
        barrier.settle()

    def copy(batch: Batch) -> None:
        for lane in batch.running:
            batch.lanes = np.array([lane])
            copy_one(batch)

    return copy


@decodes("cp")
def _copy(decoder: Decoder) -> Action:
    decoder.need("async")
    return _copy_tensor(decoder) if decoder.take("bulk") else accesses.copy_async(decoder)


# The warpgroup's matrix product


class _Products:
    """A product is computed when it is issued, but reads its operands again when it is waited for.

    So a write to them before the wait is a race, and so is one after it with no barrier between.
    """

    def __init__(self, batch: Batch) -> None:
        self.committed = np.zeros(batch.size, np.int64)
        self.reads: list[tuple[Lanes, Lanes, Lanes, int]] = []  # threads, their groups, offsets, instruction

    def wait(self, batch: Batch, pending_groups: int) -> None:
        limit = np.zeros(batch.size, np.int64)
        limit[batch.running] = self.committed[batch.running] - pending_groups
        reads, self.reads = self.reads, []
        for lanes, groups, offsets, instruction in reads:
            done = groups < limit[lanes]
            if done.any():
                batch.lanes, batch.instruction = lanes[done], instruction
                batch.shared.read(offsets[done], _CHUNK, batch.stamps[lanes[done]] | SEVERAL_THREADS, instruction)
            if not done.all():
                self.reads.append((lanes[~done], groups[~done], offsets[~done], instruction))


def _shared_operand(batch: Batch, descriptor: Reader, rows: int, transposed: bool, type: str) -> Lanes:
    """`[warpgroup, rows, 16]`. A transposed operand has its rows, not its 16 columns, adjacent in memory."""
    bits = batch.spread(descriptor(batch))[::_WARPGROUP].view(np.int64)[:, None, None]
    start, leading, stride = ((bits >> shift & 0x3FFF) * _CHUNK for shift in (0, 16, 32))
    width = 256 >> (bits >> 62 & 3)
    batch.check(width.ravel() < 256, "unknown layout", "multiplies a matrix that is not swizzled")
    line, chunk = np.indices((16, rows // 8) if transposed else (rows, 2))
    across = chunk * _CHUNK % width + chunk * _CHUNK // width * leading
    places = _swizzled(start + line % 8 * width + line // 8 * stride + across, width)
    outer, batch.lanes = batch.lanes, batch.running[::_WARPGROUP].repeat(2 * rows)
    ((shared, offsets),) = batch.locate("shared", places.ravel(), _CHUNK, "read")
    chunks = shared.read(offsets, _CHUNK, batch.stamps[batch.lanes] | SEVERAL_THREADS, batch.instruction)
    products = batch.unit(_Products)
    products.reads.append((batch.lanes, products.committed[batch.lanes], offsets, batch.instruction))
    batch.lanes = outer
    matrices = widen(chunks.view(TYPES[type]), type).reshape(len(bits), len(line), -1).astype(np.float64)
    return matrices.swapaxes(1, 2) if transposed else matrices


def _multiply(decoder: Decoder) -> Action:
    totals, left, right, accumulates, *flags = decoder.operands
    columns = 2 * len(parts(totals))
    decoder.need(f"m64n{columns}k16")
    decoder.need("f32")
    type = decoder.need(decoder.need("f16", "bf16"))
    if flags[:2] != [1, 1]:
        raise Unknown
    writers, readers = list(map(writer, parts(totals))), [reader(total, "f32") for total in parts(totals)]
    in_registers, keeps, right_place = isinstance(left, tuple), reader(accumulates, "pred"), reader(right, "b64")
    lefts = [reader(part, "b32" if in_registers else "b64") for part in parts(left)]

    def multiply(batch: Batch) -> None:
        if in_registers:
            a = left_operand(tiles(batch, lefts, type)).reshape(-1, 64, 16)
        else:
            a = _shared_operand(batch, lefts[0], 64, flags[2] == 1, type)
        b = _shared_operand(batch, right_place, columns, flags[-1] == 1, type)
        products = accumulators((a @ b.swapaxes(1, 2)).reshape(-1, 16, columns))
        for write, read, product in zip(writers, readers, products, strict=True):
            write(batch, np.where(keeps(batch), read(batch) + product, product).astype(np.float32))

    return multiply


@decodes("wgmma")
def _warpgroup(decoder: Decoder) -> Gated:
    decoder.need("sync")
    decoder.need("aligned")
    name = decoder.need("mma_async", "fence", "commit_group", "wait_group")

    def synchronise(batch: Batch) -> None:
        if name == "commit_group":
            batch.unit(_Products).committed[batch.running] += 1
        elif name == "wait_group":
            batch.unit(_Products).wait(batch, decoder.operands[0])

    return Gated(_multiply(decoder) if name == "mma_async" else synchronise, together(_WARPGROUP), DIVERGENT_WARP)
