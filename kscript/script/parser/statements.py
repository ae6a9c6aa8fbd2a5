"""Statement lists, branches, checks and returns."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from kscript.arith.convert import is_pure
from kscript.errors import RAISED, KernelError
from kscript.ir.build import FALSE, negate, number
from kscript.ir.dtypes import INT64
from kscript.ir.limits import MAX_STATEMENT_DEPTH
from kscript.ir.nodes import Assert, Expr, If, Select, Store
from kscript.ir.promotion import Value
from kscript.script.parser import assignments, blocks, expressions, loops, rebinding, refusals
from kscript.script.parser.context import Context, OpenBlock
from kscript.script.parser.flow import Definition, Merge, Scope, assigned_names, merge_scopes
from kscript.script.parser.jumps import resolve_jumps
from kscript.script.parser.values import Computed

_FAILURES = {kind: failure for failure, kind in RAISED.items()}


def translate(context: Context, body: Sequence[ast.stmt]) -> None:
    for stmt in body:
        if not context.frame.reachable:
            return
        try:
            context.spend(1)
            iterated = set(context.iterated)
            _statement(context, stmt)
            context.iterated = iterated
            rebinding.note_copies(context, stmt)
        except KernelError as error:
            context.locate(error, stmt)
            raise


def check_nesting(levels: int) -> None:
    if levels > MAX_STATEMENT_DEPTH:
        raise KernelError(f"loops, branches and blocks nest more than {MAX_STATEMENT_DEPTH} deep here")


def _statement(context: Context, stmt: ast.stmt) -> None:
    check_nesting(context.depth)
    match stmt:
        case ast.Assign():
            assignments.plain(context, stmt)
        case ast.For():
            loops.for_loop(context, stmt)
        case ast.AugAssign():
            assignments.augmented(context, stmt)
        case ast.If():
            _branch(context, stmt)
        case ast.With():
            blocks.with_statement(context, stmt)
        case ast.AnnAssign():
            assignments.annotated(context, stmt)
        case ast.While():
            loops.while_loop(context, stmt)
        case ast.Break() | ast.Continue():
            loops.jump(context, stmt)
        case ast.Return():
            _return(context, stmt)
        case ast.Assert():
            _assert(context, stmt)
        case ast.Raise():
            _raise(context, stmt)
        case ast.Delete():
            assignments.delete(context, stmt)
        case ast.Pass() | ast.Expr(ast.Constant()):
            pass
        case ast.Expr(value):
            effects = len(context.body)
            if isinstance(expressions.evaluate(context, value), (Value, Computed)) and len(context.body) == effects:
                raise KernelError("this value is not used", hint="Assign it to a local or to an element of an array.")
        case _:
            raise refusals.unsupported(stmt)


def _branch(context: Context, stmt: ast.If) -> None:
    test = expressions.condition(context, stmt.test)
    if test.constant is not None:
        translate(context, stmt.body if test.constant else stmt.orelse)
        return
    frame = context.frame
    before, bodies, ends = frame.scope, [], []
    chained = len(stmt.orelse) == 1 and isinstance(stmt.orelse[0], ast.If)
    for side in (stmt.body, stmt.orelse):
        frame.scope, frame.reachable = dict(before), True
        holds = context.known.assuming(test.expr if side is stmt.body else negate(test.expr))
        with holds, context.nested(0 if chained and side is stmt.orelse and context.depth else 1) as body:
            translate(context, side)
        bodies.append(tuple(body))
        ends += [frame.scope] if frame.reachable else []
    frame.scope, frame.reachable = merge_scopes(context.key(stmt), ends or [before]), bool(ends)
    match bodies:
        case [(Assert() as failure,), ()] if isinstance(stmt.body[0], ast.Raise):
            context.require(replace(failure, condition=negate(test.expr), span=context.span(stmt.test)))
        case [then, otherwise]:
            context.emit(If(test.expr, then, otherwise))
    if len(ends) == 2 and is_pure(test.expr):
        _choose_indices(context, stmt, test.expr, ends)


def _choose_indices(context: Context, stmt: ast.If, test: Expr, ends: list[Scope]) -> None:
    """After `if y < 0: y = 0`, an index stays a formula of the loops, whose range can be proved."""
    for name in sorted(ends[0].keys() & ends[1].keys()):
        match ends[0][name], ends[1][name]:
            case Definition(value=Value() as first) as one, Definition(value=Value() as second) as other:
                are_indices = all(side.weak and side.dtype is INT64 for side in (first, second))
                if one is not other and are_indices and is_pure(first.expr, second.expr):
                    context.define(name, stmt, Value(Select(test, first.expr, second.expr), weak=True))


def _message(context: Context, node: ast.expr) -> str:
    if isinstance(node, (ast.Constant, ast.Name)):
        with context.nested():
            if isinstance(text := expressions.evaluate(context, node), str):
                return text
    return ast.unparse(node)


def _assert(context: Context, stmt: ast.Assert) -> None:
    test = expressions.condition(context, stmt.test)
    if not test.constant:
        message = _message(context, stmt.msg) if stmt.msg else ast.unparse(stmt.test)
        context.require(Assert(test.expr, message, span=context.span(stmt.test)))


def _raise(context: Context, stmt: ast.Raise) -> None:
    error, args = (stmt.exc.func, stmt.exc.args) if isinstance(stmt.exc, ast.Call) else (stmt.exc, [])
    kind = error and expressions.evaluate(context, error)
    if not isinstance(kind, type) or kind not in _FAILURES:
        raise KernelError(f"a kernel can raise only {', '.join(each.__name__ for each in _FAILURES)}")
    context.require(Assert(FALSE, _message(context, args[0]) if args else "", _FAILURES[kind], span=context.span(stmt)))
    context.frame.reachable = False


def _hold_result(context: Context, stmt: ast.Return, thing: object, name: str) -> object:
    """Assign each part of a result to a hidden local, and give the same outline with their names in its place."""
    if isinstance(thing, tuple):
        return tuple(_hold_result(context, stmt, part, f"{name}_{n}") for n, part in enumerate(thing))
    if thing is not None:
        context.define(name, stmt, thing)
        return name
    return None


def _read_result(context: Context, outline: object) -> object:
    if isinstance(outline, tuple):
        return tuple(_read_result(context, part) for part in outline)
    if not isinstance(outline, str):
        return None
    merge = context.frame.scope[outline]
    assert isinstance(merge, Merge)
    merge.is_result = True
    return context.read(merge, context.frame.source.tree)


def _return(context: Context, stmt: ast.Return) -> None:
    frame = context.frame
    for outer in frame.enclosing:
        if isinstance(outer, OpenBlock) or outer.marked:
            what = "a block" if isinstance(outer, OpenBlock) else f"a {outer.marked} loop"
            raise KernelError(f"a return cannot leave {what}", hint="Keep the value in a local, and return it after.")
    thing = stmt.value and expressions.evaluate(context, stmt.value)
    name = f"{frame.source.name}_result"
    while name in frame.local_names:
        name += "_"
    outline = _hold_result(context, stmt, thing, name)
    frame.exits.append((frame.scope, outline, context.span(stmt)))
    context.emit(frame.leave)
    frame.reachable = False


def _start_unsure_locals(context: Context) -> None:
    for slot in dict.fromkeys(context.plan.slots.values()):
        match slot.first:
            case ((path, _, _), _) if slot.assigned and path == context.frame.path:
                context.emit(Store(slot.assigned, (), FALSE))
                context.emit(Store(slot.buffer, (), number(0, slot.buffer.dtype)))


def function_body(context: Context) -> object:
    """Translate the current frame's function, whose parameters are bound, and give what it returns."""
    frame, start = context.frame, len(context.body)
    tree = frame.source.tree
    frame.local_names = frozenset((*frame.scope, *assigned_names(tree.body)))
    rebinding.note_copies(context)
    _start_unsure_locals(context)
    *leading, last = tree.body
    translate(context, leading)
    if isinstance(last, ast.Return) and frame.reachable and not frame.exits:
        return last.value and expressions.evaluate(context, last.value)
    translate(context, [last])
    if not frame.exits:
        return None
    scopes = [scope for scope, _, _ in frame.exits]
    _, outline, first = frame.exits[0]
    for _, other, span in frame.exits:
        if other != outline:
            raise KernelError(f"{tree.name} must return the same number of values on every path", first, span)
    if frame.reachable and outline is not None:
        raise KernelError(
            f"{tree.name} returns a value here, but can also end without one", first, hint="Add a return."
        )
    context.body[start:] = resolve_jumps(context, context.body[start:], frame.leave, "returned")
    results = [{name: scope[name] for name in scope if name not in frame.local_names} for scope in scopes]
    frame.scope = merge_scopes(context.key(tree), results, always=results[0])
    return _read_result(context, outline)
