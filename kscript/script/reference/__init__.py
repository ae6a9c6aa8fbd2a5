"""The reference meaning of a kernel: its source, run by Python on numpy values."""

from kscript.script.reference.entry import python_function

__all__ = ["python_function"]
