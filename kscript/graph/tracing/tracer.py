"""`Tracer`: what traced code gets in place of an array. numpy hands it every function that is called on it."""

import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np

from kscript import ops
from kscript.graph.nodes import Input, Node, constant
from kscript.graph.tracing.trace import NotKnownError, current, refusal
from kscript.ir.scalars import as_dtype
from kscript.ops.sizes import Size, volume
from kscript.runtime.arguments import Array

_Handler = TypeVar("_Handler", bound=Callable[..., Any])

HANDLERS: dict[object, Callable[..., Any]] = {}

_WRITE_A_KERNEL = "Write that part as a @ks.kernel and call it here, or do it outside the function."
_KEEP_THE_SHAPE = "A result's shape cannot depend on data. Keep the shape, as np.where(mask, x, 0) does."
_HINTS = {
    **dict.fromkeys(("nonzero", "flatnonzero", "argwhere", "unique", "compress", "extract"), _KEEP_THE_SHAPE),
    **dict.fromkeys(("sort", "argsort", "partition", "median"), f"np.max and np.argmax are traced. {_WRITE_A_KERNEL}"),
}
_METHODS = (
    *("all", "any", "argmax", "argmin", "clip", "conj", "copy", "cumprod", "cumsum", "diagonal", "dot", "max", "mean"),
    *("min", "prod", "ravel", "repeat", "round", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
)


def implements(*functions: object) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


class Traced:
    """An array or a number in a trace."""

    __slots__ = ()

    @property
    def node(self) -> Node:
        raise NotImplementedError

    def known(self, use: str, hint: str) -> Array:
        """Its value, if that depends on no array argument. `use` completes "Python cannot"."""
        if not current().can_know(self.node):
            message = f"this value is not known until the function runs, so Python cannot {use}"
            raise refusal(message, hint, NotKnownError)
        return current().value_of(self.node)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **options: Any) -> Any:
        return HANDLERS[np.ufunc](ufunc, method, *args, **options)

    def __array_function__(self, function: Any, types: object, args: Any, options: Any) -> Any:
        return dispatch(function, args, options)

    def __kscript_call__(self, name: str, *args: Any) -> Any:
        return HANDLERS["ks"](name, *args)

    @staticmethod
    def __kscript_trace__(kernel: Any, args: Any, options: Any) -> Any:
        from kscript.graph.tracing.calls import call_kernel

        return call_kernel(kernel, args, options)


def _map_leaves(thing: Any, change: Callable[[Any], Any]) -> Any:
    return type(thing)(_map_leaves(x, change) for x in thing) if type(thing) in (list, tuple) else change(thing)


def without_tracing(function: Any, args: Any, options: Any, problem: str, hint: str = _WRITE_A_KERNEL) -> Any:
    """Let numpy itself run a function that is not traced. That takes arguments whose values are known now."""
    lent: list[tuple[Tracer, Array]] = []

    def value(thing: Any) -> Any:
        if not isinstance(thing, Traced):
            return thing
        if not current().can_know(thing.node):
            raise refusal(problem, hint, NotKnownError)
        if not isinstance(thing, Tracer):
            return current().value_of(thing.node).item()
        lent.append((thing, current().value_of(thing.node).copy()))
        return lent[-1][1]

    result = function(*_map_leaves(args, value), **{name: _map_leaves(x, value) for name, x in options.items()})
    for tracer, array in lent:
        if array.tobytes() != current().value_of(tracer.node).tobytes():
            tracer.write(constant(array.copy()))
        if isinstance(result, np.ndarray) and np.may_share_memory(result, array):
            result.flags.writeable = False  # a write could not reach the tracer
    return result


def dispatch(function: Any, args: Any, options: Any) -> Any:
    name = f"{getattr(function, '__module__', 'numpy').replace('numpy', 'np')}.{function.__name__}"
    if function not in HANDLERS:
        hint = _HINTS.get(function.__name__, _WRITE_A_KERNEL)
        return without_tracing(function, args, options, f"{name} cannot be traced", hint)
    signature = inspect.signature(HANDLERS[function])
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        hint = f"The traced form takes these arguments: {', '.join(signature.parameters)}."
        return without_tracing(function, args, options, f"{name} cannot be traced like this: it {error}", hint)
    return HANDLERS[function](*args, **options)


@dataclass(slots=True)
class _View:
    """`seen` is what `base` held when the view was last read. Without `write`, numpy may have made a copy instead."""

    base: "Tracer"
    seen: Node
    read: Callable[[Node], Node]
    write: Callable[[Node, Node], Node] | None


def _refuse_ambiguous() -> NoReturn:
    raise refusal(
        "this array may share memory with one that has been changed in place, depending on their layouts",
        "Write `y = y + z` in place of `y += z`, or take a .copy() first.",
    )


def _in_place(name: str) -> Callable[["Tracer", Any], Any]:
    """A number is immutable, so its augmented assignment makes a new one."""
    in_place, plain = (getattr(np.lib.mixins.NDArrayOperatorsMixin, f"__{prefix}{name}__") for prefix in ("i", ""))
    return lambda self, other: in_place(self, other) if self.ndim else plain(self, other)


