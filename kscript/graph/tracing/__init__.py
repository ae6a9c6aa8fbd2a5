"""Turns numpy code into a graph by running it on stand-ins for arrays."""

from kscript.graph.tracing import arithmetic, composites, indexing, products, reductions, shapes  # noqa: F401 (they register)
from kscript.graph.tracing.trace import Trace, TraceError
from kscript.graph.tracing.tracer import Tracer, lift, traced

__all__ = ["Trace", "TraceError", "Tracer", "lift", "traced"]
