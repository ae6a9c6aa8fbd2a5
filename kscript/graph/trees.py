"""Nested tuples, lists and dicts, taken apart into the values of interest and the rest."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class Tree(NamedTuple):
    """A container has `children`, and a dict has `keys`. Without a `kind` it is a leaf that has been taken out."""

    kind: type | None = None
    children: "tuple[Tree, ...] | None" = None
    keys: tuple[Any, ...] = ()
    value: Any = None


LEAF = Tree()


def flatten(thing: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Tree:
    kind = type(thing)
    if kind is dict:
        return Tree(kind, tuple(flatten(item, is_leaf, leaves) for item in thing.values()), tuple(thing))
    if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return Tree(kind, tuple(flatten(item, is_leaf, leaves) for item in thing))
    if not is_leaf(thing):
        return Tree(kind, value=thing)
    leaves.append(thing)
    return LEAF


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree.children is None:
        return next(leaves) if tree.kind is None else tree.value
    items = [unflatten(child, leaves) for child in tree.children]
    kind: Any = tree.kind
    return dict(zip(tree.keys, items, strict=True)) if kind is dict else getattr(kind, "_make", kind)(items)


def others(trees: Iterable[Tree]) -> Iterator[Any]:
    """The values that are neither containers nor leaves."""
    for tree in trees:
        if tree.children is not None:
            yield from others(tree.children)
        elif tree.kind is not None:
            yield tree.value


def count_leaves(tree: Tree) -> int:
    return int(tree.kind is None) if tree.children is None else sum(map(count_leaves, tree.children))
