"""What a kernel's IR says about its arguments: which sizes are valid or delicate, and which values act as indices."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kscript.ir import nodes as ir
from kscript.ir.build import ZERO, conjuncts
from kscript.ir.containers import ACCESSES
from kscript.ir.nodes import Buffer, Expr, For, Function, Load, Var
from kscript.ir.traverse import (
    all_expressions,
    find,
    is_fixed,
    operands,
    read_buffers,
    statements,
    subexpressions,
    variables,
    written_buffers,
)
from kscript.testing.bounded import Array, Freedom
from kscript.testing.containers import to_columns
from kscript.testing.evaluate import Evaluation, Invalid, Program

Input = Buffer | Var

_LARGEST_BOUNDARY = 1 << 14
_NEARBY = np.arange(1 << 12)
_FLOAT_CANDIDATES = np.array([0.5, 1, 2, 0.25, -0.5, -1, -2, 0.1, 0.9, 10, 100, 0.01, 0.001, 1e4, -100, 1e-6, 0])
_REPAIRS = 12


@dataclass(frozen=True, slots=True)
class Steering:
    """How an input's values steer the kernel: as indices below `limits`, or as the ends of a loop's range."""

    limits: tuple[Expr, ...]
    bounds_loop: bool
    is_sorted: bool  # like CSR's row pointers, it holds both ends of a range


class Domain:
    """`sizes` are the symbolic sizes and the integer scalars that act like them.

    `inputs`, `buffers` and `written` have the columns of a list or a dict where `params` have the container itself.
    `results` are the parameters that the kernel writes and then what it makes, and `returned` is what a call gives.
    """

    def __init__(self, function: Function) -> None:
        self.function, self.program = function, Program(function)
        self.params = [param for param in function.params if not param.made]
        self.columns: Mapping[Input, tuple[Buffer, ...]] = dict(self.program.columns.items())
        self.inputs: list[Input] = [x for param in self.params for x in self.columns.get(param.value, [param.value])]
        self.buffers = [value for value in self.inputs if isinstance(value, Buffer)]
        self.read = set(self.program.arrays(read_buffers(self.program.body)))
        self.written = [buffer for buffer in self.buffers if buffer in self.program.written]
        self.has_while = bool(find(ir.While, self.program.body))
        steering = _steering(self.program.body, [param.value for param in self.params])
        self.steering = {x: how for value, how in steering.items() for x in self.columns.get(value, [value])}
        self.returned: list[Input] = [result.buffer for result in function.results]
        for back in function.handed_back:
            self.returned.insert(back.position, function.params[back.param].value)
        passed = [param.value for param in self.params]
        self.made = [x for x in self.returned if isinstance(x, Buffer) and x not in passed]
        self.results = [x for x in written_buffers(self.program.body) if x in passed]
        self.results = [*sorted(self.results, key=passed.index), *self.made]

        shapes = [size for buffer in (*self.buffers, *self.made, *function.temporaries) for size in buffer.shape]
        self._conditions = [
            *((term, check.message) for check in function.requires for term in conjuncts(check.condition)),
            *((ir.Compare("ge", size, ZERO), "a shape is negative") for size in shapes if operands(size)),
        ]
        named = [expr for expr in subexpressions(*shapes) if isinstance(expr, Var)]
        named += [value for value in self.inputs if isinstance(value, Var) and value in self.steering]
        self.sizes = [var for var in dict.fromkeys(named) if var.dtype.is_integer]
        self.scalars = [value for value in self.inputs if isinstance(value, Var) and value not in self.sizes]
        self.constrained = variables(*(term for term, _ in self._conditions))

    def is_column(self, buffer: Buffer) -> bool:
        return any(buffer in columns for columns in self.columns.values())

    def as_arrays(self, results: Mapping[Buffer, Any]) -> dict[Buffer, Any]:
        """With the columns of each container in its place."""
        found: dict[Buffer, Any] = {}
        for buffer, value in results.items():
            found |= to_columns(self.columns.get(buffer, [buffer]), value)
        return found

    def values(self, exprs: Iterable[Expr], scalars: Mapping[Var, Array]) -> list[Array]:
        return Evaluation(self.program, Freedom()).values(exprs, scalars)

    def shape(self, buffer: Buffer, scalars: Mapping[Var, Array]) -> tuple[int, ...]:
        return tuple(int(size[0]) for size in self.values(buffer.shape, scalars))

    def repaired(self, scalars: Mapping[Var, Array], fixed: set[Var]) -> dict[Var, Array]:
        """Sizes and scalars near the given ones that pass the kernel's asserts. Those in `fixed` stay."""
        current = dict(scalars)
        terms = [term for term, _ in self._conditions]
        for _ in range(_REPAIRS):
            failed = [n for n, holds in enumerate(self.values(terms, current)) if not holds[0]]
            if not failed:
                return current
            term, message = self._conditions[failed[0]]
            moves = []
            for var in (var for var in current if var in variables(term) - fixed):
                candidates = _candidates(var, current[var][0])
                holds = self.values(terms, {**current, var: candidates})
                score = np.where(holds[failed[0]], sum(holds), 0)
                best = int(score.argmax())
                moves.append((int(score[best]), -best, var, candidates[best : best + 1]))
            if not moves:
                break
            _, _, var, value = max(moves, key=lambda move: move[:2])
            if max(move[0] for move in moves) == 0:  # no one change is enough, so start again from ones
                current.update({var: np.ones(1, var.dtype.numpy) for _, _, var, _ in moves})
            else:
                current[var] = value
        raise Invalid(f"an assert fails: {message}")

    def boundaries(self, scheduled: Iterable[Function], vector_bytes: int) -> dict[Var, list[int]]:
        """For each size, the extents at which a split, a vector or a constant of the kernel starts a new case."""
        everywhere = {vector_bytes // buffer.dtype.bytes for buffer in self.function.arguments}
        everywhere |= self.constants()
        factors: dict[str, set[int]] = defaultdict(set)
        for function in scheduled:
            for name, factor in _split_factors(function):
                factors[name].add(factor)
        return {
            size: sorted(factor for factor in everywhere | factors[size.name] if 1 < factor <= _LARGEST_BOUNDARY)
            for size in self.sizes
        }

    def constants(self) -> set[int]:
        """The integers that stand in index arithmetic, loop bounds and conditions on them."""
        found = set()
        pending: list[Expr] = [bound for loop in find(For, self.program.body) for bound in (loop.start, loop.stop)]
        for expr in _accesses_and_expressions(self.program.body):
            if isinstance(expr, (Load, ir.Store)):
                pending += expr.indices
            elif isinstance(expr, ir.Compare) and not any(isinstance(part, Load) for part in subexpressions(expr)):
                pending.append(expr)
        for expr in subexpressions(*pending):
            if isinstance(expr, ir.Const) and expr.dtype.is_integer:
                found.add(abs(int(expr.value)))
        return found


def _accesses_and_expressions(body: ir.Body) -> list[Expr | ir.Store]:
    return [*all_expressions(body), *find(ir.Store, body)]


def _candidates(var: Var, value: np.generic) -> Array:
    """Other values for `var`, the most wanted first."""
    if var.dtype.is_float:
        return np.array([-value, *_FLOAT_CANDIDATES]).astype(var.dtype.numpy)  # type: ignore[operator]
    start = int(value.item())
    nearby = np.concatenate([_NEARBY, 1 << np.arange(12, 21), -_NEARBY[1:] if var.role == "scalar" else _NEARBY[:0]])
    nearby = nearby[(nearby >= var.dtype.lowest) & (nearby <= var.dtype.highest)]
    distance = np.abs(nearby - float(start)) + np.where(nearby <= 0, len(_NEARBY), 0)  # 0 would test nothing
    return np.asarray(nearby[np.argsort(distance, kind="stable")].astype(var.dtype.numpy))


def _steering(body: ir.Body, inputs: list[Input]) -> dict[Input, Steering]:
    flows: dict[Input, set[Input]] = defaultdict(set, {value: {value} for value in inputs})

    def sources(*exprs: Expr) -> set[Input]:
        found: set[Input] = set()
        for expr in exprs:
            match expr:
                case Load():
                    found |= flows[expr.buffer]
                case Var():
                    found |= flows[expr]
                case ir.Select():
                    found |= sources(expr.then, expr.otherwise)
                case ir.Checked():
                    found |= sources(expr.value)
                case ir.Call(name, (handle, *others)) if name in ACCESSES:
                    found |= set() if ACCESSES[name].use == "word" else sources(handle)
                    found |= sources(*others[-1:]) if ACCESSES[name].takes_value else set()
                case _ if not isinstance(expr, ir.Compare):
                    found |= sources(*operands(expr))
        return found

    loops = find(For, body)
    edges: list[tuple[Input, tuple[Expr, ...]]] = [(loop.var, (loop.start, loop.stop)) for loop in loops]
    for stmt in statements(body):
        if isinstance(stmt, ir.Store):
            edges.append((stmt.buffer, (stmt.value,)))
        elif isinstance(stmt, ir.Reduce):
            edges += [(cell.buffer, (value,)) for cell, value in zip(stmt.cells, stmt.values, strict=True)]
    while growing := [(target, new) for target, exprs in edges if (new := sources(*exprs) - flows[target])]:
        for target, new in growing:
            flows[target] |= new

    limits: dict[Input, list[Expr]] = defaultdict(list)
    for access in _accesses_and_expressions(body):
        if isinstance(access, (Load, ir.Store)):
            for index, size in zip(access.indices, access.buffer.shape, strict=True):
                for source in sources(index):
                    limits[source].append(size)
    bounding = {source for loop in loops for source in sources(loop.start, loop.stop)}
    both_ends = {source for loop in loops for source in sources(loop.start) & sources(loop.stop)}
    return {
        value: Steering(
            tuple(filter(is_fixed, limits[value])),
            value in bounding,
            value in both_ends,
        )
        for value in inputs
        if (limits[value] or value in bounding) and value.dtype.kind != "bool"
    }


def _split_factors(function: Function) -> Iterator[tuple[str, int]]:
    """The name of each size with the stride and the span of every loop that walks along it."""
    extents = {loop.var: loop.stop for loop in find(For, function.body)}
    unravelled = {part: unravel.index for unravel in find(ir.Unravel, function.body) for part in unravel.parts}

    def strides(expr: Expr, scale: int) -> Iterator[int]:
        match expr:
            case ir.Binary("mul", ir.Const(factor), inner) | ir.Binary("mul", inner, ir.Const(factor)):
                yield from strides(inner, scale * abs(int(factor)))
            case Var():
                yield scale
                if isinstance(extent := extents.get(expr), ir.Const):
                    yield scale * int(extent.value)
                if expr in unravelled:
                    yield from strides(unravelled[expr], scale)
            case _:
                for operand in operands(expr):
                    yield from strides(operand, scale)

    for block in find(ir.Block, function.body):
        for axis in block.axes:
            for size in variables(axis.start, axis.stop):
                yield from ((size.name, factor) for factor in strides(axis.binding, 1))
