"""A whole kernel: its parameters, its body, translated until the types of its locals settle, and its results."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from kscript.analysis.declarations import check_declared
from kscript.analysis.normalize import normalize
from kscript.errors import KernelError
from kscript.ir.limits import deep_recursion
from kscript.ir.names import Names
from kscript.ir.nodes import Allocate, Function, Param, Var
from kscript.ir.promotion import Value
from kscript.ir.traverse import find
from kscript.script.parser import rebinding, signature, statements
from kscript.script.parser.context import Context
from kscript.script.parser.elements import Elements
from kscript.script.parser.flow import Plan, make_plan
from kscript.script.parser.placement import place_allocations
from kscript.script.parser.results import Results
from kscript.script.parser.values import Container, whole
from kscript.script.source import Source

_MAX_PASSES = 32


def _bind_parameters(context: Context, source: Source) -> list[Param]:
    params = signature.parameters(context, source, context.frame.sizes)
    context.parameter_names = Names(param.name for param in params)
    for formal, param in zip(signature.formals(source), params, strict=True):
        value = param.value
        if isinstance(value, Var):
            context.define(param.name, formal.node, Value(value, param.weak))
        elif value.container:
            context.define(param.name, formal.node, Container(value, context.elements.key_if_open(source, param.name)))
        else:
            context.parameters.add(value)
            context.define(param.name, formal.node, whole(value))
    return params


def translate(source: Source) -> tuple[Context, list[Param], object]:
    plan = Plan()
    eager: set[Hashable] = set()
    elements = Elements({})
    for _ in range(_MAX_PASSES):
        context = Context(source, plan, set(eager), elements)
        params = _bind_parameters(context, source)
        returned = statements.function_body(context)
        plan, found = make_plan(context.merges_read, plan), elements.found()
        context.eager |= rebinding.needing_copies(context)
        if context.eager == eager and found == elements.earlier and plan.summary == context.plan.summary:
            if elements.mismatch:
                raise elements.mismatch
            rebinding.check(context)
            return context, params, returned
        eager, elements = context.eager, Elements(found)
    raise KernelError(
        f"the types of the locals of {source.name} keep changing",
        source.span(source.tree),
        hint="Annotate the locals that its loops update, as in `acc: ks.float32 = 0.0`.",
    )


def _assemble(source: Source, fastmath: bool, auto: bool) -> Function:
    context, params, returned = translate(source)
    for block, reads, writes in context.declarations:
        check_declared(block, reads, writes)
    outputs = Results(context, [param.value for param in params], source.tree.body[-1])
    for thing in returned if isinstance(returned, tuple) else [] if returned is None else [returned]:
        outputs.add(thing)
    results = outputs.allocated
    returned_buffers = {result.buffer for result in results}
    made = {allocation.buffer for allocation in find(Allocate, context.body) if not allocation.body}
    body = tuple(context.body)
    return Function(
        source.name,
        (*params, *(Param(handle, made=True) for handle in context.made)),
        place_allocations(body, (context.scalars | made) - returned_buffers) if context.scalars or made else body,
        tuple(buffer for buffer in context.temporaries if buffer not in returned_buffers),
        tuple(results),
        isinstance(returned, tuple),
        tuple(context.requires),
        fastmath,
        auto,
        tuple(outputs.handed_back),
    )


@contextmanager
def _errors_located(source: Source) -> Iterator[None]:
    with deep_recursion():
        try:
            yield
        except KernelError as error:
            error.spans = error.spans or (source.span(source.tree),)
            raise
        except RecursionError:
            raise KernelError(f"{source.name} nests too deeply", source.span(source.tree)) from None


def parse_raw(source: Source, fastmath: bool = False, auto: bool = True) -> Function:
    """The kernel as it is written, before its statements have blocks."""
    with _errors_located(source):
        return _assemble(source, fastmath, auto)


def parse(source: Source, fastmath: bool = False, auto: bool = True) -> Function:
    with _errors_located(source):
        return normalize(_assemble(source, fastmath, auto))
