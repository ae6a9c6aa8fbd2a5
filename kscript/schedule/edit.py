"""Edits to the loops of a kernel that leave the blocks' bodies alone."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from kscript.analysis.rewrite import Loops, blocks_in, fixed_names, loop_variables, loops_in, map_blocks, rename_loops
from kscript.analysis.sites import Site, Unproved, level_of, root_context, sites
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.intervals import Context
from kscript.ir.dtypes import INT64
from kscript.ir.names import Names
from kscript.ir.nodes import Block, Body, Buffer, Compare, Expr, For, Function, Stmt, Unravel, Var
from kscript.ir.traverse import map_bodies, map_expressions, map_operands, substitution


def path_to(kernel: Function, loop: For) -> Loops:
    """The loops around `loop`, and then itself."""

    def search(body: Body, around: Loops) -> Loops:
        for stmt in body:
            if isinstance(stmt, (For, Unravel)):
                if found := (*around, stmt) if stmt is loop else search(stmt.body, (*around, stmt)):
                    return found
        return ()

    if path := search(kernel.body, ()):
        return path
    owner = next(block for block in blocks_in(kernel.body) if loop in loops_in([block]))
    raise Unproved(
        f'loop {loop.name} is inside block "{owner.name}", whose statements stay as they are written',
        loop.span,
        hint="A loop is inside a block if it depends on data or has a break. It can still be marked, as by vectorize.",
    )


def context_in(kernel: Function, loops: Loops) -> Context:
    context = root_context(kernel.requires)
    for loop in loops:
        context = level_of(loop, context).context
    return context


def site_for(kernel: Function, block: Block | str) -> Site:
    name = block if isinstance(block, str) else block.name
    return next(site for site in sites(kernel) if site.block.name == name)


def replace_loop(kernel: Function, loop: For | Unravel, new: Stmt | Body) -> Function:
    return _edit_loop(kernel, loop.var if isinstance(loop, For) else loop.parts[0], lambda _: new)


def _edit_loop(kernel: Function, var: Var, change: Callable[[For | Unravel], Stmt | Body]) -> Function:
    def visit(body: Body) -> Body:
        at = next((n for n, stmt in enumerate(body) if var in loop_variables((stmt,))), None)
        if at is None:
            return body
        stmt = body[at]
        if isinstance(stmt, (For, Unravel)) and loop_variables((stmt,))[0] is var:
            new = change(stmt)
        else:
            new = map_bodies(stmt, visit)
        return (*body[:at], *(new if isinstance(new, tuple) else (new,)), *body[at + 1 :])

    return replace(kernel, body=visit(kernel.body))


def edit_body(kernel: Function, site: Site, depth: int, change: Callable[[Body], Body]) -> Function:
    """Change the list of statements that leads to `site` at `depth`."""
    if depth == 0:
        return replace(kernel, body=change(kernel.body))
    return _edit_loop(kernel, site.path[depth - 1].var, lambda loop: replace(loop, body=change(loop.body)))


def _positions(body: Body, names: Iterable[str]) -> list[int]:
    wanted = set(names)
    return [n for n, stmt in enumerate(body) if any(block.name in wanted for block in blocks_in([stmt]))]


def insert_before(kernel: Function, site: Site, depth: int, new: Stmt, names: Iterable[str]) -> Function:
    """Put `new` at `depth`, just before the first statement that holds one of the named blocks."""

    def change(body: Body) -> Body:
        at = min(_positions(body, names), default=0)
        return (*body[:at], new, *body[at:])

    return edit_body(kernel, site, depth, change)


def insert_after(kernel: Function, site: Site, depth: int, new: Stmt, names: Iterable[str]) -> Function:
    def change(body: Body) -> Body:
        at = max(_positions(body, names)) + 1
        return (*body[:at], new, *body[at:])

    return edit_body(kernel, site, depth, change)


def rebind(body: Body, values: Mapping[Var, Expr], guard: Iterable[Expr] = ()) -> Body:
    """Replace loop variables in bounds, bindings and guards, and add `guard` to every block."""
    substitute, extra = substitution(values), tuple(guard)

    def tidy(expr: Expr) -> Expr:
        if isinstance(expr, Compare):
            return map_operands(expr, tidy)
        return to_expr(to_poly(expr)) if expr.dtype is INT64 else expr

    def change(expr: Expr) -> Expr:
        return expr if (new := substitute(expr)) is expr else tidy(new)

    def visit(stmt: Stmt) -> Stmt:
        stmt = map_expressions(stmt, change)
        if isinstance(stmt, Block):
            return replace(stmt, guard=stmt.guard + extra) if extra else stmt
        assert isinstance(stmt, (For, Unravel))
        return replace(stmt, body=tuple(map(visit, stmt.body)))

    return tuple(map(visit, body))


def with_own_loops(body: Body, shared: Iterable[Var]) -> Body:
    """A copy of `body` in which the `shared` loops are new ones."""
    return rename_loops(body, {var: Var(var.name) for var in shared})


def only_blocks(stmt: Stmt, blocks: Iterable[Block]) -> Body:
    kept = set(blocks)
    return map_blocks((stmt,), lambda block, _: block if block in kept else None)


def fresh_name(kernel: Function, wanted: str) -> str:
    """A name for a new buffer and the block that fills it."""
    taken = [*(block.name for block in blocks_in(kernel.body)), *(var.name for var in loop_variables(kernel.body))]
    buffers = (buffer.name for buffer in (*kernel.arguments, *kernel.temporaries))
    return Names([*taken, *buffers, *fixed_names(kernel)]).fresh(wanted)


def with_temporaries(kernel: Function, *buffers: Buffer) -> Function:
    return replace(kernel, temporaries=(*kernel.temporaries, *buffers))


def whole_number(value: object, what: str, least: int = 1, most: int = 1 << 31) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise Unproved(f"{what} must be an integer from {least} to {most}, not {value!r}")
    return value
