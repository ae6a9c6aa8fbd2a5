"""A buffer's cells during an evaluation, each with its error bound and whether anything has written it."""

import math
from dataclasses import replace

import numpy as np

from kscript.ir.dtypes import DType
from kscript.ir.nodes import BinaryOp
from kscript.testing.bounded import UFUNCS, Array, Bounded, Freedom, magnitude, precision


class Memory:
    """Cells are addressed by their row-major position. The bounds are kept only once some cell has one."""

    def __init__(self, dtype: DType, shape: tuple[int, ...], contents: Array | None = None) -> None:
        self.dtype, self.shape, size = dtype, shape, math.prod(shape)
        self.values = np.zeros(size, dtype.numpy) if contents is None else contents.flatten()
        self.written = np.zeros(size, bool)
        self.starts_unwritten = contents is None
        self.errors: Array | None = None
        self._terms = self._counts = np.zeros(0)

    def load(self, cells: Array) -> Bounded:
        if self.errors is None:
            return Bounded(self.values[cells])
        return Bounded(self.values[cells], self.errors[cells], self._terms[cells])

    def store(self, cells: Array, value: Bounded) -> None:
        if value.error is not None or self.errors is not None:
            self._tracked_errors()[cells] = value.spread
            self._terms[cells], self._counts[cells] = value.weight, 0
        self.values[cells] = value.value
        self.written[cells] = True

    def forget(self) -> None:
        """Nothing is known about any cell."""
        self._tracked_errors()[:] = np.inf

    def reduce(self, op: BinaryOp, cells: Array, value: Bounded, freedom: Freedom) -> None:
        """Combine one value per entry of `cells` into them, in any order."""
        if self.dtype.is_float and op in ("add", "mul"):
            self._accumulate(op, cells, value, replace(freedom, rearranged=True))
        else:
            if value.error is not None or self.errors is not None:
                error = value.spread if op in ("min", "max") else np.where(value.spread > 0, np.inf, 0.0)
                np.maximum.at(self._tracked_errors(), cells, np.broadcast_to(error, cells.shape))
            UFUNCS[op].at(self.values, cells, np.broadcast_to(value.value.astype(self.values.dtype), cells.shape))
            if self.errors is not None:
                self._terms[cells] = magnitude(self.values[cells])
                if op == "mul":
                    self.errors[cells] = np.where(self.errors[cells] > 0, np.inf, 0.0)
        self.written[cells] = True

    def _tracked_errors(self) -> Array:
        if self.errors is None:
            self.errors, self._counts = np.zeros(self.values.size), np.zeros(self.values.size)
            self._terms = magnitude(self.values)
        return self.errors

    def _accumulate(self, op: BinaryOp, cells: Array, value: Bounded, freedom: Freedom) -> None:
        errors, limits, unit = self._tracked_errors(), precision(self.dtype), freedom.unit(self.dtype)
        first = cells.min()
        offsets = cells - first
        arrivals = np.bincount(offsets)
        touched = np.flatnonzero(arrivals)

        def total(amounts: Array) -> Array:
            return np.bincount(offsets, np.broadcast_to(amounts.astype(np.float64), cells.shape))[touched]

        at = touched + first
        old, counts = self.load(at), self._counts[at] + arrivals[touched]
        wide = np.zeros(arrivals.size)
        wide[touched] = old.value
        UFUNCS[op].at(wide, offsets, np.broadcast_to(value.value.astype(np.float64), cells.shape))
        result = wide[touched]
        whole = old.is_whole & (total(~value.is_whole) == 0)
        if op == "add":
            # In any order, each of n additions rounds a partial sum that is at most the sum of all the magnitudes.
            terms = old.weight + total(value.weight)
            charged = np.where(old.spread > 0, self._counts[at] * old.weight, 0.0)
            rounding = np.where(whole & (terms * unit <= 1), 0.0, freedom.margin * unit * (counts * terms - charged))
            error = old.spread + total(value.spread) + rounding
            unknown = terms + error > limits.largest
        else:
            # For a product the count is of binades, which bounds every partial product from both sides.
            terms, factors = magnitude(result), magnitude(value.value)
            counts = np.maximum(self._counts[at], _binades(magnitude(old.value))) + total(_binades(factors))
            relative = total(_relative(value.spread, factors)) + _relative(old.spread, magnitude(old.value))
            rounds = ~(whole & (np.exp2(counts) * unit <= 1))
            error = terms * np.expm1(relative + np.where(rounds, freedom.margin * unit * arrivals[touched], 0.0))
            unknown = (counts > -math.log2(limits.smallest_normal)) | (relative >= 1)
        error = np.where(np.isfinite(result) | np.isinf(error), error, 0.0)
        errors[at] = np.where(unknown | np.isnan(error), np.inf, error)
        self.values[at], self._terms[at], self._counts[at] = result, terms, counts


def _binades(size: Array) -> Array:
    return np.asarray(np.abs(np.log2(np.where(size > 0, size, 1.0))))


def _relative(error: Array, size: Array) -> Array:
    return np.where(error > 0, error / size, 0.0)
