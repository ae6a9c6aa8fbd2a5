"""Instructions that threads run together: barriers, shuffles, votes and the warp's matrix operations."""

import numpy as np

from kscript_cuda.simulator.batch import WARP, Batch
from kscript_cuda.simulator.decode import (
    TYPES,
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
from kscript_cuda.simulator.memory import BARRIER, SEVERAL_THREADS, Lanes
from kscript_cuda.simulator.parse import Operand
from kscript_cuda.simulator.rounding import widen

DIVERGENT_WARP = "divergent warp"


def together(size: int) -> Reader:
    """A gate that opens for each `size` consecutive threads of a block once all of them have arrived."""

    def gate(batch: Batch) -> Lanes:
        if batch.lanes is None and batch.block_size % size == 0:
            return np.ones(1, bool)
        groups = batch.of_running(batch.block * batch.block_size + batch.thread // size)
        return np.asarray(np.bincount(groups)[groups] == size)

    return gate


def _lane_bits(batch: Batch, lanes: Lanes) -> Lanes:
    """For each running thread, a bit for each thread of its warp that is among `lanes`."""
    bits = np.bincount(batch.warp[lanes], 1 << batch.lane[lanes], batch.warp[-1] + 1).astype(np.uint32)
    return np.asarray(bits[batch.of_running(batch.warp)])


def _members(operand: Operand) -> Reader:
    """A gate that opens once every thread in the member mask has arrived or has exited."""
    mask = reader(operand, "b32")

    def gate(batch: Batch) -> Lanes:
        if batch.lanes is None:
            return np.ones(1, bool)
        return np.asarray(mask(batch) & _lane_bits(batch, batch.alive) & ~_lane_bits(batch, batch.running) == 0)

    return gate


@decodes("bar", "barrier")
def _barrier(decoder: Decoder) -> Gated:
    decoder.ignore("cta", "aligned")
    decoder.need("sync")
    if len(decoder.operands) != 1:
        raise Unknown

    def pass_barrier(batch: Batch) -> None:
        batch.stamps[batch.running] += BARRIER

    return Gated(pass_barrier, lambda batch: together(batch.block_size)(batch), "divergent barrier")


@decodes("shfl")
def _shuffle(decoder: Decoder) -> Gated:
    decoder.need("sync")
    mode, type = decoder.need("up", "down", "bfly", "idx"), decoder.need("b32")
    writers = list(map(writer, parts(decoder.operands[0])))
    value, offset, control = (reader(operand, type) for operand in decoder.operands[1:4])

    def shuffle(batch: Batch) -> None:
        lane, running = batch.of_running(batch.lane), batch.running
        step, limit, segment = (x.astype(np.int64) & 31 for x in (offset(batch), control(batch), control(batch) >> 8))
        last = lane & segment | limit & ~segment
        wanted = {"up": lane - step, "down": lane + step, "bfly": lane ^ step, "idx": lane & segment | step & ~segment}
        valid = wanted[mode] >= last if mode == "up" else wanted[mode] <= last
        source = running + np.where(valid, wanted[mode] - lane, 0)
        position = np.minimum(np.searchsorted(running, source), len(running) - 1)
        present = (running[position] == source) & (batch.warp[running[position]] == batch.warp[running])
        batch.check(present, DIVERGENT_WARP, "shuffles from a thread that does not take part")
        for write, result in zip(writers, (batch.spread(value(batch))[position], valid), strict=False):
            write(batch, result)

    return Gated(shuffle, _members(decoder.operands[4]), DIVERGENT_WARP)


@decodes("vote")
def _vote(decoder: Decoder) -> Gated:
    decoder.need("sync")
    mode, _ = decoder.need("all", "any", "ballot"), decoder.type()
    write, votes = writer(decoder.operands[0]), reader(decoder.operands[1], "pred")
    members = reader(decoder.operands[2], "b32")

    def vote(batch: Batch) -> None:
        counted = batch.spread(votes(batch)) != (mode == "all")
        ballot = _lane_bits(batch, batch.running[counted]) & members(batch)
        write(batch, ballot if mode == "ballot" else (ballot == 0) == (mode == "all"))

    return Gated(vote, _members(decoder.operands[2]), DIVERGENT_WARP)


# A register of a warp holds an 8x8 matrix of 16-bit elements: row `lane // 4`, and two columns from `lane % 4 * 2`.


@decodes("ldmatrix", "stmatrix")
def _move_matrices(decoder: Decoder) -> Gated:
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        decoder.need(modifier)
    count, transposes, space = int(decoder.need("x1", "x2", "x4")[1]), decoder.take("trans"), state_space(decoder)
    loads = decoder.name == "ldmatrix"
    registers, rows = decoder.operands[:: 1 if loads else -1]
    place, writers = address(rows, space), list(map(writer, parts(registers))) if loads else []
    readers = [reader(register, "b32") for register in parts(registers)]

    def arranged(elements: Lanes) -> Lanes:
        matrices = elements.view(np.uint16).reshape(-1, count, 8, 8)
        return np.ascontiguousarray(matrices.swapaxes(2, 3)) if transposes else matrices

    def move(batch: Batch) -> None:
        held = None if loads else np.stack([batch.spread(read(batch)).reshape(-1, WARP) for read in readers], axis=1)
        outer, batch.lanes = batch.lanes, batch.running[batch.of_running(batch.lane) < 8 * count]
        ((region, offsets),) = batch.locate(space, place(batch), 16, "read" if loads else "write")
        stamps = batch.of_running(batch.stamps) | SEVERAL_THREADS
        if held is None:
            held = arranged(region.read(offsets, 16, stamps, batch.instruction)).view(np.uint32)
        else:
            region.write(offsets, arranged(held).view(np.uint8).reshape(-1, 16), stamps, batch.instruction)
        batch.lanes = outer
        for n, write in enumerate(writers):
            write(batch, held[:, n].reshape(-1))

    return Gated(move, together(WARP), DIVERGENT_WARP)


def tiles(batch: Batch, registers: list[Reader], type: str) -> list[Lanes]:
    """Each register as an 8x8 matrix for each running warp."""
    words = (np.ascontiguousarray(batch.spread(read(batch))) for read in registers)
    return [widen(word.view(TYPES[type]), type).reshape(-1, 8, 8).astype(np.float64) for word in words]


def left_operand(quarters: list[Lanes]) -> Lanes:
    """The 16 rows that registers hold, going down before they go across."""
    return np.concatenate([np.concatenate(quarters[n : n + 2], axis=1) for n in range(0, len(quarters), 2)], axis=2)


def accumulators(products: Lanes) -> Lanes:
    """From `[warp, 16, columns]` to `[register, thread]`."""
    return products.reshape(len(products), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, len(products) * WARP)


@decodes("mma")
def _multiply_matrices(decoder: Decoder) -> Gated:
    for modifier in ("sync", "aligned", "row", "col", "f32", "f32"):
        decoder.need(modifier)
    decoder.need("m16n8k16", "m16n8k8")
    type = decoder.need(decoder.need("f16", "bf16"))
    results = list(map(writer, parts(decoder.operands[0])))
    left, right = ([reader(part, "b32") for part in parts(operand)] for operand in decoder.operands[1:3])
    addends = [reader(part, "f32") for part in parts(decoder.operands[3])]

    def multiply(batch: Batch) -> None:
        columns = np.concatenate(tiles(batch, right, type), axis=2)
        products = accumulators(left_operand(tiles(batch, left, type)) @ columns.swapaxes(1, 2))
        totals = [(product + read(batch)).astype(np.float32) for product, read in zip(products, addends, strict=True)]
        for write, total in zip(results, totals, strict=True):
            write(batch, total)

    return Gated(multiply, together(WARP), DIVERGENT_WARP)
