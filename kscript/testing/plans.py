"""The choices behind one drawn case, and the hypothesis strategy and boundary sweep that make them."""

import importlib.util
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle
from typing import TYPE_CHECKING, Any, TypeAlias

from kscript.ir.nodes import Buffer, Var
from kscript.ir.traverse import variables
from kscript.testing.bounded import Array
from kscript.testing.domain import Domain, Input
from kscript.testing.layouts import STRIDING, Layout
from kscript.testing.values import Style

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

SizeChoice: TypeAlias = "int | Sequence[int] | SearchStrategy[int]"
ElementChoice: TypeAlias = "float | tuple[float, float] | SearchStrategy[Any] | Callable[[Array], Array]"
Sizes: TypeAlias = "SizeChoice | Mapping[Any, SizeChoice] | None"
Elements: TypeAlias = "ElementChoice | Mapping[str, ElementChoice] | None"

_POOL_SIZE = 16  # values taken from a user's strategy for one array
_SMALL = 40  # all sizes can be this large at once
_EDGES = ((1, 1), (2, 1), (1, 0), (1, -1))  # as multiples of a factor, and steps from there
_USUAL_SIZES = (1, 2, 3, 4, 5, 6, 7, 9, 11, 13, 0)


@dataclass(frozen=True, slots=True)
class Plan:
    """`focus` is the size that the case is about, which stays as it is when the others must be made smaller."""

    sizes: Mapping[Var, int]
    style: Style
    seed: int
    layouts: Mapping[Input, Layout]
    threaded: bool
    pools: Mapping[Input, Sequence[Any]]
    focus: Var | None = None


def require_hypothesis() -> None:
    if importlib.util.find_spec("hypothesis") is None:
        raise ImportError("ks.testing draws its cases with hypothesis: pip install hypothesis", name="hypothesis")


class Choices:
    """What the user said about sizes and elements, by variable and by parameter. The `empty` columns have no items."""

    def __init__(self, domain: Domain, sizes: Sizes, elements: Elements, empty: Iterable[Buffer] = ()) -> None:
        from hypothesis import strategies as st

        symbolic = [size for size in domain.sizes if size.role == "size"]
        data = [value for value in domain.inputs if value not in domain.steering and value not in domain.sizes]
        self.sizes: dict[Var, SearchStrategy[int]] = {}
        self.elements: dict[Input, ElementChoice] = _by_name("elements", elements, domain.inputs, data)
        for size, choice in _by_name("sizes", sizes, domain.sizes, symbolic).items():
            if isinstance(choice, st.SearchStrategy):
                self.sizes[size] = choice
                continue
            listed = list(choice) if isinstance(choice, Iterable) else [choice]
            if not listed or not all(hasattr(n, "__index__") and (n >= 0 or size.role != "size") for n in listed):
                raise ValueError(f"sizes gives {size.name} {choice!r}, not a size, a list of them or a strategy")
            self.sizes[size] = st.sampled_from([int(n) for n in listed])
        self.sizes |= {size: st.just(0) for column in empty for size in variables(*column.shape)}
        for value, given in self.elements.items():
            if isinstance(given, tuple) and not (len(given) == 2 and given[0] <= given[1]):
                raise ValueError(f"elements gives {value.name} {given!r}, but a range is written (lowest, highest)")
            if isinstance(given, (list, range, str)):
                raise TypeError(
                    f"elements gives {value.name} {given!r}, not a number, (lowest, highest), a function or a strategy"
                )
        for size in domain.sizes:
            if size in self.elements:  # an integer scalar that acts like a size
                given = self.elements.pop(size)
                if isinstance(given, tuple):
                    given = st.integers(int(given[0]), int(given[1]))
                self.sizes[size] = given if isinstance(given, st.SearchStrategy) else st.just(given)  # type: ignore[arg-type]


def _by_name(option: str, given: Any, known: Sequence[Any], by_default: Sequence[Any]) -> dict[Any, Any]:
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(by_default, given)
    names = {item.name: item for item in known}
    for key in given:
        if str(key) not in names:
            raise ValueError(f"{option} names {str(key)!r}, but the kernel has: {', '.join(names) or 'none'}")
    return {names[str(key)]: choice for key, choice in given.items()}


def _around(factors: Iterable[int]) -> list[int]:
    """Just over each factor first, since that runs both the main body and the tail."""
    factors = list(factors)
    return list(dict.fromkeys(times * factor + step for times, step in _EDGES for factor in factors))


