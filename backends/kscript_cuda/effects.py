"""Each `Effect` as inline PTX, which unlike LLVM's intrinsics is spelt the same in every version of LLVM."""

from collections.abc import Callable, Sequence

from kscript.ir.dtypes import BOOL, DTYPES, UINT32, UINT64
from kscript.ir.nodes import Effect, Load
from kscript_llvm.expressions import ExpressionEmitter
from kscript_llvm.memory import FULL
from kscript_llvm.values import ELEMENT, Value, constant

Emitter = Callable[[ExpressionEmitter, Effect], None]

_CONSTRAINTS = {"i32": "r", "i64": "l", "float": "f"}


def assembly(
    emitter: ExpressionEmitter, text: str, inputs: Sequence[Value] = (), outputs: Sequence[Value] = ()
) -> list[Value]:
    """Run `text`, whose operands are numbered from `outputs` on. Those are both read and written."""
    function = emitter.function
    constraints = [f"={_CONSTRAINTS[value.type]}" for value in outputs]
    constraints += [*(_CONSTRAINTS[value.type] for value in inputs), *map(str, range(len(outputs))), "~{memory}"]
    types = [value.type for value in outputs]
    returns = f"{{{', '.join(types)}}}" if len(types) > 1 else types[0] if types else "void"
    arguments = ", ".join(value.typed for value in (*inputs, *outputs))
    call = f'call {returns} asm sideeffect "{text}", "{",".join(constraints)}"({arguments}) convergent'
    if not outputs:
        function.do(call)
        return []
    result = function.value(call)
    if len(outputs) == 1:
        return [Value(outputs[0].dtype, result)]
    return [Value(old.dtype, function.value(f"extractvalue {returns} {result}, {n}")) for n, old in enumerate(outputs)]


def _shuffle(emitter: ExpressionEmitter, effect: Effect) -> None:
    ops, (cell,), (value, distance) = emitter.ops, effect.cells, map(emitter.value, effect.values)
    raw = DTYPES[f"uint{value.dtype.bits}"]
    bits = ops.cast(value, raw) if value.dtype is BOOL else ops.convert("bitcast", value, raw)

    def exchanged(word: Value) -> Value:
        (result,) = assembly(
            emitter, f"shfl.sync.bfly.b32 $0, $0, {distance.known}, 31, -1;", [], [ops.cast(word, UINT32)]
        )
        return ops.cast(result, raw)

    result = exchanged(bits)
    if raw is UINT64:
        result = ops.op("or", result, ops.op("shl", exchanged(ops.op("lshr", bits, 32)), 32))
    result = ops.cast(result, BOOL) if value.dtype is BOOL else ops.convert("bitcast", result, value.dtype)
    emitter.memory.store(emitter.storages[cell.buffer], emitter.index(cell.indices[0]), result, FULL)


def address(emitter: ExpressionEmitter, cell: Load) -> Value:
    """As PTX takes it: 32 bits for shared memory, and 64 for global."""
    function, pointer = (
        emitter.function,
        emitter.memory.address(emitter.storages[cell.buffer], emitter.index(cell.indices[0])),
    )
    space, dtype = (3, UINT32) if cell.buffer.scope == "shared" else (1, UINT64)
    specific = function.pure(f"addrspacecast ptr {pointer} to ptr addrspace({space})", pointer)
    return Value(dtype, function.pure(f"ptrtoint ptr addrspace({space}) {specific} to {ELEMENT[dtype]}", specific))


def _copy_async(emitter: ExpressionEmitter, effect: Effect) -> None:
    size, is_read = map(emitter.value, effect.values)
    wanted = emitter.ops.select(is_read, emitter.ops.cast(size, UINT32), constant(0, UINT32))
    cache = "cg" if size.known == 16 else "ca"
    inputs = [*(address(emitter, cell) for cell in effect.cells), wanted]
    assembly(emitter, f"cp.async.{cache}.shared.global [$0], [$1], {size.known}, $2;", inputs)


def _plain(text: str) -> Emitter:
    """An instruction whose operands are constants."""

    def emit_plain(emitter: ExpressionEmitter, effect: Effect) -> None:
        assembly(emitter, text.format(*(emitter.value(value).known for value in effect.values)))

    return emit_plain


_EMITTERS: dict[str, Emitter] = {
    "barrier": _plain("bar.sync 0;"),
    "shuffle": _shuffle,
    "copy_async": _copy_async,
    "commit_copies": _plain("cp.async.commit_group;"),
    "wait_copies": _plain("cp.async.wait_group {};"),
}


def emit(emitter: ExpressionEmitter, effect: Effect) -> None:
    _EMITTERS[effect.name](emitter, effect)
