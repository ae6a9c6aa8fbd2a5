"""Inline PTX, which unlike LLVM's intrinsics is spelt the same in every version of LLVM."""

from collections.abc import Callable, Sequence

from kscript.ir.dtypes import UINT32, UINT64, DType
from kscript.ir.nodes import Effect, Load
from kscript_llvm.expressions import ExpressionEmitter
from kscript_llvm.values import ELEMENT, Value

Emitter = Callable[[ExpressionEmitter, Effect], None]

_CONSTRAINTS = {"i32": "r", "i64": "l", "float": "f"}


def assembly(
    emitter: ExpressionEmitter, text: str, inputs: Sequence[Value] = (), outputs: Sequence[Value | DType] = ()
) -> list[Value]:
    """Run `text`, whose operands are numbered from `outputs` on. An output that is a value is read too."""
    function = emitter.function
    dtypes = [output.dtype if isinstance(output, Value) else output for output in outputs]
    tied = {position: output for position, output in enumerate(outputs) if isinstance(output, Value)}
    types = [ELEMENT[dtype] for dtype in dtypes]
    constraints = [f"={_CONSTRAINTS[type]}" for type in types]
    constraints += [*(_CONSTRAINTS[value.type] for value in inputs), *map(str, tied), "~{memory}"]
    returns = f"{{{', '.join(types)}}}" if len(types) > 1 else types[0] if types else "void"
    arguments = ", ".join(value.typed for value in (*inputs, *tied.values()))
    call = f'call {returns} asm sideeffect "{text}", "{",".join(constraints)}"({arguments}) convergent'
    if not outputs:
        function.do(call)
        return []
    result = function.value(call)
    if len(outputs) == 1:
        return [Value(dtypes[0], result)]
    return [Value(dtype, function.value(f"extractvalue {returns} {result}, {n}")) for n, dtype in enumerate(dtypes)]


def address(emitter: ExpressionEmitter, cell: Load) -> Value:
    """As PTX takes it: 32 bits for shared memory, and 64 for global."""
    pure, pointer = (
        emitter.function.pure,
        emitter.memory.address(emitter.storages[cell.buffer], emitter.index(cell.indices[0])),
    )
    space, dtype = (3, UINT32) if cell.buffer.scope == "shared" else (1, UINT64)
    specific = pure(f"addrspacecast ptr {pointer} to ptr addrspace({space})", pointer)
    return Value(dtype, pure(f"ptrtoint ptr addrspace({space}) {specific} to {ELEMENT[dtype]}", specific))


def plain(text: str) -> Emitter:
    """An instruction whose operands are constants."""

    def emit(emitter: ExpressionEmitter, effect: Effect) -> None:
        assembly(emitter, text.format(*(emitter.value(value).known for value in effect.values)))

    return emit
