"""`Schedule.explain`: a table of the loops, with what each touches and what it could become."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from kscript.analysis.footprint import bytes_touched, middle_iteration
from kscript.analysis.inits import hoist_inits
from kscript.analysis.sites import Path, sites
from kscript.arith.convert import to_expr
from kscript.driver.display import Text
from kscript.errors import ScheduleError
from kscript.ir.nodes import Const, Function, LoopKind, Var
from kscript.ir.printer import expression
from kscript.lower.pipeline import scalar_loops
from kscript.target import Target

if TYPE_CHECKING:
    from kscript.driver.schedule import Schedule

_HEADINGS = ("loop", "extent", "kind", "touches", "fits in", "could be")
_UNITS = (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))


def _amount(count: int) -> str:
    unit, scale = next((entry for entry in _UNITS if count >= entry[1]), ("B", 1))
    return f"{round(count / scale, 1):g} {unit}"


def _loop_row(schedule: Schedule, hoisted: Function, path: Path, sizes: Mapping[Var, int], target: Target) -> list[str]:
    level = path[-1]
    start, stop = level.ranges[level.var]
    extent, number = to_expr(stop - start), middle_iteration(path, sizes)[1][level.var]
    touched = bytes_touched(hoisted, level.var, sizes)
    return [
        level.var.name,
        str(number) if isinstance(extent, Const) else f"{expression(extent)} = {number}",
        level.thread_axis or level.kind.value,
        _amount(touched),
        next((f"L{n}" for n, size in enumerate(target.cache_bytes, 1) if touched <= size), "memory"),
        ", ".join(_possible_kinds(schedule, level.var.name)) if level.kind is LoopKind.SERIAL else "",
    ]


def _possible_kinds(schedule: Schedule, loop: str) -> Iterator[str]:
    for kind, primitive in (("parallel", "parallel"), ("vectorized", "vectorize")):
        try:
            getattr(schedule.copy(), primitive)(loop)
        except ScheduleError:
            continue
        yield kind


def _rows(schedule: Schedule, sizes: Mapping[Var, int], target: Target) -> Iterator[list[str]]:
    hoisted, seen = hoist_inits(schedule.function), set()
    for site in sites(schedule.function):
        indent = ""
        for depth, level in enumerate(site.path, 1):
            if level.index is None and level.var not in seen:
                seen.add(level.var)
                name, *rest = _loop_row(schedule, hoisted, site.path[:depth], sizes, target)
                yield [indent + name, *rest]
            indent += "  " * (level.index is None)
        yield [f'{indent}block "{site.block.name}"', *[""] * (len(_HEADINGS) - 1)]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def explain(schedule: Schedule, sizes: Mapping[Var, int], target: Target) -> Text:
    given = ", ".join(f"{size.name} = {value}" for size, value in sizes.items())
    caches = ", ".join(f"L{n} {_amount(size)}" for n, size in enumerate(target.cache_bytes, 1))
    heading = f"{schedule.function.name}{f' at {given}' * bool(given)}, with caches of {caches}"
    table = _aligned([_HEADINGS, *_rows(schedule, sizes, target)])
    cliffs = [f"\nLoop {loop} will not be vector code: {why}." for loop, why in scalar_loops(schedule.function).items()]
    return Text("\n".join([heading, "", *table, *cliffs, ""]))
