"""The nodes of the IR. All are immutable and compare by identity; `equality` compares them by structure.

One set of nodes serves three stages:

- *raw*, from a front end: any statements in any nesting, with scalar locals as rank-0 buffers;
- *blocked*, after `analysis.normalize`: `For` and `Unravel` down to `Block`s, which hold all the other statements;
- *lowered*, in a `program.Program`: no `Block` or `Unravel`, and every buffer has rank 1.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Literal, TypeAlias

from kscript.errors import Span
from kscript.ir.containers import ContainerType
from kscript.ir.dtypes import BOOL, INT64, DType

UnaryOp: TypeAlias = Literal["neg", "not", "invert"]
BinaryOp: TypeAlias = Literal[
    "add", "sub", "mul", "div", "floordiv", "mod", "min", "max", "and", "or", "xor", "shl", "shr"
]
CompareOp: TypeAlias = Literal["lt", "le", "gt", "ge", "eq", "ne"]
Scope: TypeAlias = Literal["global", "shared", "local"]
AxisKind: TypeAlias = Literal["S", "R", "O"]


@dataclass(frozen=True, slots=True, eq=False)
class Const:
    """`value` is exactly representable in `dtype`, and is a bool, int or float to match."""

    value: bool | int | float
    dtype: DType = INT64


@dataclass(frozen=True, slots=True, eq=False)
class Var:
    """A value that never changes in its scope: a size (never negative), a scalar parameter, a loop or an axis."""

    name: str
    dtype: DType = INT64
    role: Literal["size", "scalar", "index"] = "index"


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """`strides` count elements; without them the layout is dense and row-major.

    Each `(axis, factor, offset)` of `alignments` pads that axis's stride to `offset` modulo `factor`.
    With `container`, it is the handle of a list or a dict.
    """

    name: str
    dtype: DType
    shape: "tuple[Expr, ...]"
    scope: Scope = "global"
    strides: "tuple[Expr, ...] | None" = None
    alignments: tuple[tuple[int, int, int], ...] = ()
    container: ContainerType | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Load:
    """Indices are int64."""

    buffer: Buffer
    indices: "tuple[Expr, ...]"
    span: Span | None = None

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(frozen=True, slots=True, eq=False)
class Cast:
    """numpy's conversion, except that float to integer saturates and NaN gives 0."""

    dtype: DType
    value: "Expr"


@dataclass(frozen=True, slots=True, eq=False)
class Unary:
    op: UnaryOp
    value: "Expr"

    @property
    def dtype(self) -> DType:
        return self.value.dtype


@dataclass(frozen=True, slots=True, eq=False)
class Binary:
    """numpy's operator on two values of one type. `div` takes floats; bools take only `and`, `or` and `xor`."""

    op: BinaryOp
    left: "Expr"
    right: "Expr"

    @property
    def dtype(self) -> DType:
        return self.right.dtype


@dataclass(frozen=True, slots=True, eq=False)
class Compare:
    """Both sides have one type."""

    op: CompareOp
    left: "Expr"
    right: "Expr"

    @property
    def dtype(self) -> DType:
        return BOOL


@dataclass(frozen=True, slots=True, eq=False)
class Select:
    """Evaluates only the side that it picks. `a and b` is `Select(a, b, False)`; `a or b` is `Select(a, True, b)`.

    `rare` says that `then` is seldom picked and costly, so that even vector code should branch around it.
    """

    condition: "Expr"
    then: "Expr"
    otherwise: "Expr"
    rare: bool = False

    @property
    def dtype(self) -> DType:
        return self.then.dtype


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """A pure function from `intrinsics`, or an access from `containers`, which may stop the kernel."""

    name: str
    args: "tuple[Expr, ...]"
    dtype: DType


@dataclass(frozen=True, slots=True, eq=False)
class Checked:
    """An index that is checked as the kernel runs: a value in `range(size)`, or else an `IndexError`.

    With `from_end`, a negative value has `size` added first. `label` names the buffer and axis for the message.
    """

    value: "Expr"
    size: "Expr"
    from_end: bool
    label: str
    span: Span | None = None

    @property
    def dtype(self) -> DType:
        return INT64


Expr: TypeAlias = Const | Var | Load | Cast | Unary | Binary | Compare | Select | Call | Checked


