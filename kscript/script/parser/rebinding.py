"""Names that stand for different arrays on different paths, as after `u = u + step` or `u, v = v, u` in a loop.

Loops can be analysed only on known buffers, so such a name gets a buffer of its own, and assigning to it copies. That
differs from Python only if something is written while another name shares it, which `check` refuses.
"""

import ast
from collections.abc import Hashable, Iterator, Sequence

from kscript.arith.convert import to_poly
from kscript.errors import KernelError, Span
from kscript.ir.containers import ContainerType
from kscript.ir.nodes import Buffer, Load, Store, Var
from kscript.script.parser import array_calls, arrays, containers, temporaries
from kscript.script.parser.context import Context, Copy, Moment, Node
from kscript.script.parser.flow import Binding, Definition, Holder, reaching
from kscript.script.parser.liveness import live_after
from kscript.script.parser.values import Array, Computed, Container, Method, describe, whole
from kscript.te.loops import nest


def _buffers(thing: object) -> list[Buffer]:
    if isinstance(thing, (tuple, Method)):
        return [buffer for part in (thing if isinstance(thing, tuple) else [thing.owner]) for buffer in _buffers(part)]
    return [thing.buffer] if isinstance(thing, (Array, Container)) else []


def _type_name(thing: object) -> str:
    if isinstance(thing, Container) and not thing.part:
        return f"a {thing.buffer.container}"
    return describe(thing) + (f" of {thing.dtype}" if isinstance(thing, (Array, Computed)) else "")


def _new_storage(context: Context, name: str, node: ast.expr, model: Array | Computed | Container) -> Array | Container:
    context.target_names[node] = (name,)
    if isinstance(model, Container):
        assert model.buffer.container is not None
        return containers.new(context, node, model.buffer.container.kind, model.buffer.container)
    temporaries.declare(context, buffer := Buffer(name, model.dtype, model.shape))
    return whole(buffer)


def _require_shape(context: Context, storage: Array, thing: Array | Computed, span: Span) -> None:
    for wanted, given in zip(storage.shape, thing.shape, strict=True):
        problem = "in a loop or a branch, a name must keep its shape"
        arrays.require_equal(context, span, to_poly(wanted), to_poly(given), problem)


def _fill(context: Context, node: ast.expr, storage: Array | Container, thing: object) -> None:
    span = context.span(node)
    if isinstance(storage, Container):
        containers.clear(context, node, storage)
        containers.extend(context, node, storage, thing)
        return
    assert isinstance(thing, (Array, Computed))
    _require_shape(context, storage, thing, span)
    arrays.overwrite(context, storage, thing, span)


def hold(context: Context, holder: Holder, place: Node, thing: object) -> object:
    """Copy what is assigned into the name's own storage, and give that."""
    if not isinstance(thing, (Array, Computed, Container)):
        return thing
    node, span = ast.copy_location(ast.Constant(None), place), context.span(place)
    if holder.first not in context.held:
        context.held[holder.first] = (
            containers.new(context, node, "List", ContainerType(thing.dtype))
            if holder.any_length and not isinstance(thing, Container)
            else _new_storage(context, holder.name, node, thing),
            _type_name(thing),
        )
    storage, wanted = context.held[holder.first]
    if _type_name(thing) != wanted:
        hint = "Convert one of them, as with .astype(...), or use another name."
        problem = KernelError(f"this is {_type_name(thing)}, but on another path it is {wanted}", span, hint=hint)
        context.elements.mismatch = context.elements.mismatch or problem
    elif thing != storage:
        _fill(context, node, storage, thing)
        context.frame.copies.append(Copy(holder.name, storage.buffer, _buffers(thing), span))
    return storage


def held(context: Context, holder: Holder, place: Node) -> object:
    """What a read gives. None until the translation has met an assignment."""
    storage, _ = context.held.get(holder.first, (None, ""))
    if storage and holder.any_length:
        return array_calls.converted(context, ast.copy_location(ast.Constant(None), place), storage)
    return storage


def _storage(context: Context, target: ast.expr) -> Array | Container | None:
    holder = context.holder(context.key(target, target.id), target.id) if isinstance(target, ast.Name) else None
    return context.held[holder.first][0] if holder and holder.first in context.held else None


