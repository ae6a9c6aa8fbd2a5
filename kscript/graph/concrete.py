"""One trace of a function: its graph, the calls that it serves, and the code that runs them."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from kscript.graph import trees
from kscript.graph.nodes import Input
from kscript.graph.stepwise import Stepwise
from kscript.graph.tracing import Trace, Tracer, lift
from kscript.graph.tracing.adapting import adapted
from kscript.graph.tracing.captures import IMMUTABLE, Captures, same_contents
from kscript.graph.tracing.numbers import Number, is_weak
from kscript.graph.tracing.trace import refusal
from kscript.graph.tracing.tracer import Traced
from kscript.graph.trees import Tree
from kscript.ir.names import Names
from kscript.ir.scalars import as_dtype
from kscript.ops.sizes import Size
from kscript.runtime import dlpack
from kscript.runtime.arrays import DeviceArray

Shortcut: TypeAlias = Callable[[Sequence[Any], Mapping[str, Any]], Any]

MISS = object()

_LARGEST_INT = 2**53  # that stays a variable: sums of larger ones could wrap, which Python's never do
_MOST_SHAPES = 256  # for which the outcome of the checks on sizes is remembered


def _is_array(thing: object) -> bool:
    return isinstance(thing, (np.ndarray, np.number, np.bool_)) or hasattr(type(thing), "__dlpack__")


def _is_number(thing: object) -> bool:
    return type(thing) is float or (type(thing) is int and abs(thing) <= _LARGEST_INT)


def _as_leaf(value: Any) -> Any:
    """A Python number, a numpy scalar, a plain array, or an array on a device."""
    if type(value) in (np.ndarray, int, float, DeviceArray) or isinstance(value, np.generic):
        return value if type(value) is not np.ndarray or value.dtype.isnative else value.astype(value.dtype.name)
    if isinstance(value, (np.ma.MaskedArray, np.matrix)):
        raise TypeError(f"a {type(value).__name__} cannot be traced: its operators differ from a plain array's")
    if isinstance(value, np.ndarray):
        return _as_leaf(np.asarray(value))
    if not dlpack.is_on_host(value):
        raise TypeError(f"this {type(value).__name__} is on a GPU, where a traced function takes only a ks.array")
    return dlpack.borrow(value).view()


def _stands_for_its_view(value: Any) -> bool:
    """Whether the steps of a graph can take this array of another library as it is, as they can a torch tensor."""
    return not isinstance(value, np.ndarray) and all(hasattr(value, x) for x in ("shape", "dtype", "device", "reshape"))


def _key(tree: Tree) -> Hashable:
    if tree.children is not None:
        return tree.kind, tree.keys, *map(_key, tree.children)
    return tree.kind, repr(tree.value) if isinstance(tree.value, IMMUTABLE) else id(tree.value)


class Arguments:
    """A call's arrays and numbers as `leaves`, and all the rest as `signature`. A number in a container is no leaf.

    `originals` has the leaves as they were passed, where some may be another library's arrays.
    """

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.originals: list[Any] = []
        self.keywords = tuple(kwargs)
        self.trees = [
            trees.flatten(value, _is_number if _is_number(value) else _is_array, self.originals)
            for value in (*args, *kwargs.values())
        ]
        self.leaves = list(map(_as_leaf, self.originals))
        self.shapes = tuple(getattr(leaf, "shape", ()) for leaf in self.leaves)
        types = ((type(leaf), getattr(leaf, "dtype", None), getattr(leaf, "ndim", 0)) for leaf in self.leaves)
        self.signature = self.keywords, *map(_key, self.trees), *types

    def names(self, function: Callable[..., Any]) -> Iterator[str]:
        """For each leaf, the parameter that it is passed in."""
        parameters = list(inspect.signature(function).parameters.values())
        positional = [each.name for each in parameters if each.kind <= each.VAR_POSITIONAL] or ["x"]
        count = len(self.trees) - len(self.keywords)
        given = [*(positional[min(at, len(positional) - 1)] for at in range(count)), *self.keywords]
        for name, tree in zip(given, self.trees, strict=True):
            yield from [name] * trees.count_leaves(tree)

    def rebuilt(self, leaves: Iterator[Any]) -> tuple[list[Any], dict[str, Any]]:
        values = [trees.unflatten(tree, leaves) for tree in self.trees]
        count = len(values) - len(self.keywords)
        return values[:count], dict(zip(self.keywords, values[count:], strict=True))


def _stand_in(trace: Trace, name: str, value: Any, is_captured: bool = False) -> Traced:
    is_number = type(value) in (int, float)
    try:
        dtype = as_dtype(type(value) if is_number else value.dtype)
    except TypeError as error:
        raise TypeError(f"{name} cannot be traced: {error}") from None
    lengths = getattr(value, "shape", ())
    shape = lengths if is_captured else tuple(Size(trace.assumptions.new_size(length)) for length in lengths)
    node = Input(shape, dtype, (), name, is_number or isinstance(value, np.generic), value if is_captured else None)
    trace.inputs.append(node)
    if is_captured or node.scalar:
        trace.known[node] = value
    return Number(node) if is_number else Tracer(node, is_argument=not node.scalar)


class ConcreteFunction:
    """A function as it was traced for one signature. `graph` has its operations as they were written."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments, fastmath: bool) -> None:
        self.signature = arguments.signature
        self._others = list(trees.others(arguments.trees))  # the signature has their ids
        self._is_flat = not arguments.keywords and all(tree == trees.LEAF for tree in arguments.trees)
        self._trace(function, arguments, fastmath)
        self.first_captured = [node.captured for node in self.graph.inputs if node.captured is not None]
        self._routes: dict[object, Callable[..., Any] | None] = {}
        self._shortcuts: dict[object, Shortcut] = {}

        # Looking again takes in the function's own side effects, which would otherwise count as a change.
        self._captures = captures = Captures(function, self._others)
        source, arrays = captures.source, [array for _, array in captures.arrays.values()]
        if list(map(id, arrays)) != list(map(id, self.first_captured)):
            captures.checks.append("False")
        for at, place in enumerate(captures.arrays, len(arguments.leaves)):
            if at in self.graph.pins:
                captures.checks.append(f"{source.name(same_contents)}({place}, {source.name(self.graph.pins[at])})")
        self.is_current = source.function("", " and ".join(captures.checks) or "True")
        self.captured = source.function("", f"[{', '.join(captures.arrays)}]")

    def _trace(self, function: Callable[..., Any], arguments: Arguments, fastmath: bool) -> None:
        trace, names = Trace(), Names()
        with trace.recording():
            given = zip(arguments.names(function), arguments.leaves, strict=True)
            args, kwargs = arguments.rebuilt(iter([_stand_in(trace, names.fresh(name), x) for name, x in given]))
            captured: dict[int, Any] = {
                id(array): _stand_in(trace, names.fresh(name), array, is_captured=True)
                for name, array in Captures(function, self._others).arrays.values()
            }
            results: list[Any] = []
            with adapted(function, captured) as run:
                self._result = trees.flatten(
                    run(*args, **kwargs), lambda x: isinstance(x, (Traced, np.ndarray)), results
                )
            for other in trees.others([self._result]):
                if not isinstance(other, IMMUTABLE):
                    problem = f"a traced function cannot return a {type(other).__name__}"
                    raise refusal(problem, "Return arrays and numbers, alone or in tuples, lists and dicts.")
            self._is_weak = list(map(is_weak, results))
            outputs = [lift(result).node for result in results]
        self.graph = trace.graph(getattr(function, "__name__", "function"), outputs, fastmath)

    @functools.cached_property
    def _runner(self) -> Stepwise:
        graph = self.graph.optimize()
        return Stepwise(graph.inputs, graph.outputs, graph.assumptions, graph.fastmath)

    @property
    def _returns_like_a_kernel(self) -> bool:
        count = len(self._is_weak)
        return not any(self._is_weak) and self._result == (
            trees.LEAF if count == 1 else Tree(tuple, (trees.LEAF,) * count)
        )

    def _packed(self, run: Callable[..., Any], *inputs: Any) -> Any:
        made = run(*inputs) if len(self._is_weak) != 1 else (run(*inputs),)
        values = (value.item() if weak else value for value, weak in zip(made, self._is_weak, strict=True))
        return trees.unflatten(self._result, values)

    def serves(self, arguments: Arguments) -> bool:
        pins = self.graph.pins
        if not all(same_contents(leaf, pins[at]) for at, leaf in enumerate(arguments.leaves) if at in pins):
            return False
        return self._routes.get(arguments.shapes) is not None or self.graph.lengths_of(arguments.shapes) is not None

    def route(self, shapes: tuple[tuple[int, ...], ...]) -> Callable[..., Any]:
        """A function of the leaves and the captured arrays, for shapes that it serves."""
        if (run := self._routes.get(shapes)) is None:
            if len(self._routes) >= _MOST_SHAPES:
                self._routes, self._shortcuts = {}, {}
            run = self._runner.at(self.graph.lengths_of(shapes) or {})
            run = self._routes[shapes] = run if self._returns_like_a_kernel else functools.partial(self._packed, run)
        return run

    def native(self) -> Any:
        """A kernel that takes exactly the calls that this trace serves, with no check left to Python, or None."""
        is_plain = self._is_flat and not any(node.scalar for node in self.graph.inputs)
        return self._runner.whole if is_plain and self._returns_like_a_kernel and not self._captures.checks else None

    def _leaf_checks(
        self, place: str, position: int, value: Any, leaf: Any, name: Callable[[Any], str]
    ) -> Iterator[str]:
        yield f"type({place}) is {name(type(value))}"
        if not hasattr(value, "__dlpack__"):
            if position in self.graph.pins:
                yield f"{place} == {name(value)}" if value else f"{place} is {name(value)}"
            elif type(value) is int:
                yield f"{-_LARGEST_INT} <= {place} <= {_LARGEST_INT}"
        elif value is leaf or _stands_for_its_view(value):
            yield f"{place}.shape == {name(value.shape)} and {place}.dtype is {name(value.dtype)}"
            yield from [f"{place}.device == {name(value.device)}"] if value is not leaf else ()
        else:
            yield "False"

    def _new_shortcut(self, arguments: Arguments) -> Shortcut:
        source, count = self._captures.source.copy(), len(arguments.trees) - len(arguments.keywords)
        name, passed = source.name, list[str]()
        checks = [f"len(a) == {count}", f"tuple(k) == {name(arguments.keywords)}" if arguments.keywords else "not k"]

        def visit(tree: Tree, place: str) -> None:
            if tree.children is not None:
                checks.append(f"type({place}) is {name(tree.kind)} and len({place}) == {len(tree.children)}")
                checks.extend([f"tuple({place}) == {name(tree.keys)}"] if tree.keys else ())
                for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
                    visit(child, f"{place}[{name(key)}]")
            elif tree.kind is not None:
                checks.append(f"{place} is {name(tree.value)}")
            else:
                at = len(passed)
                checks.extend(self._leaf_checks(place, at, arguments.originals[at], arguments.leaves[at], name))
                passed.append(place)

        places = [*(f"a[{at}]" for at in range(count)), *(f"k[{name(key)}]" for key in arguments.keywords)]
        for tree, place in zip(arguments.trees, places, strict=True):
            visit(tree, place)
        call = f"{name(self.route(arguments.shapes))}({', '.join([*passed, *self._captures.arrays])})"
        condition = " and ".join([*checks, *self._captures.checks])
        return source.function("a, k", f"{call} if {condition} else {name(MISS)}")

    def shortcut(self, arguments: Arguments) -> Shortcut:
        """A function of `args` and `kwargs` that repeats this call quickly, and gives `MISS` for any other."""
        key = arguments.shapes, *map(type, arguments.originals)
        if key not in self._shortcuts:
            self._shortcuts[key] = self._new_shortcut(arguments)
        return self._shortcuts[key]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        if arguments.signature != self.signature or not self.serves(arguments):
            raise TypeError(f"{self!r} was traced for other arguments; call the function itself to trace it again")
        if not self.is_current():
            raise RuntimeError(
                f"a value that {self!r} captured has changed; call the function itself to trace it again"
            )
        return self.route(arguments.shapes)(*arguments.leaves, *self.captured())

    def __repr__(self) -> str:
        return f"<trace of {self.graph.name}({', '.join(f'{x.name}: {x.type}' for x in self.graph.inputs)})>"
