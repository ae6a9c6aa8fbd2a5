"""A nest that is attention on 16-bit floats becomes one launch."""

from kscript.analysis.sites import Unproved
from kscript.auto.gpu.binding import rows_are_aligned
from kscript.auto.nest import Nest
from kscript.auto.planner import Planner
from kscript.errors import ScheduleError
from kscript.ir.nodes import Call, For
from kscript.ir.tensor_cores import ATTENTION, ATTENTION_DEPTH, best_product
from kscript.ir.traverse import all_expressions, find
from kscript.lower.frame import Frame
from kscript.lower.gpu.attention.formulas import attention_in
from kscript.lower.gpu.leaves import open_blocks
from kscript.lower.gpu.swizzle import CHUNK, WIDEST_PANEL
from kscript.lower.temporaries import allocate_temporaries


def fuse_attention(plan: Planner, nest: Nest) -> bool:
    nodes = list(all_expressions([nest.loop]))
    has_softmax = any(isinstance(node, Call) and node.name == "exp" for node in nodes)
    if not nest.depth and has_softmax and any(node.dtype.bits == 16 for node in nodes) and best_product(plan.target):
        with plan.all_or_nothing():
            _tensorize(plan, nest)
            return True
    return False


def _tensorize(plan: Planner, nest: Nest) -> None:
    plan.sch.tensorize(nest.chain[-1].name, ATTENTION)
    body = open_blocks(allocate_temporaries(Frame.of(plan.sch.function, frozenset()).function))
    try:
        found = attention_in(next(loop for loop in find(For, body) if loop.var is nest.loop.var))
    except Unproved as reason:
        raise ScheduleError(reason.message) from None
    # Lowering sizes its tiles, and widens its copies, by what these answers tell it.
    lengths = dict.fromkeys((found.dot.extent, found.mix.width or found.dot.extent))
    if any(plan.at_least(n, WIDEST_PANEL + 1) and plan.at_least(n, ATTENTION_DEPTH + 1, False) for n in lengths):
        raise ScheduleError("its vectors are too long for the tiles")
    rows_are_aligned(plan, (each for each in nest.arrays if each.touch.buffer.dtype is found.value.dtype), CHUNK)
