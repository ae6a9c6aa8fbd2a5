"""From statements as people write them to blocks, so that scheduling never depends on how a loop was spelled."""

from kscript.analysis.bounds import refuse_certain_overruns
from kscript.analysis.inits import hoist_inits
from kscript.analysis.normalize.axes import bind_axes
from kscript.analysis.normalize.blocking import make_blocks
from kscript.analysis.normalize.fills import merge_fills
from kscript.analysis.normalize.naming import assign_names
from kscript.analysis.normalize.scratch import privatize_scratch
from kscript.analysis.normalize.unwritten import refuse_unwritten_reads
from kscript.analysis.normalize.updates import find_reductions, mark_arg_reductions
from kscript.analysis.races import races
from kscript.analysis.sites import Unproved
from kscript.analysis.validate import check_nesting
from kscript.errors import KernelError
from kscript.ir.nodes import For, Function
from kscript.ir.traverse import find


def normalize(raw: Function) -> Function:
    """The blocked form of a kernel. Raises `KernelError` for what is provably wrong with it."""
    try:
        function = mark_arg_reductions(privatize_scratch(make_blocks(raw)))
        function = assign_names(merge_fills(find_reductions(bind_axes(function))))
        hoisted = hoist_inits(function)
        refuse_certain_overruns(hoisted)
        refuse_unwritten_reads(hoisted)
        check_nesting(hoisted)
    except Unproved as reason:
        raise KernelError(reason.message, *reason.spans, hint=reason.hint) from None
    for race in races(hoisted):
        loop = next(loop for loop in find(For, hoisted.body) if loop.var is race.loop)
        raise KernelError(
            f"loop {loop.name} cannot be {loop.kind.value}: {race.reason.message}",
            loop.span,
            *race.reason.spans,
            hint="Write range() instead: a plain call uses threads and vectors wherever they are safe, sums included.",
        )
    return function
