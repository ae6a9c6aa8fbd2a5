"""Two drawings, with matplotlib: timings against the machine's roofline, and the order in which loops visit cells."""

from collections.abc import Iterator, Mapping
from itertools import islice
from math import prod
from typing import Any

import numpy as np

from kscript.driver.benchmark import Timing
from kscript.driver.limits import machine_limits
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Block, Body, For, Function, Unravel, Var
from kscript.ir.traverse import statements

_MOST_ITERATIONS = 50_000
_MOST_NUMBERED_CELLS = 256


def axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("plots need matplotlib: pip install matplotlib", name=error.name) from None
    return pyplot.subplots(layout="constrained")[1]


def literal(text: str) -> str:
    return text.replace("$", r"\$")  # a pair of them would start a formula


def plot_roofline(timings: Mapping[str, Timing], dtype: str = "float32", ax: Any = None) -> Any:
    """Draw results of `ks.benchmark`, by name, under this machine's measured limits. Returns the matplotlib axes."""
    points = {}
    for name, timing in timings.items():
        if not timing.operations or not timing.bytes:
            raise ValueError(f"{name!r} has no count of floating-point operations, which only a kernel's timing has")
        points[name] = timing.operations / timing.bytes, timing.gflops
    ax, limits = axes(ax), machine_limits(dtype)
    marks = [limits.gflops / limits.cache_gbps, limits.gflops / limits.memory_gbps, *(x for x, _ in points.values())]
    span = np.geomspace(min(marks) / 4, max(marks) * 4, 400)
    for place, gbps, style in (("cache", limits.cache_gbps, "--"), ("memory", limits.memory_gbps, "-")):
        label = f"{gbps:.0f} GB/s from {place}"
        ax.loglog(span, np.minimum(span * gbps, limits.gflops), color="0.35", linestyle=style, label=label)
    for name, point in points.items():
        ax.scatter(*point, label=f"{literal(name)}: {point[1]:.3g} GFLOP/s", zorder=3)
    ax.set(xlabel="operations per byte of arguments", ylabel="GFLOP/s")
    ax.set_title(f"Roofline: {limits.gflops:.0f} GFLOP/s in {dtype}")
    ax.legend(loc="best", fontsize="small")
    ax.grid(color="0.9")
    return ax


def _visits(body: Body, block: Block, values: dict[Var, int]) -> Iterator[tuple[int, ...] | None]:
    """The block's axes each time that it runs, and None for each turn of a loop, so that the caller can count them."""
    for stmt in body:
        if stmt is block and all(evaluate(condition, values) for condition in block.guard):
            yield tuple(evaluate(axis.binding, values) for axis in block.axes)
        elif isinstance(stmt, For) and block in statements(stmt.body):
            for values[stmt.var] in range(evaluate(stmt.start, values), evaluate(stmt.stop, values)):  # noqa: B020
                yield None
                yield from _visits(stmt.body, block, values)
        elif isinstance(stmt, Unravel):
            index, extents = evaluate(stmt.index, values), [evaluate(extent, values) for extent in stmt.extents]
            if 0 <= index < prod(extents):
                values.update(zip(stmt.parts, map(int, np.unravel_index(index, extents)), strict=True))
                yield from _visits(stmt.body, block, values)


def plot_order(function: Function, block: Block, sizes: Mapping[Var, int], ax: Any = None) -> Any:
    """Number the cells in the order of their first visit. Rows and columns are the last two spatial axes."""
    visits = list(islice(_visits(function.body, block, dict(sizes)), _MOST_ITERATIONS + 1))
    if len(visits) > _MOST_ITERATIONS:
        raise ValueError(f'the loops of block "{block.name}" are too long to draw; use smaller sizes or tiles')
    shown = sorted(sorted(range(len(block.axes)), key=lambda n: block.axes[n].kind == "S")[-2:])
    cells = list(dict.fromkeys((0, 0, *(visit[n] for n in shown))[-2:] for visit in visits if visit is not None))
    if not cells:
        raise ValueError(f'block "{block.name}" never runs at these sizes')
    ax = axes(ax)
    rows, columns = np.array(cells).T
    order = np.full((np.ptp(rows) + 1, np.ptp(columns) + 1), np.nan)
    order[rows - rows.min(), columns - columns.min()] = range(len(cells))
    edges = columns.min() - 0.5, columns.max() + 0.5, rows.max() + 0.5, rows.min() - 0.5
    ax.imshow(order, extent=edges, cmap="viridis", alpha=0.45)
    ax.plot(columns, rows, color="black", linewidth=0.7, alpha=0.2)
    for turn, (row, column) in enumerate(cells if len(cells) <= _MOST_NUMBERED_CELLS else ()):
        ax.text(column, row, str(turn), ha="center", va="center", fontsize="x-small")
    down, across = ["", "", *(block.axes[n].var.name for n in shown)][-2:]
    ax.set(ylabel=down, xlabel=across, title=literal(f'Order of block "{block.name}"'))
    ax.locator_params(integer=True, min_n_ticks=1)
    return ax
