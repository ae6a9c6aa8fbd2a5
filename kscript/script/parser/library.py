"""Calls that are served by `script.routines`."""

import ast
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from kscript.errors import KernelError
from kscript.ir.promotion import Value
from kscript.script import routines
from kscript.script.parser import inlining
from kscript.script.parser.context import Context
from kscript.script.source import source_of

_source_of = cache(source_of)
_FILES = {function.__code__.co_filename for function in routines.FUNCTIONS}


def run(routine: Callable[..., Any], context: Context, node: ast.Call, /, *args: object, **keywords: object) -> object:
    """An error points at the call, since the routine is not the user's code."""
    try:
        return inlining.call_helper(context, node, _source_of(routine), (args, keywords))
    except KernelError as error:
        if context.frame.source.file in _FILES:
            raise
        raise context.error(f"in this call of {ast.unparse(node.func)} in a kernel: {error.message}", node) from None


def _need(_: Context, node: ast.Call, condition: object, problem: str) -> None:
    if not (isinstance(condition, Value) and condition.constant):
        raise KernelError(problem)


HANDLERS: dict[object, Callable[..., object]] = {
    **{function: partial(run, routine) for function, routine in routines.ROUTINES.items()},
    **{helper: partial(run, helper) for helper in routines.FUNCTIONS},
    routines.shapes.need: _need,
}
