"""The state of one pass over a kernel: the statements built so far, and what each name stands for."""

import ast
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from kscript.errors import KernelError, Span
from kscript.ir import promotion
from kscript.ir.build import TRUE, any_of, negate
from kscript.ir.dtypes import DType
from kscript.ir.equality import equal
from kscript.ir.limits import MAX_EXPRESSION_DEPTH, MAX_NODES
from kscript.ir.names import Names
from kscript.ir.nodes import (
    Assert,
    Axis,
    Block,
    Body,
    Buffer,
    Checked,
    Const,
    Expr,
    Jump,
    Load,
    Param,
    Stmt,
    Store,
    Var,
)
from kscript.ir.promotion import Value
from kscript.ir.traverse import expressions, is_fixed, map_operands, operands, written_buffers
from kscript.script.parser.elements import Elements
from kscript.script.parser.flow import (
    Binding,
    Definition,
    Holder,
    Merge,
    Plan,
    Scope,
    known_values,
    scalar_buffer,
    unassigned,
)
from kscript.script.parser.knowledge import Knowledge
from kscript.script.parser.values import Array, Cell, Computed, Container
from kscript.script.source import Source

Node: TypeAlias = ast.expr | ast.stmt | ast.arg
Region: TypeAlias = tuple[Buffer, tuple[tuple[Expr, Expr], ...], Span]

_MAX_SUBSTITUTED_NODES = 200  # a larger expression is stored, so that chains of locals cannot grow exponentially


@dataclass(slots=True, eq=False)
class OpenLoop:
    """`leave` is what `break` becomes. `marked` names the function that made the loop one that cannot be left."""

    leave: Jump
    marked: str = ""
    breaks: list[Scope] = field(default_factory=list)
    continues: list[Scope] = field(default_factory=list)
    stores: list[Buffer] = field(default_factory=list)
    stages: int = 1
    intrinsic: str = ""


@dataclass(slots=True, eq=False)
class OpenBlock:
    """`body` is the list that the block's own statements go to."""

    body: list[Stmt]
    axes: list[Axis] = field(default_factory=list)
    guard: list[Expr] = field(default_factory=list)
    init: Body | None = None
    reads: list[Region] | None = None
    writes: list[Region] | None = None
    atomic: Span | None = None


@dataclass(frozen=True, slots=True)
class Copy:
    """An assignment to `name` that fills `target`. In Python the name would share memory with the `sources`."""

    name: str
    target: Buffer
    sources: list[Buffer]
    span: Span


@dataclass(frozen=True, slots=True)
class Moment:
    """The copies of one statement, with the other names that are `live` after it, and those of the `outer` frames."""

    copies: list[Copy]
    live: list[Binding]
    outer: list[Binding]
    iterated: set[Buffer]


@dataclass(slots=True)
class Frame:
    """One function being translated: the kernel, or something that it calls by way of the calls in `path`.

    `exits` has the bindings and the outline of the result at each `return` so far, which became the jump `leave`.
    """

    source: Source
    sizes: dict[str, Expr]
    path: tuple[ast.Call, ...] = ()
    local_names: frozenset[str] = frozenset()
    scope: Scope = field(default_factory=dict)
    declared: dict[str, tuple[DType, bool]] = field(default_factory=dict)
    enclosing: list[OpenLoop | OpenBlock] = field(default_factory=list)
    exits: list[tuple[Scope, object, Span]] = field(default_factory=list)
    leave: Jump = field(default_factory=lambda: Jump("break"))
    copies: list[Copy] = field(default_factory=list)  # of the statement being translated
    init_locals: set[str] = field(default_factory=set)
    reachable: bool = True
    in_signature: bool = False


@dataclass(frozen=True, slots=True)
class Measure:
    """An expression's size when written out, its depth, and whether it reads memory."""

    nodes: int
    depth: int
    loads: bool


_LEAF = Measure(1, 1, False)


