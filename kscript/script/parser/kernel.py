"""A whole kernel: its parameters, its body, translated until the types of its locals settle, and its results."""

import ast
from collections.abc import Hashable

from kscript.analysis.declarations import check_declared
from kscript.analysis.normalize import normalize
from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import Allocate, Buffer, Function, Load, Param, Result, Store
from kscript.ir.promotion import Value
from kscript.ir.traverse import find, has_fixed_shape
from kscript.script.parser import signature, statements
from kscript.script.parser.context import Context
from kscript.script.parser.flow import Plan, make_plan, same_plan
from kscript.script.parser.placement import place_allocations
from kscript.script.parser.values import Array, describe
from kscript.script.source import Source

_MAX_PASSES = 32


def _bind_parameters(context: Context, source: Source) -> list[Param]:
    params = signature.parameters(context, source, context.frame.sizes)
    for formal, param in zip(signature.formals(source), params, strict=True):
        if isinstance(param.value, Buffer):
            context.parameters.add(param.value)
            context.define(param.name, formal.node, Array(param.value))
        else:
            context.define(param.name, formal.node, Value(param.value, param.weak))
    return params


def _result(context: Context, thing: object, taken: list[Buffer], node: ast.stmt) -> Result:
    if isinstance(thing, Value):
        expr = promotion.concrete(thing)
        if (
            isinstance(expr, Load)
            and not expr.indices
            and expr.buffer in context.temporaries
            and expr.buffer not in taken
        ):
            return Result(expr.buffer, scalar=True, weak=thing.weak)
        buffer = Buffer("result", expr.dtype, ())
        context.emit(Store(buffer, (), expr, context.span(node)))
        return Result(buffer, scalar=True, weak=thing.weak)
    if not isinstance(thing, Array):
        raise KernelError(f"a kernel returns temporaries and numbers, or a tuple of them, but not {describe(thing)}")
    name = thing.buffer.name
    if thing.buffer in context.parameters:
        hint = "Leave the return out: the caller's array is written in place."
        raise KernelError(f"{name} is a parameter, and a kernel returns only arrays that it makes", hint=hint)
    if thing.leading or thing.buffer in taken:
        raise KernelError(f"{name} can be returned only once, and only whole", hint="Copy it into a new temporary.")
    if not has_fixed_shape(thing.buffer):
        raise KernelError(
            f"{name} is returned, so its shape must be known at the call, but it depends on data or loops",
            hint="Make it as large as it may get, and return the count beside it.",
        )
    if thing.buffer.scope != "global" or thing.buffer.alignments:
        raise KernelError(f"{name} is returned, so it cannot have a scope or an alignment")
    return Result(thing.buffer)


def _results(context: Context, returned: object, source: Source) -> list[Result]:
    results: list[Result] = []
    node = source.tree.body[-1]
    for thing in returned if isinstance(returned, tuple) else [] if returned is None else [returned]:
        try:
            results.append(_result(context, thing, [result.buffer for result in results], node))
        except KernelError as error:
            context.locate(error, node)
            raise
    return results


def translate(source: Source) -> tuple[Context, list[Param], object]:
    plan: Plan = {}
    eager: set[Hashable] = set()
    for _ in range(_MAX_PASSES):
        context = Context(source, plan, set(eager))
        params = _bind_parameters(context, source)
        returned = statements.function_body(context)
        plan, settled = make_plan(context.merges_read), context.eager == eager
        if settled and same_plan(plan, context.plan):
            return context, params, returned
        eager = context.eager
    raise KernelError(
        f"the types of the locals of {source.name} keep changing",
        source.span(source.tree),
        hint="Annotate the locals that its loops update, as in `acc: ks.float32 = 0.0`.",
    )


def _assemble(source: Source, fastmath: bool, auto: bool) -> Function:
    context, params, returned = translate(source)
    for block, reads, writes in context.declarations:
        check_declared(block, reads, writes)
    results = _results(context, returned, source)
    returned_buffers = {result.buffer for result in results}
    made = {allocation.buffer for allocation in find(Allocate, context.body) if not allocation.body}
    body = tuple(context.body)
    return Function(
        source.name,
        tuple(params),
        place_allocations(body, (context.scalars | made) - returned_buffers) if context.scalars or made else body,
        tuple(buffer for buffer in context.temporaries if buffer not in returned_buffers),
        tuple(results),
        isinstance(returned, tuple),
        tuple(context.requires),
        fastmath,
        auto,
    )


def parse_raw(source: Source, fastmath: bool = False, auto: bool = True) -> Function:
    """The kernel as it is written, before its statements have blocks."""
    with deep_recursion():
        try:
            return _assemble(source, fastmath, auto)
        except KernelError as error:
            error.spans = error.spans or (source.span(source.tree),)
            raise
        except RecursionError:
            raise KernelError(f"{source.name} nests too deeply", source.span(source.tree)) from None


def parse(source: Source, fastmath: bool = False, auto: bool = True) -> Function:
    with deep_recursion():
        return normalize(parse_raw(source, fastmath, auto))
