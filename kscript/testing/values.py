"""The numbers that fill a drawn argument."""

import math
from enum import Enum

import numpy as np

from kscript.ir.dtypes import DType
from kscript.testing.bounded import Array, precision

_POISON_BYTE = 0x5A


class Style(Enum):
    """The simplest comes first."""

    WHOLE = "small integers, whose sums are exact"
    POSITIVE = "small and above zero"
    PLAIN = "around zero"
    NEGATIVE = "small and below zero"
    LARGE = "in the hundreds, where exp overflows"
    WIDE = "of many magnitudes"
    SPECIAL = "with zeros, infinities, NaN and the ends of the integers"
    EXTREME = "also with subnormal and huge floats"
    FRACTION = "between 0 and 1"


def poison(dtype: DType, shape: tuple[int, ...]) -> Array:
    """What stands in an output before the call, and around every array."""
    if dtype.is_float:
        return np.full(shape, np.nan, dtype.numpy)
    if dtype.kind == "bool":
        return np.resize(np.array([True, False]), shape)
    return np.full(shape, int.from_bytes([_POISON_BYTE] * dtype.bytes), dtype.numpy)


def drawn(style: Style, dtype: DType, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    count = math.prod(shape)
    if dtype.kind == "bool":
        flat: Array = random.random(count) < (0.9 if style is Style.POSITIVE else 0.5)
    else:
        flat = (_floats if dtype.is_float else _integers)(style, dtype, count, random)
    with np.errstate(all="ignore"):
        return flat.astype(dtype.numpy).reshape(shape)


def between(low: float, high: float, dtype: DType, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Both ends are included."""
    if dtype.is_float:
        return random.uniform(low, high, shape).astype(dtype.numpy)
    ends = int(max(math.ceil(low), dtype.lowest)), int(min(high, dtype.highest))
    return np.asarray(random.integers(*ends, shape, dtype.numpy, endpoint=True))


def _with_some(flat: Array, specials: Array, random: np.random.Generator) -> Array:
    """Sometimes many and sometimes few, since one NaN hides everything else in a sum."""
    share = random.choice([0.5, 0.15, 1 / max(len(flat), 1)])
    return np.where(random.random(len(flat)) < share, random.choice(specials, len(flat)), flat)


def _floats(style: Style, dtype: DType, count: int, random: np.random.Generator) -> Array:
    limits = precision(dtype)
    roomy = limits.largest > 1e30
    match style:
        case Style.WHOLE:
            return random.integers(-4, 5, count)
        case Style.POSITIVE | Style.NEGATIVE:
            return random.uniform(0.25, 4, count) * (1 if style is Style.POSITIVE else -1)
        case Style.FRACTION:
            return random.uniform(0.01, 0.99, count)
        case Style.LARGE:
            return random.normal(0, 500 if dtype.bits == 64 else 100 if roomy else 10, count)
        case Style.WIDE:
            return random.normal(size=count) * 10 ** (random.uniform(-4, 4, count) / (1 if roomy else 3))
    flat = random.normal(size=count)
    specials = [0.0, -0.0, np.inf, -np.inf, np.nan, np.nan, 1, -1, 0.5, -0.5, 2.5]
    if style is Style.EXTREME:
        edges = [limits.largest, limits.smallest_normal, limits.smallest, limits.whole, 2.0**31, 2.0**63, 255.5]
        specials += [*edges, *(-edge for edge in edges)]
    return flat if style is Style.PLAIN else _with_some(flat, np.array(specials), random)


def _integers(style: Style, dtype: DType, count: int, random: np.random.Generator) -> Array:
    lowest, highest = int(dtype.lowest), int(dtype.highest)
    low, high = {
        Style.WHOLE: (-4, 4),
        Style.POSITIVE: (1, 9),
        Style.FRACTION: (1, 2),
        Style.NEGATIVE: (-9, -1) if lowest else (0, 1),
        Style.LARGE: (-100_000, 100_000),
        Style.WIDE: (lowest, highest),
    }.get(style, (-100, 100))
    flat = between(low, high, dtype, (count,), random)
    if style not in (Style.SPECIAL, Style.EXTREME):
        return flat
    edges = [0, 1, -1, lowest, lowest + 1, highest, highest - 1, highest // 2 + 1, dtype.bits, dtype.bits - 1]
    return _with_some(flat, np.array([edge for edge in edges if edge >= lowest], dtype.numpy), random)