class Context:
    """`eager` holds what an earlier pass found cannot wait: calls whose arguments must be evaluated before the
    helper's body, and assignments whose array must be copied.
    """

    def __init__(self, source: Source, plan: Plan, eager: set[Hashable], elements: Elements) -> None:
        self.frames = [Frame(source, {})]
        self.plan = plan
        self.eager = eager
        self.elements = elements
        self.known = Knowledge()
        self.body: list[Stmt] = []
        self.depth = 0
        self.expression_depth = 0
        self.requires: list[Assert] = []
        self.parameters: set[Buffer] = set()
        self.parameter_names = Names()
        self.made: list[Buffer] = []  # the containers that the call provides
        self.temporaries: list[Buffer] = []
        self.scalars = {buffer for slot in plan.slots.values() for buffer in (slot.buffer, slot.assigned) if buffer}
        self.held: dict[Hashable, tuple[Array | Container, str]] = {}  # each holder's storage, and its type in words
        self.moments: list[Moment] = []
        self.written: set[Buffer] = set()  # in place, by the source
        self.iterated: set[Buffer] = set()  # what the enclosing for loops run over
        self.sizing: set[Buffer] = set()  # cells that a temporary's shape reads
        self.bounds: dict[Expr, tuple[Expr, Expr]] = {}  # of each loop variable and axis
        self.totals: dict[ast.BinOp, int] = {}  # the side of each addition on which its statement's target stands
        self.target_names: dict[ast.expr, tuple[str, ...]] = {}  # what each right-hand side is assigned to
        self.declarations: list[tuple[Block, list[Region] | None, list[Region] | None]] = []
        self.callees: dict[Hashable, list[Param]] = {}  # the annotated parameters at each call of a kernel
        self.merges_read: list[Merge] = []
        self.evaluated: dict[tuple[tuple[ast.Call, ...], ast.expr], object] = {}  # by the calls that lead to each
        self._assigned_once: set[Buffer] = set()
        self._narrower: dict[Expr, frozenset[DType]] = {}
        self._measures: dict[Expr, Measure] = {}
        self._work = 0

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def unconditional(self) -> bool:
        """Whether the next statement runs exactly once in every call."""
        return self.depth == 0 and not any(frame.exits for frame in self.frames)

    def span(self, node: Node) -> Span:
        return self.frames[-1].source.span(node)

    def key(self, node: Node, part: Hashable = None) -> Hashable:
        return self.frames[-1].path, node, part

    def error(self, message: str, node: Node, hint: str = "") -> KernelError:
        return KernelError(message, self.span(node), hint=hint)

    def locate(self, error: KernelError, node: Node) -> None:
        """Point an error at `node`, unless it points somewhere already."""
        error.spans = error.spans or (self.span(node),)

    def spend(self, nodes: int) -> None:
        self._work += nodes
        if self._work > MAX_NODES:
            raise KernelError(
                f"this kernel has more than {MAX_NODES:,} nodes once its helpers are written out",
                hint="Use loops in place of repeated statements, or split it into several kernels.",
            )

    def measure(self, expr: Expr) -> Measure:
        if isinstance(expr, (Var, Const)):
            return _LEAF
        if (known := self._measures.get(expr)) is None:
            nodes, depth, loads = 1, 0, isinstance(expr, Load)
            for operand in operands(expr):
                part = self.measure(operand)
                nodes, depth, loads = nodes + part.nodes, max(depth, part.depth), loads or part.loads
            if depth >= MAX_EXPRESSION_DEPTH:
                raise too_deep()
            known = self._measures[expr] = Measure(nodes, depth + 1, loads)
        return known

    def reads_memory(self, *exprs: Expr) -> bool:
        return any(self.measure(expr).loads for expr in exprs)

    def emit(self, stmt: Stmt) -> None:
        self.spend(1 + sum([self.measure(expr).nodes for expr in expressions(stmt)]))
        self.body.append(stmt)

    def require(self, check: Assert) -> None:
        """Checks on sizes and scalars that every call reaches run before anything is written."""
        if self.unconditional and not self.reads_memory(check.condition):
            self.requires.append(check)
        else:
            self.emit(check)

    def require_of_shapes(self, check: Assert) -> None:
        """Inside loops whose bounds are sizes, such a check can still run first, and leaves the loops schedulable."""
        loops = [outer for frame in self.frames for outer in frame.enclosing if isinstance(outer, OpenLoop)]
        may_skip = any(frame.exits for frame in self.frames) or any(loop.breaks or loop.continues for loop in loops)
        reached = None if may_skip or not is_fixed(check.condition) else self.known.reached_when(self.depth)
        if reached is not None:
            check = replace(check, condition=any_of([check.condition, *map(negate, reached)]))
        earlier = self.body[-8:] if reached is None else self.requires
        if not any(isinstance(stmt, Assert) and equal(stmt.condition, check.condition) for stmt in earlier):
            (self.emit if reached is None else self.requires.append)(check)

    @contextmanager
    def nested(self, levels: int = 1) -> Iterator[list[Stmt]]:
        """Collect the statements that are emitted meanwhile."""
        outer, self.body = self.body, []
        self.depth += levels
        try:
            yield self.body
        finally:
            self.body = outer
            self.depth -= levels

    def new_scalar(self, name: str, dtype: DType, assigned_once: bool = False) -> Buffer:
        buffer = scalar_buffer(name, dtype)
        self.scalars.add(buffer)
        self._assigned_once.update([buffer] * assigned_once)
        return buffer

    def check_writable(self, array: Array) -> None:
        self.written.add(array.buffer)
        if array.buffer in self.sizing:
            raise KernelError(f"{array.buffer.name} gives a temporary its size, so it cannot be written any more")
        if not array.writable:
            hint = f"Index {array.buffer.name} itself, or write into a .copy()."
            raise KernelError("numpy may give a copy or a view here, so it cannot be written", hint=hint)

    def writes_arrays(self, body: Sequence[Stmt]) -> bool:
        return not self.scalars.issuperset(written_buffers(body))

    def _is_settled(self, value: Value) -> bool:
        expr = value.expr
        if isinstance(expr, (Const, Var)):
            return True
        if isinstance(expr, Load):
            return expr.buffer in self._assigned_once
        measure = self.measure(expr)
        return not (expr.dtype.is_float or measure.loads or measure.nodes > _MAX_SUBSTITUTED_NODES)

    def settle_number(self, value: Value, name: str, span: Span | None = None) -> Value:
        """The value as it is now, in a form that later statements cannot change and that is cheap to repeat."""
        if self._is_settled(value):
            return value
        buffer = self.new_scalar(name, value.dtype, assigned_once=True)
        self.emit(Store(buffer, (), value.expr, span))
        return Value(Load(buffer, (), span), value.weak)

    def settle(self, thing: object, name: str, span: Span | None = None) -> object:
        if isinstance(thing, Value):
            return self.settle_number(thing, name, span)
        if isinstance(thing, tuple):
            return tuple(self.settle(part, name, span) for part in thing)
        if isinstance(thing, Cell):
            indices = tuple(self.settle_index(index, span) for index in thing.load.indices)
            return Cell(replace(thing.load, indices=indices))
        if isinstance(thing, Computed):
            from kscript.script.parser.arrays import stored

            return stored(self, thing.formula, name, thing.span)
        return thing

    def settle_index(self, index: Expr, span: Span | None) -> Expr:
        """The same check on a value that cannot change."""
        if not self.reads_memory(index):
            return index
        if isinstance(index, Checked):
            return replace(index, value=self.settle_number(Value(index.value), "index", span).expr)
        return map_operands(index, lambda part: self.settle_index(part, span))

    def in_order(self, steps: Sequence[Callable[[], object]]) -> list[object]:
        """Evaluate left to right: a helper that writes an array must not change what was read before it."""
        results, ends = [], []
        for step in steps:
            results.append(step())
            ends.append(len(self.body))
        last = len(self.body)
        for position in reversed(range(len(results))):
            end = ends[position]
            if end < last and self.writes_arrays(self.body[end:]):
                with self.nested() as saving:
                    results[position] = self.settle(results[position], "operand")
                self.body[end:end] = saving
        return results

    def holder(self, key: Hashable, name: str) -> Holder | None:
        return self.plan.holders.get(key) or (Holder(key, name) if key in self.eager else None)

    def define(self, name: str, node: Node, thing: object, substitute: bool = False) -> None:
        """Assign to a name. With `substitute`, reads repeat the expression whatever it is."""
        key, span = self.key(node, name), self.span(node)
        if isinstance(thing, Value) and name in self.frame.declared:
            thing = promotion.cast(thing, *self.frame.declared[name])
        slot, given = self.plan.slots.get(key), thing
        if holder := self.holder(key, name):
            from kscript.script.parser.rebinding import hold

            thing = hold(self, holder, node, thing)
        elif slot is None or not isinstance(thing, Value):
            thing = thing if substitute else self.settle(thing, name, span)
        elif thing.dtype is slot.buffer.dtype and not self._is_settled(thing):
            self.emit(Store(slot.buffer, (), thing.expr, span))
            thing = Value(Load(slot.buffer, (), span), thing.weak)
        else:
            thing = self.settle_number(thing, name, span)
            self.emit(Store(slot.buffer, (), promotion.coerce(thing, slot.buffer.dtype), span))
        if slot and slot.assigned:
            self.emit(Store(slot.assigned, (), TRUE, span))
        self.frame.scope[name] = Definition(key, thing, span, tuple(self.frame.enclosing), given)

    def _check_assigned(self, merge: Merge, span: Span) -> None:
        if (slot := self.plan.slots.get(merge.key)) and slot.assigned and merge.key in slot.unsure:
            if merge.name in self.frame.init_locals:
                raise unassigned(merge.name, span)
            self.emit(Assert(Load(slot.assigned, ()), f"{merge.name} has not been assigned", "unbound", span=span))

    def read(self, binding: Definition | Merge, node: Node) -> object:
        if isinstance(binding, Merge) and binding.read_at is None:
            binding.value = self._merged_value(binding, node)
            binding.read_at, binding.read_within = self.span(node), tuple(self.frame.enclosing)
            self.merges_read.append(binding)
        if isinstance(binding, Merge):
            self._check_assigned(binding, self.span(node))
        thing = binding.value
        if not isinstance(thing, Value) or not isinstance(thing.expr, Load) or thing.expr.indices:
            return thing
        load = Load(thing.expr.buffer, (), self.span(node))
        if isinstance(binding, Merge) and (slot := self.plan.slots.get(binding.key)) and slot.narrower:
            self._narrower[load] = slot.narrower
        return Value(load, thing.weak)

    def _merged_value(self, merge: Merge, node: Node) -> object:
        if slot := self.plan.slots.get(merge.key):
            return Value(Load(slot.buffer, ()), slot.weak)
        if holder := self.plan.holders.get(merge.key):
            from kscript.script.parser.rebinding import held

            if storage := held(self, holder, node):
                return storage
        known = known_values(merge)
        numbers = [value for value in known if isinstance(value, Value)]
        if not numbers:
            return known[0]
        dtype, weak = promotion.join(numbers)
        return Value(Load(self.new_scalar(merge.name, dtype), ()), weak)

    def compute(self, operation: Callable[..., Value], *args: Value) -> Value:
        """Apply an operation, unless Python would compute it in a type that depends on the path taken."""
        result = operation(*args)
        for position, arg in enumerate(args if self._narrower else ()):
            for dtype in self._narrower.get(arg.expr, ()):
                other = operation(*args[:position], Value(Var("", dtype)), *args[position + 1 :])
                if other.dtype is not result.dtype and isinstance(arg.expr, Load):
                    name = arg.expr.buffer.name
                    raise KernelError(
                        f"{name} is assigned both {dtype} and {arg.dtype} values, so Python would compute this "
                        f"as {other.dtype} at some times and as {result.dtype} at others",
                        hint=f"Give it one type where it is first assigned: `{name}: ks.{arg.dtype} = ...`.",
                    )
        return result


def too_deep() -> KernelError:
    return KernelError(
        f"this expression nests more than {MAX_EXPRESSION_DEPTH} deep", hint="Split it over several locals."
    )
