"""Runs a kernel's IR on numpy, to learn whether arguments are valid and how exactly each result is determined.

The iterations of a loop that do not depend on each other run at once, as the lanes of an array.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kscript.analysis.inits import hoist_inits
from kscript.arith.convert import to_expr, to_poly
from kscript.ir import nodes as ir
from kscript.ir.build import ONE
from kscript.ir.containers import ACCESSES
from kscript.ir.nodes import Body, Buffer, Expr, For, Function, Load, Stmt, Var
from kscript.ir.reducers import REDUCERS, updated_cells
from kscript.ir.traverse import (
    all_expressions,
    bound_inside,
    expressions,
    find,
    jumps,
    operands,
    reads_memory,
    statements,
    subexpressions,
    substitution,
    variables,
    written_buffers,
)
from kscript.lower.unblock import unblock
from kscript.testing import bounded
from kscript.testing.bounded import Array, Bounded, Freedom
from kscript.testing.containers import Contents, columns_for
from kscript.testing.memory import Memory

_CONTINUE, _BREAK = 1, 2
_FIRST_CELL = np.zeros(1, np.int64)
_MAX_LANES = 1 << 18
# What running a statement costs here, at least and for each of its nodes, in iterations of it in Python.
_STEP_WORK, _NODE_WORK = 24, 3


class Invalid(Exception):
    """The kernel refuses these arguments. `size` is the extent that an index left, if that depends on sizes alone."""

    def __init__(self, message: str, size: Expr | None = None, excess: int = 0) -> None:
        super().__init__(message)
        self.size, self.excess = size, excess


class TooLong(Exception):
    """The evaluation used up its allowance of work. If it is `endless`, a while loop was running."""

    endless = False


class ReadsUnwritten(Exception):
    """The kernel reads a cell of a temporary that nothing wrote."""


@dataclass(frozen=True, slots=True)
class Lanes:
    """Each array holds one entry per lane, or one for all. A buffer's entry picks the lane's own copy of it."""

    count: int
    values: Mapping[Var | Buffer, Array]

    def take(self, chosen: Array) -> "Lanes":
        return Lanes(len(chosen), {key: a if len(a) == 1 else a[chosen] for key, a in self.values.items()})

    def bind(self, key: Var | Buffer, value: Array) -> "Lanes":
        return Lanes(self.count, {**self.values, key: value})

    def spread(self, value: Array) -> Array:
        return value if len(value) == self.count else value.repeat(self.count)


def _tells_iteration(indices: Sequence[Expr], loop: For) -> bool:
    """Whether all are one index, such as `2 * i - 1`, that is another in each iteration."""
    first, *others = map(to_poly, indices)
    step = to_poly(substitution({loop.var: ir.Binary("add", loop.var, ONE)})(indices[0])) - first
    moves = isinstance(constant := to_expr(step), ir.Const) and constant.value != 0
    is_outer = not reads_memory(indices[0]) and variables(indices[0]).isdisjoint(bound_inside(loop.body))
    return moves and is_outer and all(other == first for other in others)


def _is_independent(loop: For) -> bool:
    """Whether each written buffer is private, or indexed by the loop on one axis, or only reduced into."""
    inside = list(statements(loop.body))
    loads = [expr for expr in all_expressions(loop.body) if isinstance(expr, Load)]
    private = {stmt.buffer for stmt in inside if isinstance(stmt, ir.Allocate)}
    for buffer in set(written_buffers(loop.body)) - private:
        stores = [stmt for stmt in inside if isinstance(stmt, ir.Store) and stmt.buffer is buffer]
        accesses: list[Load | ir.Store] = [*stores, *(load for load in loads if load.buffer is buffer)]
        if any(_tells_iteration([access.indices[n] for access in accesses], loop) for n in range(len(buffer.shape))):
            continue
        updates = [stmt for stmt in inside if isinstance(stmt, ir.Reduce) and stmt.cells[0].buffer is buffer]
        only_updated = {update.cells[0] for update in updates} == set(accesses)
        if not (only_updated and len({u.reducer for u in updates}) == 1 and REDUCERS[updates[0].reducer].op):
            return False
    return not jumps(loop.body, ("break",))


class Program:
    """A kernel made ready for evaluation. `columns` stand for each list and dict, also among the `written`."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.body = unblock(hoist_inits(function).body)
        self.independent = {loop for loop in find(For, self.body) if _is_independent(loop)}
        self.columns = {handle: columns_for(handle) for handle in function.arguments if handle.container}
        self.written = set(self.arrays(written_buffers(self.body)))
        self.step_work = {
            stmt: max(_STEP_WORK, _NODE_WORK * len(list(subexpressions(*expressions(stmt)))))
            for stmt in statements(self.body)
        }

    def arrays(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        """With the columns of each container in its place."""
        return [array for buffer in buffers for array in self.columns.get(buffer, (buffer,))]


class Evaluation:
    """One run. Afterwards `memory` holds every buffer, and `work` counts the statements that ran."""

    def __init__(self, program: Program, freedom: Freedom, allowance: float = np.inf) -> None:
        self.program, self.freedom, self.allowance = program, freedom, allowance
        self.memory: dict[Buffer, Memory] = {}
        self._containers: dict[Buffer, Contents] = {}
        self.work = 0
        self.counted_from_end = False
        self.is_undecided = False
        self._in_reductions = replace(freedom, rearranged=True)

    def values(self, exprs: Iterable[Expr], scalars: Mapping[Var, Array]) -> list[Array]:
        """Expressions of sizes and scalars, for each of which `scalars` holds one candidate or many."""
        lanes = Lanes(max(map(len, scalars.values()), default=1), dict(scalars.items()))
        with np.errstate(all="ignore"):
            return [lanes.spread(self._value(expr, lanes, self.freedom).value) for expr in exprs]

    def run(self, scalars: Mapping[Var, Array], arrays: Mapping[Buffer, Array]) -> None:
        function = self.program.function
        lanes = Lanes(1, dict(scalars.items()))
        self.memory = {buffer: Memory(buffer.dtype, array.shape, array) for buffer, array in arrays.items()}
        self._containers = {handle: Contents(columns, arrays) for handle, columns in self.program.columns.items()}
        with np.errstate(all="ignore"):
            for buffer in (*function.temporaries, *(result.buffer for result in function.results), *self._containers):
                self._allocate(buffer, lanes, ())
            self._run(self.program.body, lanes)
        for contents in self._containers.values():
            self.memory |= contents.memories()
        if self.is_undecided:
            for buffer in self.program.written.intersection(self.program.arrays(function.arguments)):
                self.memory[buffer].forget()

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > self.allowance:
            raise TooLong

    def _allocate(self, buffer: Buffer, lanes: Lanes, copies: tuple[int, ...]) -> None:
        shape = (*copies, *(int(self._decided(size, lanes).max()) for size in buffer.shape))
        if min(shape, default=0) < 0:
            raise Invalid(f"{buffer.name} would have the shape {shape}")
        if np.prod(shape, dtype=float) > 8 * self.allowance:
            raise TooLong
        self.memory[buffer] = Memory(buffer.dtype, shape)

    def _decided(self, expr: Expr, lanes: Lanes) -> Array:
        """A value that steers the run. If rounding could change it, no result is determined."""
        result = self._value(expr, lanes, self.freedom)
        if result.error is not None and result.error.any():
            self.is_undecided = True
        return result.value

    def _cells(self, buffer: Buffer, indices: tuple[Expr, ...], lanes: Lanes) -> Array:
        cells = lanes.values.get(buffer, _FIRST_CELL)
        shape = self.memory[buffer].shape[buffer in lanes.values :]
        for axis, (expr, extent) in enumerate(zip(indices, shape, strict=True)):
            index = self._decided(expr, lanes)
            if (highest := int(index.view(np.uint64).max())) >= extent:
                worst = int(index.min()) if index.min() < 0 else highest
                message = f"index {worst} is out of range for axis {axis} of {buffer.name}, of size {extent}"
                raise Invalid(message, buffer.shape[axis], max(worst + 1 - extent, -worst))
            cells = cells * extent + index
        return cells

    def _readable(self, cell: Load, lanes: Lanes) -> Array:
        memory, cells = self.memory[cell.buffer], self._cells(cell.buffer, cell.indices, lanes)
        if memory.starts_unwritten and not memory.written[cells].all():
            index = np.unravel_index(cells[np.argmin(memory.written[cells])], memory.shape)
            place = ", ".join(map(str, index[cell.buffer in lanes.values :]))
            raise ReadsUnwritten(f"{cell.buffer.name}[{place or '()'}] is read before anything has written it")
        return cells

    def _value(self, expr: Expr, lanes: Lanes, freedom: Freedom) -> Bounded:
        match expr:
            case Var():
                return Bounded(lanes.values[expr])
            case ir.Const():
                return Bounded(np.array([expr.value], expr.dtype.numpy))
            case Load():
                return self.memory[expr.buffer].load(self._readable(expr, lanes))
            case ir.Select():
                return self._select(expr, lanes, freedom)
            case ir.Call(name, (Load(handle), *_)) if name in ACCESSES:
                return self._access(expr, handle, lanes, freedom)
            case ir.Checked():
                index, size = self._decided(expr.value, lanes), self._decided(expr.size, lanes)
                wrapped = np.where(expr.from_end & (index < 0), index + size, index)
                if ((wrapped < 0) | (wrapped >= size)).any():
                    raise Invalid(f"an index for {expr.label} is out of range")
                self.counted_from_end |= bool((index < 0).any())
                return Bounded(wrapped)
        args = [self._value(operand, lanes, freedom) for operand in operands(expr)]
        match expr:
            case ir.Binary():
                return bounded.binary(expr.op, args[0], args[1], expr.dtype, freedom)
            case ir.Compare():
                return bounded.compare(expr.op, args[0], args[1])
            case ir.Unary():
                return bounded.unary(expr.op, args[0])
            case ir.Cast():
                return bounded.cast(args[0], expr.value.dtype, expr.dtype, freedom)
        return bounded.call(expr.name, args, expr.dtype, freedom)

    def _access(self, call: ir.Call, handle: Buffer, lanes: Lanes, freedom: Freedom) -> Bounded:
        """Only a loop that changes no container runs in lanes, which here take turns."""
        operation, places = getattr(self._containers[handle], call.name), list(call.args[1:])
        given = [self._value(places.pop(), lanes, freedom)] if ACCESSES[call.name].takes_value else []
        arguments: list[list[object]] = [lanes.spread(self._decided(place, lanes)).tolist() for place in places]
        for each in given:
            values, errors = lanes.spread(each.value), lanes.spread(each.spread)
            arguments.append([Bounded(values[[n]], errors[[n]] if errors[n] else None) for n in range(lanes.count)])
        value, error = np.zeros(lanes.count, call.dtype.numpy), np.zeros(lanes.count)
        for n in range(lanes.count):
            try:
                result = operation(*(argument[n] for argument in arguments))
            except LookupError as missing:
                raise Invalid(f"an index or a key is not in {handle.name}") from missing
            if isinstance(result, Bounded):
                value[n], error[n] = result.value[0], result.spread[0]
            elif result is not None:
                value[n] = result
        return Bounded(value, error if error.any() else None)

    def _select(self, expr: ir.Select, lanes: Lanes, freedom: Freedom) -> Bounded:
        condition = self._value(expr.condition, lanes, freedom)
        value, error = np.empty(lanes.count, expr.dtype.numpy), np.zeros(lanes.count)
        for side, picked in ((expr.then, condition.value), (expr.otherwise, ~condition.value)):
            if len(chosen := np.flatnonzero(lanes.spread(picked))):
                result = self._value(side, lanes.take(chosen), freedom)
                value[chosen], error[chosen] = result.value, result.spread
        error += condition.spread
        return Bounded(value, error if error.any() else None)

    def _run(self, body: Body, lanes: Lanes) -> Array | None:
        """Returns how each lane left `body`, unless all ran to its end."""
        for n, stmt in enumerate(body):
            self._spend(max(lanes.count, self.program.step_work[stmt]))
            if (exits := self._statement(stmt, lanes)) is not None:
                self._run_some(body[n + 1 :], lanes, np.flatnonzero(exits == 0), exits)
                return exits
        return None

    def _run_some(self, body: Body, lanes: Lanes, chosen: Array, exits: Array) -> None:
        if body and len(chosen) and (taken := self._run(body, lanes.take(chosen))) is not None:
            exits[chosen] = taken

    def _statement(self, stmt: Stmt, lanes: Lanes) -> Array | None:
        exits = np.zeros(lanes.count, np.int8)
        match stmt:
            case ir.Store():
                value = self._value(stmt.value, lanes, self.freedom)
                self.memory[stmt.buffer].store(lanes.spread(self._cells(stmt.buffer, stmt.indices, lanes)), value)
            case ir.Reduce():
                self._reduce(stmt, lanes)
            case For():
                self._for(stmt, lanes)
            case ir.While():
                self._while(stmt, lanes)
            case ir.If():
                holds = lanes.spread(self._decided(stmt.condition, lanes))
                self._run_some(stmt.then, lanes, np.flatnonzero(holds), exits)
                self._run_some(stmt.otherwise, lanes, np.flatnonzero(~holds), exits)
            case ir.Allocate():
                self._allocate(stmt.buffer, lanes, (lanes.count,))
                return self._run(stmt.body, lanes.bind(stmt.buffer, np.arange(lanes.count)))
            case ir.Jump():
                exits[:] = _BREAK if stmt.kind == "break" else _CONTINUE
            case ir.Assert() if not self._decided(stmt.condition, lanes).all():
                raise Invalid(f"an assert fails: {stmt.message}")
        return exits if exits.any() else None

    def _reduce(self, update: ir.Reduce, lanes: Lanes) -> None:
        cells = [lanes.spread(self._readable(cell, lanes)) for cell in update.cells]
        if op := REDUCERS[update.reducer].op:
            freedom = self._in_reductions if op in ("add", "mul") and update.cells[0].dtype.is_float else self.freedom
            value = self._value(update.values[0], lanes, freedom)
            self.memory[update.cells[0].buffer].reduce(op, cells[0], value, self.freedom)
            return
        values = [self._value(expr, lanes, self.freedom) for expr in updated_cells(update, update.cells)]
        for cell, at, value in zip(update.cells, cells, values, strict=True):
            self.memory[cell.buffer].store(at, value)

    def _for(self, loop: For, lanes: Lanes) -> None:
        start, stop = (lanes.spread(self._decided(bound, lanes)) for bound in (loop.start, loop.stop))
        extents = np.maximum(stop.astype(float) - start, 0)
        if self.work + (total := extents.sum()) > self.allowance and not jumps(loop.body, ("break",)):
            raise TooLong
        if loop in self.program.independent:
            ends = np.cumsum(extents).astype(np.int64)
            for first in range(0, int(total), _MAX_LANES):
                positions = np.arange(first, min(first + _MAX_LANES, int(total)))
                parents = np.searchsorted(ends, positions, side="right")
                self._run(loop.body, lanes.take(parents).bind(loop.var, (stop - ends)[parents] + positions))
            return
        active, step = np.flatnonzero(extents), 0
        while len(active):
            self._spend(1)
            exits = self._run(loop.body, lanes.take(active).bind(loop.var, start[active] + step))
            step += 1
            active = active if exits is None else active[exits != _BREAK]
            active = active[extents[active] > step]

    def _while(self, loop: ir.While, lanes: Lanes) -> None:
        try:
            while len(active := np.flatnonzero(lanes.spread(self._decided(loop.condition, lanes)))):
                self._spend(_STEP_WORK)
                lanes = lanes.take(active)
                if (exits := self._run(loop.body, lanes)) is not None:
                    if (exits == _BREAK).all():
                        return
                    lanes = lanes.take(np.flatnonzero(exits != _BREAK))
        except TooLong as error:
            error.endless = True
            raise
