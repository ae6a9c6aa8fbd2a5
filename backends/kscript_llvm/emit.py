"""A lowered program as a CPU kernel with the calling convention in `abi`: its prologue, heap, tasks and failures."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from kscript.ir.dtypes import FLOAT64, INT64
from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import Allocate, Binary, Buffer, Expr, For, Jump, Var
from kscript.ir.program import ArrayArgument, ArrayResult, Program, on_stack
from kscript.ir.traverse import free_names, has_fixed_shape, written_buffers
from kscript.target import Target
from kscript_llvm import survey
from kscript_llvm.abi import ARGUMENT, CONTEXT, FAULT_VALUES, ArgumentField, ContextField, Fault, Module, Status
from kscript_llvm.builder import FunctionBuilder, Loop, ModuleBuilder
from kscript_llvm.indices import Index, as_index, counter_index
from kscript_llvm.memory import FULL, Storage
from kscript_llvm.statements import LaneLoop, StatementEmitter
from kscript_llvm.values import Value, constant

_SHARED_GROUP = 0  # of the arguments that may overlap
_MAX_BYTES = float(1 << 62)


def emit(program: Program, target: Target, symbol: str = "kernel") -> Module:
    with deep_recursion():
        unit = _Unit(program, target, symbol, survey.has_hot_scalar_loop(program.body), survey.streams(program.body))
        function = unit.module.function(symbol, "i32", ["ptr", "ptr"], attributes=unit.attributes)
        _CpuEmitter(unit, function).kernel()
    return Module(unit.module.text(), tuple(unit.faults), unit.for_optimizer)


@dataclass(slots=True)
class _Unit:
    """What the functions of one module share."""

    program: Program
    target: Target
    symbol: str
    for_optimizer: bool
    streams: bool
    module: ModuleBuilder = field(default_factory=ModuleBuilder)
    faults: dict[Fault, int] = field(default_factory=dict)
    groups: dict[Buffer, int] = field(default_factory=dict)
    tasks: int = 0

    @property
    def attributes(self) -> str:
        return f'"prefer-vector-width"="{8 * self.target.vector_bytes}"'

    def group(self, buffer: Buffer) -> int:
        return self.groups.setdefault(buffer, len(self.groups) + 1)


class _CpuEmitter(StatementEmitter):
    """Writes the kernel or one of its tasks. The last parameter of both is the context."""

    def __init__(self, unit: _Unit, function: FunctionBuilder) -> None:
        super().__init__(function, unit.target, unit.program.fastmath, unit.for_optimizer)
        self._unit = unit
        self._context = function.params[-1]
        self._stack: dict[Allocate, Storage] = {}
        self._heap_slots: list[str] = []  # each holds a live allocation or null
        self._live: list[tuple[str, Loop | LaneLoop | None]] = []  # each allocation's slot, and the loop around it
        self._report: list[str] = []  # slots for the status and the values of a failure

    def kernel(self) -> None:
        program = self._unit.program
        for number, argument in enumerate(program.arguments):
            self._bind(argument, self.function.element(ARGUMENT, self.function.params[0], number))
        self.body(program.checks)
        for number, result in enumerate(program.results):
            self._obtain(result, number)
        self.body(program.body)
        self._finish()

    def _bind(self, argument: ArrayArgument | Var, descriptor: str) -> None:
        function = self.function

        def read(part: ArgumentField) -> str:
            return function.load("ptr", function.element("ptr", descriptor, part.value))

        if isinstance(argument, Var):
            storage = Storage(read(ArgumentField.DATA), argument.dtype, _SHARED_GROUP)
            self.variables[argument] = self.memory.load(storage, Index(), FULL)
            return
        group = _SHARED_GROUP if argument.may_alias else self._unit.group(argument.buffer)
        self.storages[argument.buffer] = Storage(read(ArgumentField.DATA), argument.buffer.dtype, group)
        for part, names in ((ArgumentField.SHAPE, argument.shape), (ArgumentField.BYTE_STRIDES, argument.byte_strides)):
            numbers = read(part) if names else ""
            for axis, var in enumerate(names):
                self.variables[var] = counter_index(function.load("i64", function.element("i64", numbers, axis)))

    def _obtain(self, result: ArrayResult, number: int) -> None:
        function, self.known = self.function, {}
        shape = function.alloca(f"[{len(result.shape)} x i64]")
        for axis, extent in enumerate(result.shape):
            function.store("i64", self.value(extent).ref, function.element("i64", shape, axis))
        data = self._call(ContextField.NEW_RESULT, "ptr", f"ptr {self._context}", f"i64 {number}", f"ptr {shape}")
        self._require_memory(function.value(f"icmp eq ptr {data}, null"))
        self.storages[result.buffer] = Storage(data, result.buffer.dtype, self._unit.group(result.buffer))

    def _context_field(self, part: ContextField) -> str:
        return self.function.value(f"getelementptr {CONTEXT}, ptr {self._context}, i32 0, i32 {part:d}")

    def _call(self, callee: ContextField, returns: str, *typed_args: str) -> str:
        return self.function.call(returns, self.function.load("ptr", self._context_field(callee)), *typed_args)

    def _fence(self) -> None:
        """x86 orders streaming stores with no others, not even those that tell a thread that the work is done."""
        if self._unit.streams and self.target.is_x86:
            self.function.do(self.ops.intrinsic("x86.sse.sfence", "void"))

    # Leaving

    def fail(self, fault: Fault | None, values: Sequence[Value]) -> None:
        if fault is None and not self._live:
            self.function.ret(f"{Status.DECLINED:d}")
            return
        faults = self._unit.faults
        status = Status.DECLINED if fault is None else Status.FIRST_FAULT + faults.setdefault(fault, len(faults))
        self._leave(f"{status:d}", values)

    def _leave(self, status: str, values: Sequence[Value] = ()) -> None:
        self._report = self._report or [self.function.alloca("i64", initial="0") for _ in range(1 + FAULT_VALUES)]
        for slot, ref in zip(self._report, [status, *(value.ref for value in values)], strict=False):
            self.function.store("i64", ref, slot)
        self.function.jump("failed")

    def _require_memory(self, lacking: str) -> None:
        with self.function.when(lacking, likely=False):
            self._leave(f"{Status.OUT_OF_MEMORY:d}")

    def _finish(self) -> None:
        function = self.function
        self._fence()
        function.do(f"ret i32 {Status.OK:d}")
        function.label("failed")
        if not self._report:
            return
        self._fence()
        for slot in self._heap_slots:
            with function.when(function.value(f"icmp ne ptr {function.load('ptr', slot)}, null")):
                self._release(slot)
        status, *values = (function.load("i64", slot) for slot in self._report)
        claim = f"cmpxchg ptr {self._context_field(ContextField.FAULT)}, i64 0, i64 {status} monotonic monotonic"
        earlier = function.value(f"extractvalue {{i64, i1}} {function.value(claim)}, 0")
        with function.when(function.value(f"icmp ne i64 {earlier}, 0")):
            function.ret(function.value(f"trunc i64 {earlier} to i32"))
        record = self._context_field(ContextField.VALUES)
        for number, value in enumerate(values):
            function.store("i64", value, function.element("i64", record, number))
        function.ret(function.value(f"trunc i64 {status} to i32"))

    # Temporaries

    def allocate(self, allocation: Allocate) -> None:
        if on_stack(allocation):
            last_user = survey.last_user(allocation.buffer, allocation.body) if self.lanes > 1 else None
            storage = self._on_stack(allocation)
            self.storages[allocation.buffer] = replace(storage, lanes_in_use=self.mask, last_user=last_user)
            self.body(allocation.body)
        else:
            with self._on_heap(allocation):
                self.body(allocation.body)

    def _on_stack(self, allocation: Allocate) -> Storage:
        buffer = allocation.buffer
        if allocation not in self._stack:
            size, lanes = self.index(buffer.shape[0]).constant, max(self.lanes, survey.widest_vector(allocation.body))
            self._stack[allocation] = self.memory.on_stack(buffer.dtype, size, self._unit.group(buffer), lanes)
        storage = self._stack[allocation]
        if storage.stack_size == 1:  # To LLVM a branch on an unwritten scalar would mean that anything may happen.
            self.memory.store(storage, Index(), constant(0, buffer.dtype), FULL)
        return storage

    @contextmanager
    def _on_heap(self, allocation: Allocate) -> Iterator[None]:
        function, ops, buffer = self.function, self.ops, allocation.buffer
        self.known = {}
        size, estimate = constant(buffer.dtype.bytes, INT64), constant(buffer.dtype.bytes, FLOAT64)
        for factor in map(self.value, _factors(buffer.shape)):  # The product in floats cannot wrap.
            size, estimate = ops.op("mul", size, factor), ops.op("fmul", estimate, ops.cast(factor, FLOAT64))
        too_large, negative = ops.test("fcmp uge", estimate, _MAX_BYTES), ops.test("fcmp olt", estimate, 0.0)
        self._require_memory(ops.op("or", too_large, negative).ref)
        data = self._call(ContextField.ALLOCATE, "noalias ptr", ops.binary("max", size, constant(1, INT64)).typed)
        self._require_memory(function.value(f"icmp eq ptr {data}, null"))
        slot = function.alloca("ptr", initial="null")
        function.store("ptr", data, slot)
        self.storages[buffer] = Storage(data, buffer.dtype, self._unit.group(buffer))
        self._heap_slots.append(slot)
        self._live.append((slot, self.loop))
        yield
        self._live.pop()
        self._release(slot)

    def _release(self, slot: str) -> None:
        self._call(ContextField.RELEASE, "void", f"ptr {self.function.load('ptr', slot)}")
        self.function.store("ptr", "null", slot)

    def jump(self, jump: Jump) -> None:
        for slot, loop in self._live:
            if loop is self.loop:
                self._release(slot)
        super().jump(jump)

    def count(self, loop: For, start: Index, stop: Index) -> None:
        written = {self.storages[buffer].group for buffer in written_buffers(loop.body) if buffer in self.storages}
        with self.memory.unchanging({storage.group for storage in self.storages.values()} - written):
            super().count(loop, start, stop)

    # Threads

    def spread(self, loop: For) -> None:
        function = self.function
        start, stop = self.index(loop.start), self.index(loop.stop)
        work = self.value(loop.work) if loop.work else constant(float("inf"), FLOAT64)
        with function.when(self.indices.compare("lt", start, stop).ref):
            closure, task, can_fail = self._outline(loop, start.bound)
            self._fence()
            bounds = self.indices.value(start).typed, self.indices.value(stop).typed
            arguments = f"ptr {self._context}", f"ptr {task}", f"ptr {closure}", *bounds, work.typed
            status = self._call(ContextField.PARALLEL_FOR, "i32", *arguments)
            if can_fail:
                with function.when(function.value(f"icmp ne i32 {status}, 0"), likely=False):
                    self._leave(function.value(f"zext i32 {status} to i64"))
        self.memory.forget()

    def _run_share(self, loop: For, start: Index, stop: Index) -> None:
        """The temporaries that have the same size in every iteration are allocated once."""
        match loop.body:
            case (Allocate(buffer, body) as allocation,) if not on_stack(allocation) and has_fixed_shape(buffer):
                with self._on_heap(allocation):
                    self._run_share(replace(loop, body=body), start, stop)
            case _:
                self.count(loop, start, stop)

    def _outline(self, loop: For, start_bound: int) -> tuple[str, str, bool]:
        """Write the task that runs a range of `loop`, and fill its closure. Gives both, and whether it can fail."""
        unit = self._unit
        unit.tasks += 1
        name, params = f"{unit.symbol}.task{unit.tasks}", ["ptr", "i64", "i64", "ptr"]
        inner = unit.module.function(name, "i32", params, internal=True, attributes=unit.attributes)
        task = _CpuEmitter(unit, inner)
        captured = [name for name in free_names(loop.body) if name is not loop.var]
        closure = self.function.alloca(f"[{len(captured)} x i64]")

        def carry(type: str, ref: str, position: int) -> str:
            self.function.store(type, ref, self.function.element("i64", closure, position))
            return inner.load(type, inner.element("i64", inner.params[0], position))

        for position, name_used in enumerate(captured):
            if isinstance(name_used, Buffer):
                storage = self.storages[name_used]
                pointer = carry("ptr", storage.pointer, position)
                task.storages[name_used] = replace(storage, pointer=pointer, stack_size=None)
            else:
                operand = self.variables[name_used]
                value = self.indices.value(operand)
                if value.known is None:
                    value = Value(value.dtype, carry(value.type, value.ref, position))
                task.variables[name_used] = as_index(value, operand.bound) if isinstance(operand, Index) else value
        task._run_share(loop, *(counter_index(ref, start_bound) for ref in inner.params[1:3]))
        task._finish()
        return closure, inner.symbol, bool(task._report)


def _factors(extents: Iterable[Expr]) -> Iterator[Expr]:
    for extent in extents:
        if isinstance(extent, Binary) and extent.op == "mul":
            yield from _factors((extent.left, extent.right))
        else:
            yield extent
