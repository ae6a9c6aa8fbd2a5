"""`ks.List` and `ks.Dict` as types, which is all that a kernel's source needs of them."""

from functools import cache
from typing import Any, ClassVar

from kscript.ir.containers import ContainerType
from kscript.ir.scalars import as_dtype


class Container:
    """`ks.List[ks.int64]` is a subclass with a `declared` type. Without one, the first use decides."""

    kind: ClassVar[str]
    declared: ClassVar[ContainerType | None] = None

    def __class_getitem__(cls, types: object) -> Any:
        given = types if isinstance(types, tuple) else (types,)
        if cls.declared is not None or len(given) != 1 + (cls.kind == "Dict"):
            raise TypeError(
                "a list has one type and a dict has two: ks.List[ks.float32], ks.Dict[ks.int64, ks.float32]"
            )
        generic: type = cls
        return _typed(generic, ContainerType(*map(as_dtype, reversed(given))))


@cache
def _typed(generic: type, declared: ContainerType) -> type:
    return type(generic.__name__, (generic,), {"declared": declared, "__module__": generic.__module__})


def is_container_class(thing: object) -> bool:
    return isinstance(thing, type) and issubclass(thing, Container)
