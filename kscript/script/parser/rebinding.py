"""`u = u + step` in a loop. A name stands for one array, so the new values go into the old memory, if none can tell."""

import ast
from collections.abc import Iterator

from kscript.arith.convert import to_poly
from kscript.ir.nodes import Buffer
from kscript.script.parser import arrays
from kscript.script.parser.context import Context
from kscript.script.parser.flow import Binding, Definition, Merge
from kscript.script.parser.values import Array, Computed


def _reaching(binding: Binding) -> Iterator[object]:
    seen: set[Binding | None] = {binding}
    pending = [binding]
    while pending:
        if isinstance(current := pending.pop(), Definition):
            yield current.value
        elif isinstance(current, Merge):
            pending += [each for each in current.inputs if each and each not in seen]
            seen.update(current.inputs)


def _holds(thing: object, buffer: Buffer) -> bool:
    if isinstance(thing, tuple):
        return any(_holds(part, buffer) for part in thing)
    return isinstance(thing, Array) and thing.buffer is buffer


def _is_private(context: Context, thing: object, names: int) -> bool:
    """Whether it is a whole temporary that just so many names stand for."""
    if not isinstance(thing, Array) or thing.locate or thing.buffer in context.parameters | context.iterated:
        return False
    bindings = (binding for frame in context.frames for binding in frame.scope.values())
    return sum(_holds(tuple(_reaching(binding)), thing.buffer) for binding in bindings) == names


def overwrite(context: Context, target: ast.Name, thing: object) -> bool:
    """Assign an array to a name by filling the array that it has. False if that could differ from Python."""
    binding = context.frame.scope.get(target.id)
    if not isinstance(thing, (Array, Computed)) or not isinstance(binding, Merge) or len(context.frames) > 1:
        return False
    if None in binding.inputs or len(reaching := list(_reaching(binding))) != 1:
        return False
    (old,) = reaching
    if not isinstance(old, Array) or (old.dtype, *map(to_poly, old.shape)) != (thing.dtype, *map(to_poly, thing.shape)):
        return False
    if not _is_private(context, old, 1) or not (isinstance(thing, Computed) or _is_private(context, thing, 0)):
        return False
    context.read(binding, target)
    arrays.assign(context, old, thing, context.span(target))
    return True
