"""From a front end's raw statements to blocks."""

from kscript.ir.nodes import Function


def normalize(function: Function) -> Function:
    return function
