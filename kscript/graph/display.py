"""A graph as text and as a picture. Both have a row for each operation, with the kernels that compute it."""

from collections import defaultdict
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from kscript.graph.kernels import FusedKernel
from kscript.graph.nodes import Constant, Node, Operation
from kscript.graph.steps import View

if TYPE_CHECKING:
    from kscript.graph.graph import Graph

_ROW, _CHARACTER, _MARGIN = 24, 7.3, 90  # pixels
_COLOURS = ("#dbeafe", "#dcfce7", "#fef3c7", "#fce7f3", "#ede9fe", "#cffafe")
_NO_KERNEL = "#f3f4f6"


class _Row(NamedTuple):
    node: Node
    formula: str
    remark: str
    kernel: int | None


def _rows(graph: "Graph") -> tuple[list[_Row], list[str]]:
    """The rows of the operations, and the names of the outputs."""
    kernels: dict[Node, list[int]] = defaultdict(list)
    for number, kernel in enumerate(graph.kernels):
        for operation in kernel.operations:
            kernels[operation].append(number)
    others = {
        node: "view" if isinstance(step, View) else "its own kernel"
        for step in graph.steps
        if not isinstance(step, FusedKernel)
        for node in step.outputs
    }
    numbers = {node: f"%{number}" for number, node in enumerate(graph.operations)}

    def name(node: Node) -> str:
        if isinstance(node, Constant):
            return str(node.value[()]) if not node.shape else f"constant {node.type}"
        return numbers.get(node, node.name)

    rows = []
    for node in graph.operations:
        attributes = node.attributes if isinstance(node, Operation) else {}
        arguments = [
            *map(name, node.inputs),
            *(f"{key}={value!r}" for key, value in attributes.items() if value is not None),
        ]
        homes = kernels[node]
        remark = f"kernel {', '.join(map(str, homes))}" if homes else others.get(node, "unused")
        formula = f"{name(node)}: {node.type} = {node.name}({', '.join(arguments)})"
        rows.append(_Row(node, formula, remark, homes[0] if homes else None))
    return rows, list(map(name, graph.outputs))


def text(graph: "Graph") -> str:
    rows, outputs = _rows(graph)
    width = min(max((len(row.formula) for row in rows), default=0), 100)
    heading = f"graph {graph.name}({', '.join(f'{node.name}: {node.type}' for node in graph.inputs)}):"
    lines = (f"    {row.formula:{width}}  # {row.remark}" for row in rows)
    return "\n".join([heading, *lines, f"    return {', '.join(outputs)}"])


def svg(graph: "Graph") -> str:
    """Boxes from top to bottom, coloured by kernel, with an arc from each value to its readers."""
    operations, outputs = _rows(graph)
    rows = [*(_Row(node, f"{node.name}: {node.type}", "input", None) for node in graph.inputs), *operations]
    boxes = [(f"{row.formula}  # {row.remark}", row.kernel, row.node.inputs) for row in rows]
    boxes.append((f"return {', '.join(outputs)}", None, graph.outputs))
    middles = {row.node: (number + 0.5) * _ROW for number, row in enumerate(rows)}
    width = _CHARACTER * (max(len(label) for label, _, _ in boxes) + 2)
    parts = []
    for number, (label, kernel, operands) in enumerate(boxes):
        middle, colour = (number + 0.5) * _ROW, _NO_KERNEL if kernel is None else _COLOURS[kernel % len(_COLOURS)]
        parts.append(f'<rect x="{_MARGIN}" y="{middle - 10}" width="{width:.0f}" height="20" rx="4" fill="{colour}"/>')
        parts.append(f'<text x="{_MARGIN + _CHARACTER}" y="{middle + 4}">{escape(label)}</text>')
        for start in (middles[operand] for operand in operands if operand in middles):
            bend = _MARGIN - min(_MARGIN, 8 + (middle - start) / 3)
            path = f"M{_MARGIN},{start + 3} C{bend:.0f},{start + 3} {bend:.0f},{middle - 3} {_MARGIN},{middle - 3}"
            parts.append(f'<path d="{path}" fill="none" stroke="#6b7280"/>')
    size = f'width="{_MARGIN + width:.0f}" height="{len(boxes) * _ROW}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">{"".join(parts)}</svg>'
    )