@dataclass(frozen=True, slots=True, eq=False)
class Store:
    """`value` has the buffer's type. `streaming` (lowered IR only) asks that whole vectors bypass the cache."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    span: Span | None = None
    streaming: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Reduce:
    """`cells = reducer(cells, values)` for a reducer in `reducers`. Such updates of a cell may run in any order.

    A value has its cell's type, or for floats a wider one, in which the update is then computed.
    """

    reducer: str
    cells: tuple[Load, ...]
    values: tuple[Expr, ...]
    atomic: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Prefetch:
    """A hint that never faults, whatever the indices."""

    buffer: Buffer
    indices: tuple[Expr, ...]


@dataclass(frozen=True, slots=True, eq=False)
class If:
    condition: Expr
    then: "Body"
    otherwise: "Body" = ()


class LoopKind(Enum):
    SERIAL = "serial"
    PARALLEL = "parallel"
    VECTORIZED = "vectorized"
    UNROLLED = "unrolled"
    THREAD = "thread"


@dataclass(frozen=True, slots=True, eq=False)
class For:
    """`var` counts from `start` up to `stop`, which are evaluated once.

    `stores` are the temporaries that `store_at` placed here. `work` (lowered parallel loops only) is a float64
    estimate of the cycles that the whole loop takes on one core. `stages` and `intrinsic` are what `pipeline` and
    `tensorize` ask of a GPU; they leave the meaning as it is.
    """

    var: Var
    start: Expr
    stop: Expr
    body: "Body"
    kind: LoopKind = LoopKind.SERIAL
    thread_axis: str = ""
    stores: tuple[Buffer, ...] = ()
    work: Expr | None = None
    span: Span | None = None
    stages: int = 1
    intrinsic: str = ""

    @property
    def name(self) -> str:
        return self.var.name


@dataclass(frozen=True, slots=True, eq=False)
class Unravel:
    """The loops that `fuse` merged: runs once with `parts` as the row-major digits of `index`, if it is in range."""

    index: Expr
    parts: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: "Body"


@dataclass(frozen=True, slots=True, eq=False)
class While:
    condition: Expr
    body: "Body"
    span: Span | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Jump:
    kind: Literal["break", "continue"]


@dataclass(frozen=True, slots=True, eq=False)
class Assert:
    """Stops the kernel unless `condition` holds.

    `failure` is a key of `errors.RAISED`, or `decline`: this compiled variant does not serve these arguments.
    In lowered IR the `{}`s in `message` take the int64 `values`; elsewhere it is the user's own text.
    """

    condition: Expr
    message: str
    failure: str = "assert"
    values: tuple[Expr, ...] = ()
    span: Span | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Allocate:
    """Fresh, unwritten memory for the length of `body`."""

    buffer: Buffer
    body: "Body"


@dataclass(frozen=True, slots=True, eq=False)
class Let:
    """Lowered IR only: binds `var` for the rest of the enclosing body."""

    var: Var
    value: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Effect:
    """Lowered GPU code only: an instruction from `launches`, which reads or writes memory from each of `cells` on."""

    name: str
    cells: tuple[Load, ...] = ()
    values: tuple[Expr, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Axis:
    """One coordinate of a block. The bounds mention sizes and earlier axes, and the binding mentions loops.

    `kind` is spatial (it picks the cell), reduction, or ordered (neither); `normalize` infers it from the body.
    """

    var: Var
    start: Expr
    stop: Expr
    binding: Expr
    kind: AxisKind = "S"


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """The unit of scheduling. It runs where all of `guard` holds, and its `init` and `body` mention no outer loop.

    `init` runs once for each value of the other axes, just before the outermost loop that feeds a reduction axis.
    """

    name: str
    axes: tuple[Axis, ...]
    body: "Body"
    init: "Body" = ()
    guard: tuple[Expr, ...] = ()
    streaming: bool = False
    span: Span | None = None


Stmt: TypeAlias = (
    Store | Reduce | Prefetch | If | For | Unravel | While | Jump | Assert | Allocate | Let | Effect | Block
)
Body: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Param:
    """`weak` marks a scalar annotated as Python's int, float or bool. A `made` container is new in each call."""

    value: Buffer | Var
    default: Const | None = None
    weak: bool = False
    keyword_only: bool = False
    made: bool = False

    @property
    def name(self) -> str:
        return self.value.name


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    """A buffer that the call allocates and returns. A `scalar` one has rank 0 and is returned as a number."""

    buffer: Buffer
    scalar: bool = False
    weak: bool = False


@dataclass(frozen=True, slots=True)
class HandedBack:
    """The parameter at index `param` is also returned, at `position` among the results. A list may go `as_array`."""

    position: int
    param: int
    as_array: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Function:
    """A kernel.

    `requires` are its asserts on sizes and scalars, checked before anything is written. `temporaries` have their
    whole logical shape; `analysis.storage` works out where each lives and how much of it is needed at a time.
    """

    name: str
    params: tuple[Param, ...]
    body: Body
    temporaries: tuple[Buffer, ...] = ()
    results: tuple[Result, ...] = ()
    returns_tuple: bool = False
    requires: tuple[Assert, ...] = ()
    fastmath: bool = False
    auto: bool = True
    handed_back: tuple[HandedBack, ...] = ()

    @property
    def arguments(self) -> tuple[Buffer, ...]:
        """The buffers that the caller sees: parameters, then results."""
        passed = (param.value for param in self.params if isinstance(param.value, Buffer))
        return (*passed, *(result.buffer for result in self.results))