def plans(
    domain: Domain, choices: Choices, boundaries: Mapping[Var, list[int]], styles: Sequence[Style]
) -> "SearchStrategy[Plan]":
    from hypothesis import strategies as st

    def size(var: Var) -> "SearchStrategy[int]":
        edges = sorted(edge for edge in _around(boundaries[var]) if edge <= 4 * _SMALL and edge not in _USUAL_SIZES)
        return choices.sizes.get(var, st.sampled_from([*_USUAL_SIZES, *edges]))

    pools = {
        value: st.lists(choice, min_size=_POOL_SIZE, max_size=_POOL_SIZE)
        for value, choice in choices.elements.items()
        if isinstance(choice, st.SearchStrategy)
    }
    dense = [layout for layout in Layout if layout not in STRIDING]
    layouts = st.one_of(
        [st.fixed_dictionaries(dict.fromkeys(domain.buffers, st.sampled_from(kinds))) for kinds in (dense, Layout)]
    )
    return st.builds(
        Plan,
        sizes=st.tuples(*map(size, domain.sizes)).map(lambda drawn: dict(zip(domain.sizes, drawn, strict=True))),
        style=st.sampled_from(styles),
        seed=st.integers(0, 2**32 - 1),
        layouts=st.just({}) | layouts,
        threaded=st.booleans(),
        pools=st.fixed_dictionaries(pools),
        focus=st.none(),
    )


def sample(strategy: "SearchStrategy[Plan]", count: int, seed: int) -> list[Plan]:
    import hypothesis

    found: list[Plan] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(plan: Plan) -> None:
        found.append(plan)

    collect()
    return found[:count]


def with_sweep(
    drawn: list[Plan], boundaries: Mapping[Var, list[int]], styles: Sequence[Style], seed: int
) -> list[Plan]:
    """Turn the first plans into a sweep over every style and boundary, so that reaching them is not left to chance."""
    chance = random.Random(seed)
    edges = {size: _around(factors) for size, factors in boundaries.items()}
    small = {size: [edge for edge in listed if edge <= _SMALL] for size, listed in edges.items()}

    def distinct() -> dict[Var, int]:
        usual = [2, 3, 4, 5, 7]
        return dict(zip(edges, cycle(chance.sample(usual, len(usual))), strict=False))

    def just_over() -> dict[Var, int]:
        return {size: chance.choice(listed[: len(listed) // 3 + 1] or [3]) for size, listed in small.items()}

    sweep: list[tuple[dict[Var, int], Var | None]] = [(distinct(), None) for _ in styles]
    sweep += [(dict.fromkeys(edges, same), None) for same in (0, 1, 4, 9)]
    sweep += [({**distinct(), size: least}, size) for size in edges for least in (0, 1)]
    for n in range(max(map(len, small.values()), default=0)):
        sweep.append(({size: listed[n % len(listed)] if listed else 3 for size, listed in small.items()}, None))
    large = [(listed.index(edge), size, edge) for size, listed in edges.items() for edge in listed if edge > _SMALL]
    sweep += [({**just_over(), size: edge}, size) for _, size, edge in sorted(large, key=lambda entry: entry[0])]

    swept = [
        replace(plan, sizes={**plan.sizes, **sizes}, focus=focus)
        for plan, (sizes, focus) in zip(drawn[: -(-3 * len(drawn) // 4)], sweep, strict=False)
    ]
    exact = (Style.PLAIN if n % 3 == 2 else Style.WHOLE for n in range(len(swept) - len(styles)))  # at any size
    order = chain(styles, exact, cycle([*reversed(styles), Style.SPECIAL]))
    return [
        replace(
            plan,
            style=style,
            seed=chance.getrandbits(32),
            threaded=n % 2 == 1,
            layouts=plan.layouts if n % 3 == 2 else {},
        )
        for n, (plan, style) in enumerate(zip(swept + drawn[len(swept) :], order, strict=False))
    ]


def with_few_layouts(drawn: list[Plan], buffers: Sequence[Input], seed: int) -> list[Plan]:
    """Each mix of strides is compiled on its own, so all the plans share two."""
    shifts = random.Random(seed).sample(range(len(STRIDING)), 2)
    mixes = cycle({b: STRIDING[(n + shift) % len(STRIDING)] for n, b in enumerate(buffers)} for shift in shifts)
    return [
        replace(plan, layouts=next(mixes)) if set(plan.layouts.values()) & set(STRIDING) else plan for plan in drawn
    ]
