"""Integer arithmetic, bit operations, moves and predicates. Float forms of the same names go to `floats`."""

from functools import reduce
from typing import Any

import numpy as np

from kscript_cuda.simulator import floats
from kscript_cuda.simulator.batch import Batch
from kscript_cuda.simulator.decode import TYPES, Action, Decoder, Unknown, decodes, parts, reader, writer
from kscript_cuda.simulator.floats import Function, is_float
from kscript_cuda.simulator.memory import Lanes


def _remainder(a: Lanes, b: Lanes) -> Lanes:
    """By zero the hardware gives some value, and does not trap."""
    return np.asarray(np.fmod(a, b))


_LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_OPERATORS: dict[str, Function] = {
    **{"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum, "neg": np.negative, "abs": np.abs},
    **{"not": np.invert, "rem": _remainder, "div": lambda a, b: (a - _remainder(a, b)) // b, **_LOGIC},
}
_COMPARISONS: dict[str, Function] = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal},
}


def _bits(type: str) -> int:
    return 8 * TYPES[type].itemsize


def _on_pairs(decoder: Decoder, operator: Function, half: np.dtype[Any]) -> Action:
    def compute(*words: Lanes) -> Lanes:
        return operator(*(np.array(each).view(half) for each in np.broadcast_arrays(*words))).view(np.uint32)

    return decoder.compute(compute, "b32", "b32")


@decodes(*_OPERATORS)
def _operator(decoder: Decoder) -> Action:
    if pairs := decoder.take("s16x2", "u16x2"):
        return _on_pairs(decoder, _OPERATORS[decoder.name], TYPES[pairs[:3]])
    type = decoder.type()
    if is_float(type):
        return floats.arithmetic(decoder, type)
    type = f"b{_bits(type)}" if decoder.name in ("add", "sub") else type  # as registers hold it, which is quicker
    return decoder.compute(_OPERATORS[decoder.name], *[type] * (len(decoder.operands) - 1))


def _high_product(a: Lanes, b: Lanes) -> Lanes:
    if a.itemsize < 8:
        return np.asarray((a.astype(f"{a.dtype.kind}8") * b >> 8 * a.itemsize).astype(a.dtype))
    (a_high, a_low), (b_high, b_low) = ((x >> 32, x & 0xFFFFFFFF) for x in (a.view(np.uint64), b.view(np.uint64)))
    middle = a_high * b_low + (a_low * b_low >> 32)
    high = (a_high * b_high + (middle >> 32) + ((a_low * b_high + (middle & 0xFFFFFFFF)) >> 32)).view(a.dtype)
    return np.asarray(high - b * (a < 0) - a * (b < 0))


@decodes("mul", "mad")
def _multiply(decoder: Decoder) -> Action:
    type = decoder.type()
    if is_float(type):
        return floats.arithmetic(decoder, type)
    part = decoder.need("lo", "hi", "wide")
    result = f"{type[0]}{2 * _bits(type)}" if part == "wide" else type

    def multiply(a: Lanes, b: Lanes) -> Lanes:
        return _high_product(a, b) if part == "hi" else np.multiply(a, b, dtype=TYPES[result])

    if decoder.name == "mul":
        return decoder.compute(multiply, type, type)
    return decoder.compute(lambda a, b, c: multiply(a, b) + c, type, type, result)


@decodes("shl", "shr")
def _shift(decoder: Decoder) -> Action:
    type, shift = decoder.type(), np.left_shift if decoder.name == "shl" else np.right_shift
    return decoder.compute(lambda a, count: shift(a, np.minimum(count, 64).astype(a.dtype)), type, "u32")


def _joined(low: Lanes, high: Lanes) -> Lanes:
    return np.asarray(high.astype(np.uint64) << 32 | low)


@decodes("shf")
def _funnel_shift(decoder: Decoder) -> Action:
    left, wraps = decoder.need("l", "r") == "l", decoder.need("wrap", "clamp") == "wrap"

    def shift(low: Lanes, high: Lanes, count: Lanes) -> Lanes:
        count = count & 31 if wraps else np.minimum(count, 32)
        return np.asarray((_joined(low, high) >> (32 - count if left else count)).astype(np.uint32))

    return decoder.compute(shift, decoder.need("b32"), "b32", "u32")