class Tracer(Traced, np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("_is_argument", "_node", "_trace", "_view")

    def __init__(self, node: Node, is_argument: bool = False) -> None:
        self._node: Node | None = node
        self._is_argument = is_argument
        self._view: _View | None = None
        self._trace = current()

    @property
    def node(self) -> Node:
        if self._trace is not current():
            raise refusal("this value belongs to an earlier trace", "Pass it as an argument instead of keeping it.")
        if self._view and (held := self._view.base.node) is not self._view.seen:
            self._node, self._view.seen = self._view.read(held) if self._view.write else None, held
        return self._node or _refuse_ambiguous()

    def view(self, read: Callable[[Node], Node], write: Callable[[Node, Node], Node] | None = None) -> "Tracer":
        """An array in the same memory. `write` gives the new contents of this one, from the old and the view's."""
        view = Tracer(read(self.node))
        view._view = _View(self, self.node, read, write)
        return view

    def shares_memory(self, other: object) -> bool:
        if self._view:
            return self._view.base.shares_memory(other)
        return isinstance(other, Tracer) and (other is self or (bool(other._view) and other.shares_memory(self)))

    def write(self, node: Node | None) -> None:
        """Change the contents in place. With None they are lost."""
        if self._is_argument:
            raise refusal(
                "a traced function cannot change its arguments or captured arrays in place",
                "Write `x = x + y` in place of `x += y`, take a .copy() first, or write a @ks.kernel.",
            )
        if view := self._view:
            if view.write and node:
                view.base.write(view.write(view.base.node, node))
                view.seen = view.base.node
            else:
                view.base.write(None)
                self._view = None
        self._node = node

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it does for the array."""
        is_number = not self._node or not self._node.shape
        is_array = not is_number or (isinstance(self._node, Input) and not self._node.scalar)
        return np.ndarray if is_array or not self._node else self._node.dtype.numpy.type

    @property
    def shape(self) -> tuple[Any, ...]:
        from kscript.graph.tracing.numbers import Length

        return tuple(Length(size.poly) if isinstance(size, Size) else size for size in self.node.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.node.dtype.numpy

    @property
    def ndim(self) -> int:
        return self.node.ndim

    @property
    def size(self) -> Any:
        return volume(self.shape)

    itemsize = property(lambda self: self.dtype.itemsize)
    real = property(lambda self: self)
    T, mT = property(np.transpose), property(np.matrix_transpose)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return dispatch(np.reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def transpose(self, *axes: Any) -> Any:
        return dispatch(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def astype(self, dtype: Any, copy: bool = True) -> "Tracer":
        if as_dtype(np.dtype(dtype)) is self.node.dtype:
            return Tracer(self.node) if copy else self
        return traced(ops.astype, self, dtype=as_dtype(np.dtype(dtype)))

    def flatten(self) -> "Tracer":
        return Tracer(self.reshape(-1).node)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **options: getattr(np, name)(self, *args, **options)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        hint = _HINTS.get(name, "Keep it as an array." if name in ("item", "tolist") else _WRITE_A_KERNEL)
        if not callable(getattr(np.ndarray, name)):
            return getattr(self.known(f"read its .{name}", hint), name)
        method, problem = getattr(np.ndarray, name), f"the method .{name}() cannot be traced"
        return lambda *args, **options: without_tracing(method, (self, *args), options, problem, hint)

    def __getitem__(self, key: Any) -> Any:
        return HANDLERS[operator.getitem](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        HANDLERS[operator.setitem](self, key, value)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        hint = "Use np.where(condition, x, y), np.maximum or np.minimum, and join conditions with &, | and ~."
        return bool(self.known("branch on it", hint))

    def __index__(self) -> int:
        return operator.index(self.known("use it as a size or a count", "Pass it as a Python int."))

    def __int__(self) -> int:
        return int(self.known("make an int of it", "Use .astype(np.int64)."))

    def __float__(self) -> float:
        return float(self.known("make a float of it", "Use np.exp and the like, not math.exp, or .astype(np.float64)."))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        hint = "Use the value as it is, and make the arrays that it goes into with np.zeros_like or np.stack."
        return np.array(self.known("copy it into a numpy array", hint), dtype, copy=copy)

    def __copy__(self, memo: object = None) -> "Tracer":
        return Tracer(self.node)

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return f"<traced {self._node.type if self._node else 'array'}>"


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(Tracer, f"__i{_name}__", _in_place(_name))


def has_traced(thing: Any) -> bool:
    return any(map(has_traced, thing)) if type(thing) in (list, tuple) else isinstance(thing, Traced)


def lift(thing: Any) -> Tracer:
    """Anything that numpy would make an array of, as a tracer."""
    if isinstance(thing, Tracer):
        return thing
    if isinstance(thing, Traced):
        return Tracer(thing.node)
    if has_traced(thing):
        stacked: Tracer = HANDLERS[np.stack](thing)
        return stacked
    if isinstance(thing, (np.ma.MaskedArray, np.matrix)):
        raise TypeError(f"a {type(thing).__name__} cannot be traced: its operators differ from a plain array's")
    return Tracer(constant(thing if isinstance(thing, np.ndarray) and current().owns_arrays else np.array(thing)))


def traced(operator: ops.Operator, *operands: Any, **attributes: Any) -> Tracer:
    return Tracer(current().apply(operator, *(lift(operand).node for operand in operands), **attributes))
