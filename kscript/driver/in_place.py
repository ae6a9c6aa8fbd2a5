"""Elementwise kernels that read an input again after writing an output, when the two are one array."""

from dataclasses import replace

from kscript.analysis.normalize import normalize
from kscript.driver.kernel import Kernel
from kscript.driver.variants import buffer_at
from kscript.errors import KernelError
from kscript.ir.equality import equal
from kscript.ir.nodes import Block, Buffer, Function, Load, Store
from kscript.ir.traverse import all_expressions, find, replace_buffers
from kscript.runtime.arguments import Aliases
from kscript.script.parser import parse_raw
from kscript.script.source import source_from_text


def _is_elementwise(block: Block, buffers: set[Buffer]) -> bool:
    body = (*block.init, *block.body)
    accesses: list[Load | Store] = [expr for expr in all_expressions(body) if isinstance(expr, Load)]
    cells = [access.indices for access in (*accesses, *find(Store, body)) if access.buffer in buffers]
    return all(all(map(equal, cell, cells[0])) for cell in cells)


def merged(kernel: Kernel, aliases: Aliases) -> Function | None:
    """The kernel with each aliased input replaced by its output, or None if that is more likely a caller's mistake.

    It starts again from the source, because normalising has relied on the two being apart.
    """
    function = kernel.function
    for pair in aliases:
        buffers = {buffer_at(function, position) for position in pair}
        if not all(_is_elementwise(block, buffers) for block in find(Block, function.body)):
            return None
    try:
        raw = parse_raw(kernel.source or source_from_text(kernel.script()), function.fastmath, function.auto)
        if not equal(normalize(raw), function):  # something that the source captures has changed since
            return None
        outputs = {buffer_at(raw, source): buffer_at(raw, destination) for source, destination in aliases}
        return normalize(replace(raw, body=replace_buffers(raw.body, outputs)))
    except KernelError:
        return None
