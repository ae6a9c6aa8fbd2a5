"""The IR of one variant of a kernel: with its arguments' strides, scheduled for a class of sizes, and safe in place."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kscript.ir.nodes import Assert, Buffer, Const, Function, Var
from kscript.runtime.arguments import Aliases, Layout
from kscript.target import Target


def buffer_at(function: Function, position: int) -> Buffer:
    buffer = function.params[position].value
    assert isinstance(buffer, Buffer)
    return buffer


def with_layouts(function: Function, layouts: Sequence[Layout]) -> Function:
    strided = {}
    for position, steps in enumerate(layouts):
        if steps is not None:
            buffer = buffer_at(function, position)
            strides = (
                Var(f"{buffer.name}_stride_{axis}", role="scalar") if step is None else Const(step)
                for axis, step in enumerate(steps)
            )
            strided[buffer] = replace(buffer, strides=tuple(strides))
    if not strided:
        return function
    from kscript.analysis.rewrite import with_buffers

    return with_buffers(function, strided)


def size_class_of(function: Function, target: Target, sizes: Mapping[Var, int]) -> str:
    """A name for the sizes that share a schedule with these."""
    if not function.auto:
        return ""
    from kscript.auto import plan

    return repr(plan.size_class(function, target, dict(sizes))[0])


def scheduled_for(function: Function, target: Target, sizes: Mapping[Var, int]) -> Function:
    """The schedule for these sizes, or for large ones where they are missing. It declines other classes of sizes."""
    if not function.auto:
        return function
    from kscript.auto import plan

    key, conditions = plan.size_class(function, target, dict(sizes))
    scheduled = plan.schedule(function, target, key)
    declines = (Assert(condition, "", "decline") for condition in conditions)
    return replace(scheduled, requires=(*declines, *scheduled.requires))


def every_schedule(function: Function, target: Target) -> list[Function]:
    """One for each class of sizes. Each is right at any size."""
    from kscript.auto import plan

    return [plan.schedule(function, target, key) for key in plan.size_classes(function, target)]


def unsafe_aliases(function: Function, aliases: Aliases) -> Aliases:
    """Those for which the kernel might read a cell of the input after writing it as the output."""
    if not aliases:
        return ()
    from kscript.analysis.aliasing import safe_in_place

    return tuple(pair for pair in aliases if not safe_in_place(function, *(buffer_at(function, at) for at in pair)))