def swapped(context: Context, targets: Sequence[ast.expr], things: tuple[object, ...]) -> tuple[object, ...]:
    """Do `u, v = v, u` in one pass, and give each name's own storage to assign. Anything else stays as it is."""
    match tuple(_storage(context, target) for target in targets):
        case (Array() as u, Array() as v) if things == (v, u) and u != v and _type_name(u) == _type_name(v):
            span, at = context.span(targets[0]), tuple(Var(f"i{axis}") for axis in range(len(u.shape)))
            _require_shape(context, u, v, span)
            saved = context.new_scalar("saved", u.dtype)
            moves = (saved, (), u.load(at)), (u.buffer, at, v.load(at)), (v.buffer, at, Load(saved, ()))
            for stmt in nest(list(at), u.shape, tuple(Store(*move, span) for move in moves)):
                context.emit(stmt)
            for target, new, old in zip(targets, (u, v), (v, u), strict=True):
                context.frame.copies.append(Copy(ast.unparse(target), new.buffer, [old.buffer], span))
            return u, v
    return things


def kept_from(context: Context, targets: Sequence[ast.expr], node: ast.expr, thing: object) -> object:
    """`thing`, or a copy if assigning to `targets` would overwrite it."""
    if isinstance(thing, tuple):
        return tuple(kept_from(context, targets, node, part) for part in thing)
    names = [part for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]
    overwritten = _buffers(tuple(_storage(context, name) for name in names))
    if not isinstance(thing, (Array, Container)) or thing.buffer not in overwritten:
        return thing
    copy = _new_storage(context, "saved", ast.copy_location(ast.Constant(None), node), thing)
    _fill(context, node, copy, thing)
    context.frame.copies.append(Copy("", copy.buffer, [thing.buffer], context.span(node)))
    return copy


def note_copies(context: Context, stmt: ast.stmt | None = None) -> None:
    """Remember who could notice the copies that `stmt` has just made, or else the head of a loop or function."""
    *callers, frame = context.frames
    if not frame.copies:
        return
    live = set(live_after(frame.source.tree)[stmt] if stmt else frame.scope)
    if isinstance(stmt, ast.Return):
        live = frame.scope.keys() - frame.local_names  # the parts of the result
    live -= {copy.name for copy in frame.copies}
    if callers or not isinstance(stmt, ast.Return):
        outer = [binding for caller in callers for binding in caller.scope.values()]
        here = [binding for name, binding in frame.scope.items() if name in live]
        context.moments.append(Moment(frame.copies, here, outer, set(context.iterated)))
    frame.copies = []


def _holding(bindings: Sequence[Binding], buffer: Buffer) -> Iterator[Definition]:
    return (found for binding in bindings for found in reaching(binding) if buffer in _buffers(found.value))


def needing_copies(context: Context) -> set[Hashable]:
    """Assignments such as `before = u`, whose array is overwritten while their name is still to be read."""
    return {
        definition.key
        for moment in context.moments
        for copy in moment.copies
        for definition in _holding(moment.live, copy.target)
        if copy.name and not isinstance(definition.value, (tuple, Method))
    }


def _refusal(copy: Copy, problem: str) -> KernelError:
    hint = "Give each name an array of its own with .copy(), or write in place, as in `u[:] = ...`."
    return KernelError(f"in a loop or a branch, this assignment copies the array, but {problem}", copy.span, hint=hint)


def _is_shared(context: Context, moment: Moment, source: Buffer) -> bool:
    takers = [copy for copy in moment.copies if source in copy.sources]
    is_given = source in context.parameters or (source.container is not None and source not in context.made)
    users = _holding([*moment.live, *moment.outer], source)
    return is_given or len(takers) > 1 or source in moment.iterated or any(users)


def check(context: Context) -> None:
    copies = [(moment, copy) for moment in context.moments for copy in moment.copies]
    shared: dict[Buffer, Copy] = {}  # what Python would reach by two names, with the copy that parts them
    for moment, copy in copies:
        if copy.name and (copy.target in moment.iterated or any(_holding(moment.live, copy.target))):
            raise _refusal(copy, f"a loop or a tuple still needs the one that {copy.name} stood for")
        for source in copy.sources:
            if _is_shared(context, moment, source):
                twins = [other for other in context.parameters if other.dtype is source.dtype]  # may be one array
                shared = dict.fromkeys((source, copy.target, *twins * (source in twins)), copy) | shared
    pending = list(shared)
    for buffer in pending:
        if buffer in context.written or buffer.container:
            raise _refusal(shared[buffer], f"it has another name or is an argument, and {buffer.name} is written")
        for _, copy in copies:
            if buffer in copy.sources and copy.target not in shared:
                shared[copy.target] = shared[buffer]
                pending.append(copy.target)
