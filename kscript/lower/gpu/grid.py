"""That the blocks of a launch, which cannot wait for each other, have no need to."""

from dataclasses import replace

from kscript.analysis.accesses import commute, conflicting_pairs, uses_by_buffer
from kscript.analysis.conflicts import free_loops
from kscript.analysis.inits import init_depth, init_nest
from kscript.analysis.sites import Path, Site, Unproved, sites
from kscript.analysis.storage import sharing_depth
from kscript.analysis.validate import validate
from kscript.arith.convert import to_poly
from kscript.arith.poly import product
from kscript.errors import ScheduleError
from kscript.ir.launches import BLOCK_AXES, host_can_evaluate
from kscript.ir.nodes import Body, Const, For, Function, LoopKind, Stmt, Unravel, Var
from kscript.ir.traverse import find, rewrite_statements

_REORDER = "Reorder the loops so that those bound to blockIdx are outermost, or use fission to make two launches."


def _root_depth(path: Path) -> int:
    return next((depth for depth, level in enumerate(path) if level.kind is LoopKind.THREAD), len(path))


def _block_depths(path: Path) -> list[int]:
    return [depth for depth, level in enumerate(path) if level.thread_axis in BLOCK_AXES]


def launch_inits_first(function: Function) -> Function:
    """An init that several blocks would have to share becomes a launch of its own."""
    for site in sites(function):
        depth = _root_depth(site.path)
        if site.block.init and depth < init_depth(site) <= max(_block_depths(site.path), default=-1):
            moved = _with_init_before(function, site, depth)
            try:
                validate(function, moved)
            except Unproved as reason:
                problem = f'the init of block "{site.block.name}" needs a launch of its own, but {reason.message}'
                raise ScheduleError(problem, *reason.spans, hint=_REORDER) from None
            return launch_inits_first(moved)
    return function


def _with_init_before(function: Function, site: Site, depth: int) -> Function:
    def rule(stmt: Stmt) -> Stmt | tuple[Stmt, ...]:
        if isinstance(stmt, For) and stmt.var is site.path[depth].var:
            return init_nest(site, depth), stmt
        return replace(site.block, init=()) if stmt is site.block else stmt

    return replace(function, body=rewrite_statements(function.body, rule))


def check_blocks_are_independent(function: Function) -> None:
    """Lowering runs the loops over blocks outermost in their launch, wherever they stand. Inits must be hoisted."""
    grids: dict[Var, list[Var]] = {}
    is_inner = False
    for site in sites(function):
        depths, root = _block_depths(site.path), _root_depth(site.path)
        levels = [site.path[depth] for depth in depths]
        loops = [level.var for level in levels]
        if len({level.thread_axis for level in levels}) < len(levels):
            raise ScheduleError(
                f'block "{site.block.name}" is inside two loops that are bound to the same blockIdx axis'
            )
        if root < len(site.path) and (first := grids.setdefault(site.path[root].var, loops)) != loops:
            odd = next(loop for loop in (*first, *loops) if (loop in first) != (loop in loops))
            problem = f"loop {odd.name} is bound to blockIdx, but holds only part of the launch that it is in"
            raise ScheduleError(problem, hint=_REORDER)
        is_inner |= bool(depths) and any(
            level.kind is not LoopKind.THREAD and level.index is None for level in site.path[root : depths[-1]]
        )
    if is_inner:
        _check_across_serial_loops(function)


def _check_across_serial_loops(function: Function) -> None:
    for uses in uses_by_buffer(function).values():
        for first, second in conflicting_pairs(uses):
            root, updates = _root_depth(first.path), (first.touch.update, second.touch.update)
            if root >= min(len(first.path), len(second.path)) or first.path[root].var is not second.path[root].var:
                continue
            if commute(first, second) and all(update and update.atomic for update in updates):
                continue
            free = free_loops(first, second, max(root, sharing_depth(function, uses))) or ()
            for loop in (first.path[depth].var for depth in _block_depths(first.path)):
                if loop in free:
                    problem = (
                        f"blocks of loop {loop.name} would have to wait for each other to use {first.touch.buffer.name}"
                    )
                    raise ScheduleError(problem, first.touch.span, second.touch.span, hint=_REORDER)


def unfuse_blocks(function: Function) -> Function:
    """Where blockIdx.x is a whole fused loop, make its parts loops again, so that no index needs a division."""

    def unfused(body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            match stmt:
                case For(var, Const(0), stop, (Unravel(index, parts, extents, inner),), thread_axis="blockIdx.x") if (
                    index is var and to_poly(stop) == product(list(map(to_poly, extents)))
                ):
                    for part, extent in zip(parts[::-1], extents[::-1], strict=True):
                        inner = (replace(stmt, var=part, stop=extent, body=inner),)
                    result += inner if host_can_evaluate(*extents) else (stmt,)
                case For(kind=LoopKind.SERIAL):
                    result.append(replace(stmt, body=unfused(stmt.body)))
                case _:
                    result.append(stmt)
        return tuple(result)

    return replace(function, body=unfused(function.body)) if find(Unravel, function.body) else function
