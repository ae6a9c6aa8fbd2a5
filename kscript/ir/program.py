"""A lowered kernel: what an emitter translates."""

from dataclasses import dataclass

from kscript.ir.nodes import Allocate, Body, Buffer, Expr, Var


@dataclass(frozen=True, slots=True, eq=False)
class ArrayArgument:
    """An array from the caller. On entry `shape` and `byte_strides` are bound to what its descriptor holds."""

    buffer: Buffer
    shape: tuple[Var, ...]
    byte_strides: tuple[Var, ...]
    written: bool
    may_alias: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class ArrayResult:
    """A dense array that the caller's context allocates once `Program.checks` have passed."""

    buffer: Buffer
    shape: tuple[Expr, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Program:
    """Runs `checks`, which bind the sizes and write nothing, then obtains `results`, then runs `body`.

    What lowering promises about the loops in `body`:

    - An unrolled or vectorized loop runs from 0 to a constant. A vectorized one is a single vector operation with a
      power-of-two number of lanes, and holds no parallel or vectorized loop. What it allocates is on the stack, with
      cells for each lane. Parallel loops do not nest.
    - Lanes never touch one cell with a write among them, except through a `Reduce` or by storing one value.
    - A buffer with scope "local" has a constant size, belongs to one thread, and has room for every lane of a
      contiguous access whose first lane is active. Any other `Allocate` is on the heap.
    """

    name: str
    arguments: tuple[ArrayArgument | Var, ...]
    checks: Body
    results: tuple[ArrayResult, ...]
    body: Body
    fastmath: bool = False


def on_stack(allocation: Allocate) -> bool:
    return allocation.buffer.scope == "local"


def escaped(text: str) -> str:
    """Users' text as a part of a failure's message, which is a template for `str.format`."""
    return text.replace("{", "{{").replace("}", "}}")
