"""IR as Python text."""

from kscript.ir.printer.functions import expression, program, script, statements

__all__ = ["expression", "program", "script", "statements"]
