"""The two safeguards on sums of narrow integers."""

import ast

from kscript.ir import promotion
from kscript.ir.promotion import Value
from kscript.script.parser.context import Context


def _root_name(node: ast.expr) -> str | None:
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def find_totals(context: Context, target: ast.expr, value: ast.expr) -> None:
    """Note the additions through which `target` gets back to itself, as in `acc = acc + x[i]`."""
    name = _root_name(target)
    pending: list[tuple[ast.expr, tuple[ast.BinOp, int] | None]] = [(value, None)]
    parents: dict[ast.expr, tuple[ast.BinOp, int] | None] = {}
    while pending:
        node, place = pending.pop()
        if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Sub)):
            parents[node] = place
            pending += [(node.right, (node, 1)), (node.left, (node, 0))]
        elif type(node) is type(target) and _root_name(node) == name:
            while place is not None:
                context.totals[place[0]] = place[1]
                place = parents[place[0]]
            return


def _with_cast(term: ast.expr, wide: str) -> str:
    match term:
        case ast.BinOp(ast.BinOp(op=ast.Add() | ast.Sub()) as left, ast.Mult() | ast.Pow() as op, right):
            left_text = f"({_with_cast(left, wide)})"
        case ast.BinOp(left, op, right):
            left_text = _with_cast(left, wide)
        case _:
            return f"ks.{wide}({ast.unparse(term)})"
    if isinstance(right, ast.BinOp):
        right = ast.Name(_with_cast(right, wide) if isinstance(right.op, ast.Mult) else f"({_with_cast(right, wide)})")
    return ast.unparse(ast.BinOp(ast.Name(left_text), op, right))


def safeguard(context: Context, node: ast.BinOp, sides: list[Value]) -> None:
    """Widen a total that starts from a Python int, and refuse a product that wraps before a wider total gets it."""
    side = context.totals[node]
    term, term_node = sides[1 - side], node.left if side else node.right
    total = sides[side] = promotion.widened_for_sum(sides[side], term)
    if total.dtype.bits > term.dtype.bits and promotion.may_wrap_a_product(term.expr):
        raise context.error(
            f"this product is computed in {term.dtype}, so it wraps before it is added to the wider {total.dtype}",
            term_node,
            hint=f"Cast first: {_with_cast(term_node, total.dtype.name)}",
        )
