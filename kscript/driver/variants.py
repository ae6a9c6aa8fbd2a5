"""The IR of one variant of a kernel: with its arguments' strides, scheduled for a class of sizes, and safe in place."""

import itertools
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kscript.driver.records import Record
from kscript.ir.nodes import Assert, Buffer, Const, Function, Var
from kscript.runtime.arguments import Aliases, Layout
from kscript.target import Target

_BUILDS_REMEMBERED = 64
_REMEMBERING_PACKAGES = ("kscript.analysis", "kscript.arith", "kscript.auto", "kscript.lower", "kscript.schedule")
_builds = itertools.count(1)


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


def size_class_of(
    function: Function, target: Target, sizes: Mapping[Var, int], records: Sequence[Record] = ()
) -> Hashable:
    """The key of the sizes that share a schedule with these. Sizes that are missing are large."""
    if not function.auto:
        return None
    from kscript.driver import tuned

    return tuned.size_class(function, target, sizes, records)


def size_classes(function: Function, target: Target, records: Sequence[Record] = ()) -> Sequence[Hashable]:
    if not function.auto:
        return [None]
    from kscript.driver import tuned

    return tuned.size_classes(function, target, records)


def scheduled_for(function: Function, target: Target, size_class: Any, exclusive: bool = True) -> Function:
    """A schedule is right at any size, but an `exclusive` one declines the sizes of other classes."""
    if not function.auto:
        return function
    from kscript.driver import tuned

    scheduled = tuned.history(function, target, size_class)[-1].function
    conditions = tuned.conditions(function, target, size_class) if exclusive else ()
    return replace(scheduled, requires=(*(Assert(each, "", "decline") for each in conditions), *scheduled.requires))


def unsafe_aliases(function: Function, aliases: Aliases) -> Aliases:
    """Those for which the kernel might read a cell of the input after writing it as the output."""
    if not aliases:
        return ()
    from kscript.analysis.aliasing import safe_in_place

    return tuple(pair for pair in aliases if not safe_in_place(function, *(buffer_at(function, at) for at in pair)))


def forget_old_analyses() -> None:
    """Analyses remember their answers by node, and so keep dropped kernels alive. Every so often they start afresh."""
    if next(_builds) % _BUILDS_REMEMBERED == 0:
        modules = [module for name, module in sys.modules.copy().items() if name.startswith(_REMEMBERING_PACKAGES)]
        for value in (value for module in modules for value in vars(module).copy().values()):
            if hasattr(value, "cache_clear") and value.cache_info().maxsize:
                value.cache_clear()
