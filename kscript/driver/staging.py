"""Dense copies of the strided inputs that a schedule would otherwise gather over and over."""

from dataclasses import replace
from math import prod

from kscript.analysis.accesses import Uses, uses_by_buffer, writes
from kscript.analysis.normalize import normalize
from kscript.auto import plan
from kscript.auto.patterns import is_contiguous
from kscript.driver.work import block_runs
from kscript.ir.build import ZERO, is_const
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Body, Buffer, For, Function, Load, LoopKind, Param, Store, Var
from kscript.ir.traverse import replace_buffers, variables
from kscript.target import Target

_LEAST_REUSE = 8
_USUAL_SIZE = 256


def _is_gathered_often(function: Function, buffer: Buffer, uses: Uses) -> bool:
    gathering = {
        use.site.block
        for use in uses
        for level in use.path
        if level.kind is LoopKind.VECTORIZED and level.var in use.indices[-1].variables
        if not is_contiguous(use, level.var)
    }
    sizes = dict.fromkeys(variables(*(length for each in function.arguments for length in each.shape)), _USUAL_SIZE)
    runs = block_runs(function.body, sizes, gathering)
    return bool(runs and runs >= _LEAST_REUSE * prod(evaluate(length, sizes) for length in buffer.shape))


def _copy(source: Buffer, dense: Buffer, target: Target) -> Body:
    cell = tuple(Var(f"{dense.name}_{axis}") for axis in range(len(dense.shape)))
    body: Body = (Store(dense, cell, Load(source, cell)),)
    for var, length in reversed(list(zip(cell, dense.shape, strict=True))):
        body = (For(var, ZERO, length, body),)
    function = normalize(Function(dense.name, (Param(source), Param(dense)), body))
    key = plan.size_class(function, target, dict.fromkeys(variables(*dense.shape), _USUAL_SIZE))
    scheduled = plan.history(function, target, key)[-1].function
    return function.body if scheduled.temporaries else scheduled.body


def with_staged_inputs(function: Function, target: Target) -> Function:
    for buffer in function.arguments:
        if not buffer.strides or any(is_const(stride, 0) for stride in buffer.strides):
            continue
        uses = uses_by_buffer(function).get(buffer, ())
        if not writes(uses) and _is_gathered_often(function, buffer, uses):
            dense = Buffer(f"{buffer.name}_staged", buffer.dtype, buffer.shape)
            body = (*_copy(buffer, dense, target), *replace_buffers(function.body, {buffer: dense}))
            function = replace(function, body=body, temporaries=(*function.temporaries, dense))
    return function
