"""Statements to instructions. In a vectorized loop, control flow that differs between lanes becomes masks."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

from kscript.ir.build import conjuncts
from kscript.ir.containers import ACCESSES
from kscript.ir.dtypes import BOOL, DTYPES, INT64, DType
from kscript.ir.intrinsics import MATH
from kscript.ir.nodes import (
    Allocate,
    Assert,
    Body,
    Call,
    Expr,
    For,
    If,
    Jump,
    Let,
    Load,
    LoopKind,
    Prefetch,
    Reduce,
    Stmt,
    Store,
    While,
)
from kscript.ir.traverse import all_expressions, jumps, statements, written_buffers
from kscript_llvm import containers, reductions
from kscript_llvm.abi import ALIGNMENT, Fault
from kscript_llvm.builder import Loop
from kscript_llvm.expressions import ExpressionEmitter
from kscript_llvm.indices import Index, counter_index, literal_index
from kscript_llvm.memory import Mask
from kscript_llvm.values import ELEMENT, Value, constant, vector_type


@dataclass(frozen=True, slots=True)
class LaneLoop:
    """Stack slots with the lanes that have not left a loop, and those that have not left its current iteration.

    They hold integers of `dtype`, as wide as the loop's data, whose signs a blend can use as they are.
    """

    in_loop: str
    in_iteration: str
    dtype: DType


def _is_costly(body: Body) -> bool:
    return any(isinstance(expr, Call) and expr.name in MATH for expr in all_expressions(body)) or any(
        isinstance(stmt, While) or (isinstance(stmt, For) and stmt.kind is not LoopKind.UNROLLED)
        for stmt in statements(body)
    )


class StatementEmitter(ExpressionEmitter):
    """A back end says what memory, threads and failure mean on its machine."""

    loop: Loop | LaneLoop | None = None  # the innermost one, which jumps refer to

    @abstractmethod
    def allocate(self, allocation: Allocate) -> None:
        """Provide the buffer's storage and emit the body."""

    @abstractmethod
    def spread(self, loop: For) -> None:
        """Emit a loop whose iterations belong to different threads."""

    def _sharing_values(self, body: Body) -> set[int]:
        """The stores that may use what those just before them worked out, since none changes what another reads."""
        followers: set[int] = set()
        for _, pairs in groupby(enumerate(body), lambda pair: isinstance(pair[1], Store)):
            stores = {number: stmt for number, stmt in pairs if isinstance(stmt, Store)}
            if len(stores) > 1:
                used = list(all_expressions(tuple(stores.values())))
                read = {self.storages[expr.buffer].group for expr in used if isinstance(expr, Load)}
                is_plain = not any(isinstance(expr, Call) and expr.name in ACCESSES for expr in used)
                if is_plain and read.isdisjoint(self.storages[stmt.buffer].group for stmt in stores.values()):
                    followers.update(list(stores)[1:])
        return followers

    def body(self, body: Body) -> None:
        outer, followers = self.mask, self._sharing_values(body)
        for number, stmt in enumerate(body):
            if number not in followers:
                self.known = {}
            self.statement(stmt)
            if isinstance(stmt, Jump):
                break
            if isinstance(self.loop, LaneLoop) and isinstance(stmt, If) and jumps((stmt,)):
                self.mask = self.narrowed(self._load_lanes(self.loop, self.loop.in_iteration))
        self.mask = outer

    def statement(self, stmt: Stmt) -> None:
        match stmt:
            case Store(buffer, (index,), value):
                cells = self.value(value)
                self.memory.store(self.storages[buffer], self.index(index), cells, self.mask, stmt.streaming)
            case Reduce() if shifted := self.shifted_runs(stmt.cells[0].indices[0]):
                self.unless_negative(shifted, lambda: reductions.reduce(self, stmt))
            case Reduce():
                reductions.reduce(self, stmt)
            case For():
                self._for(stmt)
            case Let(var, value):
                self.variables[var] = self.evaluate(value)
            case If():
                self._if(stmt)
            case Allocate():
                self.allocate(stmt)
            case Assert():
                fault = None if stmt.failure == "decline" else Fault(stmt.failure, stmt.message, stmt.span)
                failed = self.ops.negate(self.value(stmt.condition))
                self.check(failed, fault, lambda: [self.value(value) for value in stmt.values])
            case While():
                self._while(stmt)
            case Jump():
                self.jump(stmt)
            case Prefetch():
                self._prefetch(stmt)
            case _:
                raise TypeError(f"this {type(stmt).__name__} has not been lowered")

    def _prefetch(self, stmt: Prefetch) -> None:
        index, storage = self.index(stmt.indices[0]), self.storages[stmt.buffer]
        per_line = self.target.line_bytes // storage.dtype.bytes
        lanes: Sequence[int] = range(index.lanes)
        if index.offsets and not index.spread:
            lanes = list({index.offsets[lane] // per_line: lane for lane in reversed(lanes)}.values())
        for lane in lanes:
            address = self.memory.address(storage, self.indices.lane(index, lane))
            read, keep, data = ("i32", "0"), ("i32", "3"), ("i32", "1")
            self.function.do(self.ops.intrinsic("prefetch.p0", "void", ("ptr", address), read, keep, data))

    # Conditions

    def _if(self, stmt: If) -> None:
        if containers.append_without_branch(self, stmt):
            return
        if not stmt.otherwise:
            # Apart, the terms that are the same for all lanes can branch.
            self._guarded(conjuncts(stmt.condition) if self.lanes > 1 else [stmt.condition], stmt.then)
            return
        condition = self.value(stmt.condition)
        if condition.known is not None:
            self.body(stmt.then if condition.known else stmt.otherwise)
        elif condition.lanes == 1:
            self.function.choose(condition.ref, lambda: self.body(stmt.then), lambda: self.body(stmt.otherwise))
        else:
            self._masked(self.narrowed(condition), [], stmt.then)
            self._masked(self.narrowed(self.ops.negate(condition)), [], stmt.otherwise)

    def _guarded(self, terms: Sequence[Expr], body: Body) -> None:
        if not terms:
            self.body(body)
            return
        condition = self.value(terms[0])
        if condition.known is not None:
            if condition.known:
                self._guarded(terms[1:], body)
        elif condition.lanes == 1:
            with self.function.when(condition.ref):
                self._guarded(terms[1:], body)
        else:
            self._masked(self.narrowed(condition), terms[1:], body)

    def _masked(self, mask: Mask, terms: Sequence[Expr], body: Body) -> None:
        if terms or not _is_costly(body):
            with self.under(mask):
                self._guarded(terms, body)
        else:
            with self.function.when(self.ops.any(mask.lanes).ref), self.under(Mask(mask.lanes, nonempty=True)):
                self.body(body)

    # Loops

    @contextmanager
    def inside(self, loop: Loop | LaneLoop) -> Iterator[None]:
        """The body of a loop, which sees what its earlier iterations wrote."""
        outer, self.loop = self.loop, loop
        self.memory.forget()
        yield
        self.loop = outer

    def count(self, loop: For, start: Index, stop: Index) -> None:
        """Run the iterations from `start` to `stop` in order."""
        with self.function.count(self.indices.value(start).ref, self.indices.value(stop).ref) as run, self.inside(run):
            self.variables[loop.var] = counter_index(run.counter, start.bound)
            self.body(loop.body)

    def _for(self, loop: For) -> None:
        if loop.kind in (LoopKind.PARALLEL, LoopKind.THREAD):
            self.spread(loop)
            return
        start, stop = self.index(loop.start), self.index(loop.stop)
        is_literal = start.is_literal and stop.is_literal and start.lanes == stop.lanes == 1
        extent = stop.constant - start.constant
        if loop.kind is LoopKind.VECTORIZED and extent > 1:
            self._vectorized(loop, extent)
        elif is_literal and (loop.kind is LoopKind.UNROLLED or extent <= 1) and not jumps(loop.body):
            for iteration in range(start.constant, stop.constant):
                self.variables[loop.var] = literal_index(iteration)
                self.body(loop.body)
        elif self.lanes > 1 and (start.lanes > 1 or stop.lanes > 1 or jumps(loop.body)):
            self._count_by_lanes(loop, start, stop)
        else:
            self.count(loop, start, stop)

    def _while(self, loop: While) -> None:
        def goes_on() -> Value:
            self.known = {}
            return self.value(loop.condition)

        if self.lanes > 1:
            self._repeat_by_lanes(goes_on, loop)
            return
        with self.function.loop() as run, self.inside(run):
            self.function.jump_unless(goes_on().ref, run.done)
            self.body(loop.body)

    def jump(self, jump: Jump) -> None:
        assert self.loop is not None
        if isinstance(self.loop, Loop):
            self.function.jump(self.loop.done if jump.kind == "break" else self.loop.next)
            return
        stays = self.ops.negate(self.mask.lanes)
        for slot in [self.loop.in_iteration] + [self.loop.in_loop] * (jump.kind == "break"):
            self._store_lanes(self.loop, slot, self.ops.both(self._load_lanes(self.loop, slot), stays))

    # Loops in vector code

    def _vectorized(self, loop: For, lanes: int) -> None:
        outer, self.lanes = self.loop, lanes
        self.variables[loop.var] = literal_index(*range(lanes))
        self.loop = self._lane_loop(loop.body) if jumps(loop.body) else None
        self.body(loop.body)
        self.loop, self.lanes = outer, 1

    def _count_by_lanes(self, loop: For, start: Index, stop: Index) -> None:
        steps = self.function.alloca("i64")
        self.function.store("i64", "0", steps)

        def goes_on() -> Value:
            taken = Value(INT64, self.function.load("i64", steps))
            self.function.store("i64", self.ops.op("add", taken, 1).ref, steps)
            counter = self.variables[loop.var] = self.indices.add(start, counter_index(taken.ref))
            return self.indices.compare("lt", counter, stop)

        self._repeat_by_lanes(goes_on, loop)

    def _repeat_by_lanes(self, goes_on: Callable[[], Value], loop: For | While) -> None:
        """Run the body for the lanes that go on, until there are none."""
        slots = self._lane_loop(loop.body)
        with self.function.loop() as run, self.inside(slots), self.under(Mask(self._load_lanes(slots, slots.in_loop))):
            running = self.ops.broadcast(self.narrowed(goes_on()).lanes, self.lanes)
            self._store_lanes(slots, slots.in_loop, running)
            self._store_lanes(slots, slots.in_iteration, running)
            running = self._load_lanes(slots, slots.in_loop)
            self.function.jump_unless(self.ops.any(running).ref, run.done)
            self.mask = Mask(running, nonempty=True)
            for buffer, storage in self.storages.items():
                if storage.last_user is loop:  # A lane that has left may go on changing what it will never read.
                    self.storages[buffer] = replace(storage, lanes_in_use=self.mask)
            self.body(loop.body)

    def _lane_loop(self, body: Body) -> LaneLoop:
        widest = max((buffer.dtype.bits for buffer in written_buffers(body)), default=32)
        dtype = BOOL if self.target.has_cheap_masks else DTYPES[f"int{widest}"]
        slots = [self.function.alloca(vector_type(ELEMENT[dtype], self.lanes), ALIGNMENT) for _ in range(2)]
        loop = LaneLoop(slots[0], slots[1], dtype)
        for slot in slots:
            self._store_lanes(loop, slot, self.mask.lanes)
        return loop

    def _load_lanes(self, loop: LaneLoop, slot: str) -> Value:
        type = vector_type(ELEMENT[loop.dtype], self.lanes)
        held = Value(loop.dtype, self.function.value(f"load {type}, ptr {slot}, align {ALIGNMENT}"), self.lanes)
        return held if loop.dtype is BOOL else self.ops.test("icmp slt", held, 0)

    def _store_lanes(self, loop: LaneLoop, slot: str, lanes: Value) -> None:
        if loop.dtype is not BOOL:
            lanes = self.ops.select(lanes, constant(-1, loop.dtype), constant(0, loop.dtype))
        self.function.do(f"store {self.ops.broadcast(lanes, self.lanes).typed}, ptr {slot}, align {ALIGNMENT}")
