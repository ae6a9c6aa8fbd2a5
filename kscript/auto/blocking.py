"""The sizes of a contraction's tiles and tasks, from the machine's registers and caches."""

from dataclasses import dataclass

from kscript.analysis.accesses import Access
from kscript.auto.contractions import Contraction, is_packable
from kscript.auto.nest import extent_of, volume
from kscript.auto.patterns import USUAL_EXTENT, distance, is_contiguous
from kscript.auto.planner import Planner
from kscript.ir.nodes import Allocate, Binary, Cast, Expr, For, Load, Reduce, Var
from kscript.ir.traverse import find

MOST_ROWS = 14
_FMA_CHAINS = 8  # independent sums that keep the multipliers busy
_WIDE = 256  # columns
_SHALLOW, _DEEP = 128, 1536  # terms in a sum
_FEW_RESULTS, _MANY_RESULTS = 96 * 48, 480 * 512


@dataclass(frozen=True, slots=True)
class Blocking:
    """A tile has `rows` by `width` results, and a task `tiles` by `panels` tiles.

    A long sum goes in slabs of `depth` terms, which with `slab_tasks` are what threads share. The `packed` operands
    are copied into panels, and the `staged` ones as they are.
    """

    rows: int
    width: int
    tiles: int
    panels: int
    depth: int | None
    slab_tasks: bool
    packed: list[Access]
    staged: list[Access]


def _is_operand(value: Expr) -> bool:
    return isinstance(value.value if isinstance(value, Cast) else value, Load)


def _spare_registers(way: Contraction) -> int:
    """For the value that is broadcast, and for what is worked out from it unless that is one multiply-add."""
    (update,) = find(Reduce, way.site.block.body)
    match update.values:
        case (Binary("mul", left, right),) if update.reducer == "add" and right.dtype.is_float:
            is_plain = len(way.panels) == len(way.others) == 1 and not find(Allocate, way.site.block.body)
            return 1 + (not _is_operand(left)) + (not _is_operand(right)) if is_plain else 3
    return 3


def register_tile(plan: Planner, way: Contraction, lanes: int, is_wide: bool, may_ask: bool) -> tuple[int, int]:
    """Rows and vectors of results that fit in the registers beside their operands, with the least waste."""
    registers = plan.target.vector_registers - _spare_registers(way)
    width, height = extent_of(way.columns), extent_of(way.rows).constant
    vectors = 4 if registers > 16 and (is_wide or lanes <= 4) else 2
    if width.constant is not None:
        counts = range(1, vectors + 1 + (width.constant <= 3 * lanes))
        vectors = min(counts, key=lambda n: (-(-(width.constant or 1) // (n * lanes)) * (n + 0.4), -n))
    elif may_ask and not is_wide and not plan.at_least(width, lanes + 1):
        vectors = 1
    most = min((registers - vectors * len(way.panels)) // vectors, MOST_ROWS if height else 8)

    def cycles(rows: int) -> float:
        return -(-(height or 1) // rows) * (max(rows * vectors, _FMA_CHAINS) + 0.5)

    return min(range(1, max(most, 1) + 1), key=cycles) if height else max(most, 1), vectors


def _is_crossed(read: Access, way: Contraction) -> bool:
    """Whether each term of a sum is on a cache line of its own, which the next rows then want again."""
    is_plain = all(isinstance(index.factor, Var) or index.is_fixed for index in read.indices)
    return is_plain and is_contiguous(read, way.rows.var) and distance(read, way.reducing[-1].var) >= USUAL_EXTENT


def _per_task(loop: For, tile: int, most: int) -> int:
    """How many tiles along `loop` one task takes. A known extent is shared out evenly."""
    wanted, extent = max(most // tile, 1), extent_of(loop).constant
    tiles = -(-extent // tile) if extent else wanted
    return -(-tiles // -(-tiles // wanted))


def choose_blocking(plan: Planner, way: Contraction, is_matrix: bool, threads: bool) -> Blocking:
    """`is_matrix` says that the rows are one loop. Inside another stage's task, sizes are not worth variants."""
    block, item = way.site.block.name, way.result.touch.buffer.dtype.bytes
    lanes, room = plan.lanes(item), plan.target.cache_bytes[1] // 2 // item
    columns, terms, may_ask = extent_of(way.columns), volume(way.reducing), threads and is_matrix
    is_wide = may_ask and plan.at_least(columns, _WIDE)
    staged = [read for read in way.others if is_wide and len(way.reducing) == 1 and _is_crossed(read, way)]
    is_deep = may_ask and len(way.reducing) == 1 and plan.at_least(terms, _WIDE if staged else _DEEP, False)
    is_shallow = is_wide and not is_deep and not plan.at_least(terms, _SHALLOW)
    slab_tasks = is_deep and not is_wide and not plan.at_least(volume(way.spatial), _FEW_RESULTS)

    rows, vectors = register_tile(plan, way, lanes, is_wide, threads)
    rows = plan.knob(f"{block}.rows", rows, (2, 3, 4, 5, 6, 8, 12))
    width = lanes * plan.knob(f"{block}.vectors", vectors, (1, 2, 3, 4))
    if columns.constant:
        width = min(width, 1 << (columns.constant - 1).bit_length())
    depth = plan.knob(f"{block}.depth", 256 if staged else 512, (128, 256, 512, 1024)) if is_deep else None
    packed = [panel for panel in way.panels if is_packable(panel, way)]
    is_reused = is_wide or (is_deep and not slab_tasks) or not threads
    if columns.constant in range(width + 1) or not plan.knob(f"{block}.pack", is_reused, (0, 1)):
        packed = [panel for panel in packed if not is_contiguous(panel, way.columns.var)]

    if is_shallow:  # The time goes in writing the results, which is fastest along whole rows.
        task_rows, task_columns = 96, 1024
    elif staged:
        task_rows, task_columns = (240, 256) if plan.at_least(volume(way.spatial), _MANY_RESULTS, False) else (72, 128)
    else:
        task_rows = 512 if packed and is_matrix else 96
        task_columns = min(room // (depth or 1024), 64) if is_wide else width
    tiles = plan.knob(f"{block}.tiles", _per_task(way.rows, rows, task_rows), (4, 16, 32, 64, 256))
    panels = plan.knob(f"{block}.panels", _per_task(way.columns, width, task_columns), (1, 2, 4, 8, 16, 64))
    return Blocking(rows, width, tiles, panels, depth, slab_tasks, packed, [] if is_shallow else staged)
