"""Winograd's F(m, 3): a 3x3 convolution as transforms of tiles around a batch of matrix products. Channels are last."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kscript import te
from kscript.arith.poly import Poly
from kscript.ops.array import Array, Index, Kind, operator, scalar, stored
from kscript.ops.contractions import packed_matmul
from kscript.ops.movement import pad, reshape
from kscript.te import Formula

_Transform = Callable[..., list[Formula]]


def _input_2(d0: Formula, d1: Formula, d2: Formula, d3: Formula) -> list[Formula]:
    return [d0 - d2, d1 + d2, d2 - d1, d1 - d3]


def _output_2(m0: Formula, m1: Formula, m2: Formula, m3: Formula) -> list[Formula]:
    return [m0 + m1 + m2, m1 - m2 - m3]


def _input_4(d0: Formula, d1: Formula, d2: Formula, d3: Formula, d4: Formula, d5: Formula) -> list[Formula]:
    even, odd, near_even, near_odd = d4 - 4 * d2, d3 - 4 * d1, d4 - d2, d3 - d1
    first, last = near_even + 4 * (d0 - d2), (d5 - d3) - 4 * near_odd
    return [first, even + odd, even - odd, near_even + 2 * near_odd, near_even - 2 * near_odd, last]


def _output_4(m0: Formula, m1: Formula, m2: Formula, m3: Formula, m4: Formula, m5: Formula) -> list[Formula]:
    even, odd, far_even, far_odd = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return [m0 + even + far_even, odd + 2 * far_odd, even + 4 * far_even, odd + 8 * far_odd + m5]


class _Scheme(NamedTuple):
    input: _Transform
    output: _Transform
    weights: Sequence[Sequence[float]]


# By the side of an output tile. The points of interpolation are 0, 1, -1, then 2 and -2, and infinity.
SCHEMES = {
    2: _Scheme(_input_2, _output_2, [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]]),
    4: _Scheme(
        _input_4,
        _output_4,
        [
            [1 / 4, 0, 0],
            [-1 / 6] * 3,
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
    ),
}


def transformed_weights(weights: np.ndarray[Any, Any], side: int) -> np.ndarray[Any, Any]:
    """From (output, channel, 3, 3) to (point, channel, output)."""
    matrix = np.array(SCHEMES[side].weights)
    outputs, channels = weights.shape[:2]
    points = np.kron(matrix, matrix).astype(weights.dtype) @ weights.transpose(2, 3, 1, 0).reshape(9, -1)
    return np.reshape(points, (-1, channels, outputs))


def _on_tiles(transform: _Transform, points: int, read: Callable[..., Formula]) -> Callable[..., Formula]:
    """`transform` along both axes of a tile. All the cells of one tile share their intermediate sums."""
    tiles: dict[Index, list[list[Formula]]] = {}

    def element(tile: Index, row: Poly, column: Poly) -> Formula:
        if tile not in tiles:
            rows = [transform(*(read(tile, i, j) for j in range(points))) for i in range(points)]
            tiles[tile] = [transform(*line) for line in zip(*rows, strict=True)]
        return tiles[tile][column.offset][row.offset]

    return element


@operator(Kind.TILED)
def winograd_input(x: Array, *, side: int, pads: Sequence[tuple[int, int]]) -> Array:
    """From (batch, height, width, channel) to (batch, tile row, tile column, point, channel)."""
    batch, *space, channels = x.shape
    outputs = [before + length + after - 2 for length, (before, after) in zip(space, pads, strict=True)]
    widths = [(before, after + int(-length % side)) for length, (before, after) in zip(outputs, pads, strict=True)]
    padded, points = pad(x, scalar(te.const(0, x.dtype)), widths=[(0, 0), *widths, (0, 0)]), side + 2

    def read(tile: Index, i: int, j: int) -> Formula:
        return padded[tile[0], tile[1] * side + i, tile[2] * side + j, tile[3]]

    element = _on_tiles(SCHEMES[side].input, points, read)
    shape = (batch, *((length + side - 1) // side for length in outputs), points**2, channels)
    tile = (1, 1, 1, points**2, 1)
    return Array(shape, x.dtype, lambda at: element((*at[:3], at[4]), at[3] // points, at[3] % points), tile)


@operator(Kind.TILED)
def winograd_output(products: Array, *, side: int, space: tuple[int, int]) -> Array:
    """From (batch, tile row, tile column, point, channel) to (batch, *space, channel)."""
    points = side + 2

    def read(tile: Index, i: int, j: int) -> Formula:
        return products[(*tile[:3], Poly.of(i * points + j), tile[3])]

    on_tiles = _on_tiles(SCHEMES[side].output, points, read)

    def element(at: Index) -> Formula:
        return on_tiles((at[0], at[1] // side, at[2] // side, at[3]), at[1] % side, at[2] % side)

    return Array((products.shape[0], *space, products.shape[-1]), products.dtype, element, (1, side, side, 1))


@operator(Kind.TILED)
def winograd_conv(
    x: Array, weights: Array, *, side: int, pads: Sequence[tuple[int, int]], space: tuple[int, int]
) -> Array:
    """The three steps as one, so that a few tiles at a time can pass through them in cache."""
    products = packed_matmul(stored(winograd_input(x, side=side, pads=pads), "tiles"), weights)
    in_panels = stored(reshape(products, shape=(*products.shape[:-1], weights.shape[1], weights.shape[-1])), "products")
    return winograd_output(reshape(in_panels, shape=products.shape), side=side, space=space)