@decodes("bfe")
def _extract_field(decoder: Decoder) -> Action:
    type = decoder.type()

    def extract(a: Lanes, start: Lanes, length: Lanes) -> Lanes:
        spare = (_bits(type) - np.minimum(length & 0xFF, _bits(type))).astype(a.dtype)
        return np.asarray(a >> (start & 0xFF).astype(a.dtype) << spare >> spare)

    return decoder.compute(extract, type, "u32", "u32")


@decodes("bfi")
def _insert_field(decoder: Decoder) -> Action:
    type = decoder.type()

    def insert(field: Lanes, into: Lanes, start: Lanes, length: Lanes) -> Lanes:
        mask = ((np.ones(1, into.dtype) << (length & 0xFF)) - 1) << (start & 0xFF)
        return np.asarray(into & ~mask | field << (start & 0xFF) & mask)

    return decoder.compute(insert, type, type, "u32", "u32")


@decodes("prmt")
def _permute_bytes(decoder: Decoder) -> Action:
    def permute(low: Lanes, high: Lanes, selector: Lanes) -> Lanes:
        source = _joined(low, high)
        result: Lanes = np.zeros(1, np.uint64)
        for place in range(4):
            pick = selector >> 4 * place
            byte = source >> (pick & 7) * 8 & 0xFF
            result = result | np.where(pick & 8, (byte >> 7) * 0xFF, byte) << 8 * place
        return result.astype(np.uint32)

    return decoder.compute(permute, decoder.need("b32"), "b32", "b32")


@decodes("popc", "clz")
def _count_bits(decoder: Decoder) -> Action:
    type = decoder.type()

    def leading_zeros(a: Lanes) -> Lanes:
        smeared = reduce(lambda bits, shift: bits | bits >> shift, (1, 2, 4, 8, 16, 32), a)
        return np.asarray(_bits(type) - np.bitwise_count(smeared))

    return decoder.compute(np.bitwise_count if decoder.name == "popc" else leading_zeros, type)


@decodes("lop3")
def _logic_by_table(decoder: Decoder) -> Action:
    def apply(a: Lanes, b: Lanes, c: Lanes, table: Lanes) -> Lanes:
        rows = (row for row in range(8) if table[0] >> row & 1)
        terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
        return reduce(np.bitwise_or, terms, a & 0)

    return decoder.compute(apply, *[decoder.need("b32")] * 4)


@decodes("mov")
def _move(decoder: Decoder) -> Action:
    type, (to, source) = decoder.type(), decoder.operands
    if not isinstance(to, tuple) and not isinstance(source, tuple):
        return decoder.compute(lambda value: value, type)
    width = _bits(type) // max(len(parts(to)), len(parts(source)))
    writers = list(map(writer, parts(to)))
    readers = [reader(part, f"b{width}" if isinstance(source, tuple) else type) for part in parts(source)]

    def pack(batch: Batch) -> None:
        shifted = (read(batch).astype(TYPES[type]) << width * n for n, read in enumerate(readers))
        writers[0](batch, reduce(np.bitwise_or, shifted))

    def unpack(batch: Batch) -> None:
        whole = readers[0](batch)
        for n, write in enumerate(writers):
            write(batch, (whole >> width * n).astype(TYPES[f"b{width}"]))

    return pack if isinstance(source, tuple) else unpack


@decodes("selp")
def _select(decoder: Decoder) -> Action:
    type = decoder.type()
    return decoder.compute(lambda a, b, condition: np.asarray(np.where(condition, a, b)), type, type, "pred")


@decodes("setp")
def _compare(decoder: Decoder) -> Action:
    type, join = decoder.type(), decoder.take(*_LOGIC)
    element = type.removesuffix("x2")
    compare = floats.comparison(decoder, element) if is_float(type) else _COMPARISONS[decoder.need(*_COMPARISONS)]
    if join:
        return decoder.compute(lambda a, b, c: _LOGIC[join](compare(a, b), c), type, type, "pred")
    if element == type:
        return decoder.compute(compare, type, type)
    if _bits(element) != 16:
        raise Unknown
    writers, readers = list(map(writer, parts(decoder.operands[0]))), [reader(x, type) for x in decoder.operands[1:]]

    def compare_pairs(batch: Batch) -> None:
        for half, write in enumerate(writers):
            write(batch, compare(*((read(batch) >> 16 * half).astype("u2").view(TYPES[element]) for read in readers)))

    return compare_pairs
