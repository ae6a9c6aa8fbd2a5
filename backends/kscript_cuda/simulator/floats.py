"""Floating-point arithmetic, comparisons and conversions."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from kscript_cuda.simulator.decode import TYPES, Action, Decoder, Unknown, decodes
from kscript_cuda.simulator.memory import Lanes
from kscript_cuda.simulator.rounding import double_fma, from_integers, narrow, narrow_fma, widen

Function: TypeAlias = Callable[..., Lanes]

_MODES = ("rn", "rz", "rm", "rp")
_TO_INTEGER: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_EXACT: dict[str, Function] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "sqrt": np.sqrt},
    **{"rcp": np.reciprocal, "neg": np.negative, "abs": np.abs, "copysign": lambda sign, x: np.copysign(x, sign)},
}
# The hardware's results are within a few units in the last place of these.
_APPROXIMATE: dict[str, Function] = {
    **{"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh},
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_CLASSES: dict[str, Function] = {
    **{"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan},
    "number": lambda x: ~np.isnan(x),
}


def is_float(type: str) -> bool:
    return type.startswith(("f", "bf"))


def flush(values: Lanes) -> Lanes:
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, values * 0, values)


def _with_one_nan(values: Lanes) -> Lanes:
    """Below 64 bits a GPU gives only the NaN with every bit set but the sign, where a CPU keeps the operand's."""
    if values.dtype.kind != "f" or values.itemsize == 8 or not (is_nan := np.isnan(values)).any():
        return values
    bits = values.view(f"i{values.itemsize}")
    return np.where(is_nan, np.iinfo(bits.dtype).max, bits).view(values.dtype)


def _saturate(values: Lanes) -> Lanes:
    return np.where(values > 0, np.minimum(values, 1), 0)


def _extreme(is_max: bool, keeps_nan: bool) -> Function:
    pick = {(True, True): np.maximum, (True, False): np.fmax, (False, True): np.minimum, (False, False): np.fmin}
    join = np.bitwise_and if is_max else np.bitwise_or  # of equal values, which orders the two zeros

    def extreme(a: Lanes, b: Lanes) -> Lanes:
        raw = f"u{a.itemsize}"
        return np.where(a == b, join(a.view(raw), b.view(raw)).view(a.dtype), pick[is_max, keeps_nan](a, b))

    return extreme


def _operation(decoder: Decoder, element: str, mode: str) -> Function:
    name = decoder.name
    if name in ("min", "max"):
        return _extreme(name == "max", bool(decoder.take("NaN")))
    if mode != "rn" and element == "f64":
        raise Unknown
    if name in ("fma", "mad"):
        return double_fma if element == "f64" else narrow_fma
    if mode != "rn":
        one = np.ones(1, np.float32)
        directed: dict[str, Function] = {
            "add": lambda a, b: narrow_fma(a, one, b),
            "sub": lambda a, b: narrow_fma(a, one, -b),
            "mul": lambda a, b: np.multiply(a, b, dtype=np.float64),
        }
        if name not in directed:
            raise Unknown
        return directed[name]
    decoder.ignore("approx", "full")
    if name in _APPROXIMATE:
        return lambda x: _APPROXIMATE[name](x.astype(np.float64))
    if name not in _EXACT:
        raise Unknown
    return _EXACT[name]


def arithmetic(decoder: Decoder, type: str) -> Action:
    element, mode = type.removesuffix("x2"), decoder.take(*_MODES) or "rn"
    flushes, saturates, operation = decoder.take("ftz"), decoder.take("sat"), _operation(decoder, element, mode)

    def compute(*args: Lanes) -> Lanes:
        values = [widen(arg, element) for arg in args]
        result = operation(*map(flush, values)) if flushes else operation(*values)
        result = narrow(_saturate(result) if saturates else result, element, mode)
        result = result if decoder.name == "copysign" else _with_one_nan(result)
        return narrow(flush(widen(result, element)), element) if flushes else result

    def compute_pairs(*args: Lanes) -> Lanes:
        halves = [np.ascontiguousarray(arg).view(TYPES[element]) for arg in np.broadcast_arrays(*args)]
        return compute(*halves).view(TYPES[type])

    return decoder.compute(compute if element == type else compute_pairs, *[type] * (len(decoder.operands) - 1))


@decodes("fma", "sqrt", "rcp", "copysign", *_APPROXIMATE)
def _only_on_floats(decoder: Decoder) -> Action:
    return arithmetic(decoder, decoder.type())


@decodes("testp")
def _test_class(decoder: Decoder) -> Action:
    return decoder.compute(_CLASSES[decoder.need(*_CLASSES)], decoder.type())


def comparison(decoder: Decoder, type: str) -> Function:
    ordered: dict[str, Function] = {
        **{"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
        **{"ne": lambda a, b: (a < b) | (a > b), "num": lambda a, b: (a == a) & (b == b)},
    }
    opposites = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
    name, flushes = decoder.need(*ordered, *opposites), decoder.take("ftz")

    def compare(a: Lanes, b: Lanes) -> Lanes:
        values = [flush(widen(side, type)) if flushes else widen(side, type) for side in (a, b)]
        return ordered[name](*values) if name in ordered else ~ordered[opposites[name]](*values)

    return compare


def _float_to_integer(values: Lanes, type: str) -> Lanes:
    limits, wide = np.iinfo(TYPES[type]), values.astype(np.float64)
    above, below = wide >= float(limits.max), wide <= float(limits.min)
    result = np.where(above | below | np.isnan(wide), 0, wide).astype(TYPES[type])
    result[above], result[below] = limits.max, limits.min
    if 8 in (values.itemsize, result.itemsize):  # Only between narrower types does NaN give 0.
        result[np.isnan(wide)] = limits.min or limits.max // 2 + 1
    return result


@decodes("cvt")
def _convert(decoder: Decoder) -> Action:
    to, source = decoder.type(), decoder.type()
    element, saturates = to.removesuffix("x2"), decoder.take("sat")
    if not is_float(to) and not is_float(source):
        ranges = np.iinfo(TYPES[to]), np.iinfo(TYPES[source])
        low, high = max(limits.min for limits in ranges), min(limits.max for limits in ranges)
        return decoder.compute(lambda x: (x.clip(low, high) if saturates else x).astype(TYPES[to]), source)
    mode, whole, flushes = decoder.take(*_MODES) or "rn", decoder.take(*_TO_INTEGER), decoder.take("ftz")
    if mode != "rn" and to == "f64" and TYPES[source].itemsize == 8:
        raise Unknown

    def convert(values: Lanes) -> Lanes:
        if is_float(source):
            values = flush(values) if flushes and source == "f32" else widen(values, source)
        else:
            values = values.astype(np.float64) if to == "f64" else from_integers(values)
        values = _TO_INTEGER[whole](values) if whole else values
        if not is_float(to):
            return _float_to_integer(values, to)
        result = _with_one_nan(narrow(_saturate(values) if saturates else values, element, mode))
        return flush(result) if flushes and to == "f32" else result

    def convert_pair(high: Lanes, low: Lanes) -> Lanes:
        return np.asarray(convert(high).view(np.uint16).astype(np.uint32) << 16 | convert(low).view(np.uint16))

    return decoder.compute(convert, source) if element == to else decoder.compute(convert_pair, source, source)
