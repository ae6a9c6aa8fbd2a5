"""The one place that picks a back end. Each is imported when it is first used."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kscript.driver.compiled import Compiled

_CLASSES = {
    "cpu": "kscript.driver.cpu:CpuCompiled",
    "cuda": "kscript.driver.cuda:CudaCompiled",
    "cuda-sim": "kscript.driver.cuda:CudaCompiled",
}


def compiled_class(kind: str) -> "type[Compiled]":
    """The subclass of `Compiled` for a `Target.kind`."""
    found: type[Compiled] = pkgutil.resolve_name(_CLASSES[kind])
    return found
