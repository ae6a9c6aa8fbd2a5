"""From a function's source to a kernel's IR."""

from kscript.script.parser.kernel import parse, parse_raw

__all__ = ["parse", "parse_raw"]
