"""`Reduce` statements: by whole vectors where lanes keep apart, across lanes where they share a cell, or atomically."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kscript.errors import KernelError
from kscript.ir.dtypes import BOOL, DTYPES, INT64
from kscript.ir.nodes import Binary, Expr, Load, Reduce
from kscript.ir.reducers import REDUCERS, updated_cells
from kscript_llvm.expressions import ExpressionEmitter
from kscript_llvm.indices import Index
from kscript_llvm.memory import FULL
from kscript_llvm.values import Value, constant

_MAX_UNROLLED_LANES = 16


def reduce(emitter: ExpressionEmitter, update: Reduce) -> None:
    positions = [emitter.index(cell.indices[0]) for cell in update.cells]
    if emitter.lanes == 1:
        _update(emitter, update)
    elif all(position.lanes == 1 for position in positions):
        totals = _across_lanes(emitter, update)
        _update(emitter, replace(update, values=tuple(map(emitter.bound, totals))))
    elif not update.atomic and all(_lanes_differ(position) for position in positions):
        _update(emitter, update)
    else:
        _lane_by_lane(emitter, update, positions)


def _lanes_differ(position: Index) -> bool:
    return position.spread is None and len(set(position.offsets)) == position.lanes


def _update(emitter: ExpressionEmitter, update: Reduce) -> None:
    if update.atomic:
        _update_atomically(emitter, update)
        return
    results = _combine(emitter, update, update.cells)
    for cell, result in zip(update.cells, results, strict=True):
        emitter.memory.store(emitter.storages[cell.buffer], emitter.index(cell.indices[0]), result, emitter.mask)


def _combine(emitter: ExpressionEmitter, update: Reduce, current: Sequence[Expr]) -> list[Value]:
    """The cells' new values. Only the step that joins cell and value may be reassociated."""
    for value in update.values:
        is_fused = update.reducer == "add" and isinstance(value, Binary) and value.op == "mul"
        for operand in (value.left, value.right) if is_fused and isinstance(value, Binary) else (value,):
            emitter.evaluate(operand)
    results = updated_cells(update, current)
    match results:
        case (Binary("min" | "max" as op, cell, value),) if value.dtype.is_float and value.dtype.bits > 16:
            return [emitter.ops.extreme_so_far(op, emitter.value(cell), emitter.value(value))]
    reorders = emitter.for_optimizer and emitter.lanes == 1
    with emitter.with_flags(emitter.ops.flags or ("reassoc " if reorders else "")):
        return [emitter.value(result) for result in results]


def _across_lanes(emitter: ExpressionEmitter, update: Reduce) -> list[Value]:
    """The running lanes' values combined into one."""
    ops, reducer = emitter.ops, REDUCERS[update.reducer]

    def combined(cells: Sequence[Value], values: Sequence[Value]) -> list[Value]:
        results = reducer.combine(list(map(emitter.bound, cells)), list(map(emitter.bound, values)))
        return [emitter.value(result) for result in results]

    parts = [ops.broadcast(emitter.value(value), emitter.lanes) for value in update.values]
    identity = [constant(item.value, item.dtype) for item in reducer.identity([part.dtype for part in parts])]
    if reducer.op is None:  # These reducers skip a NaN among the values, but would keep one that stood as a cell.
        parts = combined(identity, parts)
    parts = [ops.select(emitter.mask.lanes, part, item) for part, item in zip(parts, identity, strict=True)]
    width = emitter.lanes
    while width := width // 2:
        parts = [ops.broadcast(part, 2 * width) for part in parts]
        low, high = ([ops.shuffle([part], range(start, start + width)) for part in parts] for start in (0, width))
        parts = combined(low, high)
    return parts


def _lane_by_lane(emitter: ExpressionEmitter, update: Reduce, positions: Sequence[Index]) -> None:
    values = [emitter.value(value) for value in update.values]
    running = emitter.mask.lanes

    def update_lane(lane: Value | int) -> None:
        cells = tuple(
            Load(cell.buffer, (emitter.bound(emitter.indices.lane(position, lane)),))
            for cell, position in zip(update.cells, positions, strict=True)
        )
        own = tuple(emitter.bound(emitter.ops.lane(value, lane)) for value in values)
        with emitter.under(FULL):
            _update(emitter, replace(update, cells=cells, values=own))

    def visit(lane: Value | int) -> None:
        _where(emitter, emitter.ops.lane(running, lane), lambda: update_lane(lane))

    if emitter.lanes <= _MAX_UNROLLED_LANES:
        for lane in range(emitter.lanes):
            visit(lane)
    else:
        with emitter.function.count(0, emitter.lanes) as loop:
            emitter.memory.forget()
            visit(Value(INT64, loop.counter))


def _where(emitter: ExpressionEmitter, condition: Value, action: Callable[[], None]) -> None:
    if condition.known:
        action()
    else:
        with emitter.function.when(condition.ref):
            action()


def _update_atomically(emitter: ExpressionEmitter, update: Reduce) -> None:
    if len(update.cells) > 1:
        raise KernelError("a reduction that keeps a value and its index cannot be atomic", update.cells[0].span)
    function, memory = emitter.function, emitter.memory
    (cell,), value = update.cells, emitter.value(update.values[0])
    storage = emitter.storages[cell.buffer]
    instead = "" if emitter.mask.nonempty else memory.sink()
    address = memory.address(storage, emitter.index(cell.indices[0]), emitter.mask, instead)
    if operation := _atomic_operation(update):
        function.value(f"atomicrmw {operation} ptr {address}, {value.typed} monotonic")
    else:
        _compare_and_swap(emitter, replace(update, values=(emitter.bound(value),)), address)
    memory.forget()


def _atomic_operation(update: Reduce) -> str | None:
    """The operation of LLVM's `atomicrmw` that does this update, if there is one."""
    dtype, name = update.cells[0].dtype, update.reducer
    if dtype.is_float:
        return "fadd" if name == "add" and dtype.bits >= 32 and update.values[0].dtype is dtype else None
    if dtype is BOOL or name not in ("add", "and", "or", "xor", "min", "max"):
        return None
    return f"u{name}" if name in ("min", "max") and dtype.kind == "uint" else name


def _compare_and_swap(emitter: ExpressionEmitter, update: Reduce, address: str) -> None:
    function, ops, dtype = emitter.function, emitter.ops, update.cells[0].dtype
    bits = DTYPES[f"uint{dtype.bits}"]
    type = f"i{dtype.bits}"
    with function.loop() as attempt:
        seen = Value(bits, function.value(f"load atomic {type}, ptr {address} monotonic, align {dtype.bytes}"))
        current = ops.cast(seen, BOOL) if dtype is BOOL else ops.convert("bitcast", seen, dtype)
        (result,) = _combine(emitter, update, [emitter.bound(current)])
        wanted = ops.cast(result, bits) if dtype is BOOL else ops.convert("bitcast", result, bits)
        function.jump_if(ops.test("icmp eq", wanted, seen).ref, attempt.done)
        outcome = function.value(f"cmpxchg weak ptr {address}, {seen.typed}, {wanted.typed} monotonic monotonic")
        function.jump_if(function.value(f"extractvalue {{{type}, i1}} {outcome}, 1"), attempt.done)
