"""The matrix instructions and Hopper's memory barriers, as inline PTX."""

from collections.abc import Sequence
from itertools import chain, islice

from kscript.ir.dtypes import BFLOAT16, FLOAT32, UINT32, UINT64, DType
from kscript.ir.nodes import Const, Effect, Load
from kscript_cuda.assembly import Emitter, address, assembly, plain
from kscript_llvm.expressions import ExpressionEmitter
from kscript_llvm.indices import literal_index
from kscript_llvm.memory import FULL
from kscript_llvm.values import Value

_SWIZZLE_128 = 1 << 62
_EIGHT_ROWS = 8 * 128  # bytes


def _read(emitter: ExpressionEmitter, first: Load, count: int) -> list[Value]:
    storage, start = emitter.storages[first.buffer], emitter.index(first.indices[0])
    return [emitter.memory.load(storage, emitter.indices.add(start, literal_index(n)), FULL) for n in range(count)]


def _write(emitter: ExpressionEmitter, first: Load, values: Sequence[Value]) -> None:
    storage, start = emitter.storages[first.buffer], emitter.index(first.indices[0])
    for n, value in enumerate(values):
        emitter.memory.store(storage, emitter.indices.add(start, literal_index(n)), value, FULL)


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


def _constants(effect: Effect) -> list[int]:
    return [int(value.value) for value in effect.values if isinstance(value, Const)]


def _type(dtype: DType) -> str:
    return "bf16" if dtype is BFLOAT16 else "f16"


def _load_matrices(emitter: ExpressionEmitter, effect: Effect) -> None:
    (into, source), (transposes,) = effect.cells, _constants(effect)
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.shared.b16 {_registers(0, 4)}, [$4];"
    _write(emitter, into, assembly(emitter, text, [address(emitter, source)], [UINT32] * 4))


def _mma(emitter: ExpressionEmitter, effect: Effect) -> None:
    (total, left, right), type, sums = effect.cells, _type(effect.values[0].dtype), _registers(0, 4)
    operands = f"{sums}, {_registers(4, 4)}, {_registers(8, 2)}, {sums}"
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{type}.{type}.f32 {operands};"
    factors = _read(emitter, left, 4) + _read(emitter, right, 2)
    _write(emitter, total, assembly(emitter, text, factors, _read(emitter, total, 4)))


def _descriptor(emitter: ExpressionEmitter, start: Load, panel_bytes: int) -> Value:
    ops = emitter.ops
    place = ops.op("lshr", ops.op("and", address(emitter, start), 0x3FFFF), 4)
    return ops.op("or", ops.cast(place, UINT64), _SWIZZLE_128 | _EIGHT_ROWS >> 4 << 32 | panel_bytes >> 4 << 16)


def _wgmma(emitter: ExpressionEmitter, effect: Effect) -> None:
    total, left, right = effect.cells
    columns, adds, left_transposed, left_panel, right_transposed, right_panel = _constants(effect)
    count, type = columns // 2, _type(right.dtype)
    if left.buffer.scope == "local":
        factors, first, flags = _read(emitter, left, 4), _registers(count, 4), f"{right_transposed}"
    else:
        factors, first = [_descriptor(emitter, left, left_panel)], f"${count}"
        flags = f"{left_transposed}, {right_transposed}"
    operands = f"{_registers(0, count)}, {first}, ${count + len(factors)}, {adds}, 1, 1, {flags}"
    text = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{type}.{type} {operands};"
    factors.append(_descriptor(emitter, right, right_panel))
    _write(
        emitter, total, assembly(emitter, text, factors, _read(emitter, total, count) if adds else [FLOAT32] * count)
    )


def _on_registers(text: str) -> Emitter:
    """An instruction that names no register, but that no use of these whole buffers may be moved across."""

    def emit(emitter: ExpressionEmitter, effect: Effect) -> None:
        held = [_read(emitter, cell, emitter.index(cell.buffer.shape[0]).constant) for cell in effect.cells]
        results = iter(assembly(emitter, text.format(*_constants(effect)), [], list(chain(*held))))
        for cell, values in zip(effect.cells, held, strict=True):
            _write(emitter, cell, list(islice(results, len(values))))

    return emit


def _on_values(text: str, count: int) -> Emitter:
    """One result from `count` values. A further value gives the type that the text names."""

    def emit(emitter: ExpressionEmitter, effect: Effect) -> None:
        (cell,), values = effect.cells, list(map(emitter.value, effect.values[:count]))
        _write(emitter, cell, assembly(emitter, text.format(_type(effect.values[-1].dtype)), values, [cell.dtype]))

    return emit


def _on_barrier(text: str) -> Emitter:
    def emit(emitter: ExpressionEmitter, effect: Effect) -> None:
        values = [emitter.ops.cast(emitter.value(value), UINT32) for value in effect.values]
        assembly(emitter, text, [address(emitter, effect.cells[0]), *values])

    return emit


def copy_tensor(emitter: ExpressionEmitter, effect: Effect, tensor_map: str) -> None:
    rank = len(effect.values) // 3
    corner = [emitter.ops.cast(emitter.value(value), UINT32) for value in effect.values[: -rank - 1 : -1]]
    described = Value(UINT64, emitter.function.pure(f"ptrtoint ptr {tensor_map} to i64"))
    name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    inputs = [address(emitter, effect.cells[0]), address(emitter, effect.cells[1]), described, *corner]
    assembly(emitter, f"{name} [$0], [$2, {_registers(3, rank)}], [$1];", inputs)


EMITTERS: dict[str, Emitter] = {
    "load_matrices": _load_matrices,
    "pack": _on_values("cvt.rn.{}x2.f32 $0, $2, $1;", 2),
    "quick_exp2": _on_values("ex2.approx.ftz.f32 $0, $1;", 1),
    "mma": _mma,
    "wgmma": _wgmma,
    "begin_products": _on_registers("wgmma.fence.sync.aligned;"),
    "commit_products": plain("wgmma.commit_group.sync.aligned;"),
    "wait_products": _on_registers("wgmma.wait_group.sync.aligned {};"),
    "fence_proxy": plain("fence.proxy.async.shared::cta;"),
    "init_barrier": _on_barrier("mbarrier.init.shared::cta.b64 [$0], 1;"),
    "expect_bytes": _on_barrier("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"),
    "wait_barrier": _on_barrier(
        "{ .reg .pred ended; waiting: mbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1; @!ended bra waiting; }"
    ),
}
