"""Checks what `ks.reads` and `ks.writes` declare against the block's body."""

from collections.abc import Sequence
from dataclasses import replace

from kscript.analysis.accesses import Access, accesses
from kscript.analysis.sites import site_of
from kscript.arith.convert import to_poly
from kscript.arith.intervals import Context
from kscript.arith.poly import Poly
from kscript.arith.sets import follows
from kscript.errors import KernelError, Span
from kscript.ir.equality import equal
from kscript.ir.nodes import Block, Buffer, Expr, Var
from kscript.ir.traverse import substitution

Region = tuple[Buffer, tuple[tuple[Expr, Expr], ...], Span | None]


def _contains(region: Region, access: Access) -> bool:
    def within(index: Expr, value: Poly, start: Expr, stop: Expr) -> bool:
        low, high = to_poly(start), to_poly(stop)
        return equal(index, start) or (
            follows(value - low, access.context) and follows(high - 1 - value, access.context)
        )

    buffer, bounds, _ = region
    axes = zip(access.touch.indices, access.indices, bounds, strict=False)
    return buffer is access.touch.buffer and all(within(index, value, *ends) for index, value, ends in axes)


def check_declared(block: Block, reads: Sequence[Region] | None, writes: Sequence[Region] | None) -> None:
    """A block may read what it is declared to write. Where it has inner blocks, they answer for themselves."""
    over_axes = substitution({axis.binding: axis.var for axis in block.axes if isinstance(axis.binding, Var)})

    def own(regions: Sequence[Region] | None) -> list[Region]:
        return [(b, tuple((over_axes(lo), over_axes(hi)) for lo, hi in ends), at) for b, ends, at in regions or ()]

    written = {access.touch.buffer for access in accesses(site_of(block, (), Context()).domain) if access.touch.writes}
    for body in (block.init, block.body):
        for access in accesses(site_of(replace(block, body=body), (), Context()).domain):
            touch = access.touch
            declared = writes if touch.writes else reads
            is_local = touch.private_depth is not None or not touch.indices
            if declared is None or is_local or (not touch.writes and writes is None and touch.buffer in written):
                continue
            if not any(_contains(region, access) for region in own(declared) + own(None if touch.writes else writes)):
                verb = "writes" if touch.writes else "reads"
                raise KernelError(
                    f'block "{block.name}" {verb} cells of {touch.buffer.name} that its ks.{verb} leaves out',
                    *(span for buffer, _, span in declared if buffer is touch.buffer),
                    touch.span,
                    hint=f"Correct ks.{verb}, or remove it: regions are inferred from the body.",
                )
