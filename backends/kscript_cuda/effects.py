"""Each `Effect` as instructions."""

from kscript.ir.dtypes import BOOL, DTYPES, UINT32, UINT64
from kscript.ir.nodes import Effect
from kscript_cuda import tensor_cores
from kscript_cuda.assembly import Emitter, address, assembly, plain
from kscript_llvm.expressions import ExpressionEmitter
from kscript_llvm.memory import FULL
from kscript_llvm.values import Value, constant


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


def _copy_async(emitter: ExpressionEmitter, effect: Effect) -> None:
    size, is_read = map(emitter.value, effect.values)
    wanted = emitter.ops.select(is_read, emitter.ops.cast(size, UINT32), constant(0, UINT32))
    cache = "cg" if size.known == 16 else "ca"
    inputs = [*(address(emitter, cell) for cell in effect.cells), wanted]
    assembly(emitter, f"cp.async.{cache}.shared.global [$0], [$1], {size.known}, $2;", inputs)


EMITTERS: dict[str, Emitter] = {
    "barrier": plain("bar.sync 0;"),
    "seldom": plain("// seldom"),
    "shuffle": _shuffle,
    "copy_async": _copy_async,
    "commit_copies": plain("cp.async.commit_group;"),
    "wait_copies": plain("cp.async.wait_group {};"),
    **tensor_cores.EMITTERS,
}
