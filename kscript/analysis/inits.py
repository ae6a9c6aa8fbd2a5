"""Turns each init into a block of its own, just before the outermost loop that feeds its reduction."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

from kscript.analysis.sites import CACHE_SIZE, Level, Site, Unproved, feeding, nest_sites, root_context, site_of
from kscript.arith.convert import to_expr
from kscript.arith.intervals import Context
from kscript.ir.nodes import Block, Body, Expr, For, Function, Stmt, Unravel, Var
from kscript.ir.traverse import map_expressions, substitution, variables


def reduction_loops(site: Site) -> set[Var]:
    return feeding(site.path, (site.bindings[axis.var] for axis in site.block.axes if axis.kind == "R"))


def init_depth(site: Site) -> int:
    """How many levels are around the block's init."""
    reducing = reduction_loops(site)
    return next((n for n, level in enumerate(site.path) if not reducing.isdisjoint(level.ranges)), len(site.path))


def spatial_copy(site: Site, depth: int, block: Block, suffix: str, dropped: Collection[Var]) -> Stmt:
    """`block`, which is bound to the loops of `site`, under copies of those from `depth` on that are not `dropped`."""
    inner = site.path[depth:]
    copies = {var: Var(var.name + suffix) for level in inner for var in level.ranges if var not in dropped}
    rename = substitution(copies)

    def copy(expr: Expr) -> Expr:
        if crossed := sorted(var.name for var in variables(expr) if var in dropped):
            raise Unproved(
                f'the cells that block "{site.block.name}" reduces into would depend on its reduction loop {crossed[0]}'
            )
        return rename(expr)

    guard = tuple(condition for condition in block.guard if variables(condition).isdisjoint(dropped))
    nest = map_expressions(replace(block, guard=guard), copy)
    for level in reversed(inner):
        if level.index is not None and level.index.variables.isdisjoint(dropped):
            extents = tuple(copy(to_expr(stop)) for _, stop in level.ranges.values())
            nest = Unravel(copy(to_expr(level.index)), tuple(copies[part] for part in level.ranges), extents, (nest,))
            continue
        for var, (start, stop) in reversed(level.ranges.items()):
            if var in copies:
                bounds = copy(to_expr(start)), copy(to_expr(stop))
                nest = For(copies[var], *bounds, (nest,), level.kind, level.thread_axis)
    return nest


def init_nest(site: Site, depth: int) -> Stmt:
    """The block's init in loops of its own, to go at `depth`."""
    block = site.block
    axes = tuple(axis for axis in block.axes if axis.kind != "R")
    init = Block(f"{block.name}_init", axes, block.init, guard=block.guard, span=block.span)
    return spatial_copy(site, depth, init, "_init", reduction_loops(site))


@lru_cache(CACHE_SIZE)
def _parts(site: Site) -> tuple[Var | Block, Stmt, Block]:
    """What the init goes before, the init, and the block without it."""
    depth = init_depth(site)
    if site.unmarked is not site:  # The same init under new marks needs no new proofs.
        anchor, init, update = _parts(site.unmarked)
        return anchor, _with_marks(init, {f"{level.var.name}_init": level for level in site.path[depth:]}), update
    anchor = site.path[depth].var if depth < len(site.path) else site.block
    return anchor, init_nest(site, depth), replace(site.block, init=())


def _with_marks(init: Stmt, levels: dict[str, Level]) -> Stmt:
    if not isinstance(init, (For, Unravel)):
        return init
    init = replace(init, body=(_with_marks(init.body[0], levels),))
    if isinstance(init, For) and (level := levels.get(init.name)):
        return replace(init, kind=level.kind, thread_axis=level.thread_axis)
    return init


@lru_cache(CACHE_SIZE)
def _hoist_nest(nest: Stmt, root: Context) -> Body:
    inits: dict[Var | Block, list[Stmt]] = {}
    updates: dict[Block, Block] = {}
    for site in nest_sites(nest, root):
        if site.block.init:
            anchor, init, updates[site.block] = _parts(site)
            inits.setdefault(anchor, []).append(init)

    def visit(stmt: Stmt) -> Body:
        if isinstance(stmt, Block):
            return (*inits.get(stmt, ()), updates.get(stmt, stmt))
        assert isinstance(stmt, (For, Unravel))
        body = tuple(new for child in stmt.body for new in visit(child))
        return (*inits.get(stmt.var if isinstance(stmt, For) else stmt.parts[0], ()), replace(stmt, body=body))

    return visit(nest) if inits else (nest,)


@lru_cache(8)
def hoist_inits(function: Function) -> Function:
    root = root_context(function.requires)
    body = tuple(stmt for nest in function.body for stmt in _hoist_nest(nest, root))
    return function if body == function.body else replace(function, body=body)


def hoisted_site(site: Site) -> Site:
    """Where the block's body stands once its init is hoisted."""
    return site_of(_parts(site)[2], site.path, site.root) if site.block.init else site
