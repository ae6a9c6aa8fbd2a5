"""The passes for a CPU, in their order."""

from dataclasses import replace

from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import Buffer, For, Function, LoopKind
from kscript.ir.program import Program
from kscript.ir.traverse import find
from kscript.lower.accumulators import keep_totals_in_registers
from kscript.lower.checks import hoist_checks
from kscript.lower.choices import load_eagerly, merge_branches
from kscript.lower.costs import with_work
from kscript.lower.crossings import turn_crossed_rows
from kscript.lower.frame import Frame
from kscript.lower.guards import hoist_guards
from kscript.lower.inference import infer_kinds
from kscript.lower.interleave import interleave_stores
from kscript.lower.kinds import settle_kinds, shape_loops, why_scalar
from kscript.lower.memory import lay_out_temporaries, place_temporaries
from kscript.lower.narrow import narrow_integers
from kscript.lower.offsets import count_offsets
from kscript.lower.overcompute import overcompute
from kscript.lower.peeling import peel_first_steps
from kscript.lower.positions import narrow_positions
from kscript.lower.privates import bind_scalars, give_lanes
from kscript.lower.searches import skip_ahead
from kscript.lower.simplify import simplify
from kscript.lower.temporaries import allocate_temporaries
from kscript.lower.transposes import transpose_tiles
from kscript.lower.unblock import bind_digits, unblock_outer_fuses_apart
from kscript.lower.vectorize import vectorize
from kscript.lower.versions import make_versions
from kscript.lower.windows import slide_windows
from kscript.target import Target


def lower(function: Function, target: Target, may_alias: frozenset[Buffer] = frozenset()) -> Program:
    """`may_alias` are the parameters that may be the same array as another."""
    with deep_recursion():
        frame = Frame.of(function, may_alias)
        scope = frame.scope
        body = slide_windows(allocate_temporaries(frame.function))
        body = simplify(unblock_outer_fuses_apart(body), scope)
        body = lay_out_temporaries(body, target)
        body = hoist_guards(merge_branches(count_offsets(body, scope)), scope)
        body = hoist_checks(settle_kinds(body), scope)
        body = skip_ahead(infer_kinds(body, scope, target), scope, target)
        body = peel_first_steps(body, scope)
        body = shape_loops(narrow_integers(body), scope, target)
        body = with_work(body, scope, target)
        body = narrow_positions(body, scope)
        body = keep_totals_in_registers(body, scope, target)
        body = overcompute(body, scope, target)
        body = make_versions(body, scope, target)
        body = transpose_tiles(body, scope, target)
        body = load_eagerly(body, scope)
        body = turn_crossed_rows(vectorize(body, scope, target, may_alias), scope)
        body = give_lanes(bind_scalars(bind_digits(body)))
        program = frame.program(place_temporaries(body, scope))
        return replace(program, body=interleave_stores(program.body))


def scalar_loops(function: Function) -> dict[str, str]:
    """The names of the loops that are marked as vectorized but will not be vector code, each with the reason."""
    marked = (loop for loop in find(For, function.body) if loop.kind is LoopKind.VECTORIZED)
    return {loop.name: reason for loop in marked if (reason := why_scalar(loop))}
