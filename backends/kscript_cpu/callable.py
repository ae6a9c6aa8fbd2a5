"""A base class for objects whose calls go straight to native code."""

import ctypes
from typing import TYPE_CHECKING, TypeVar

from kscript.runtime.dlpack import python_function

_Class = TypeVar("_Class", bound=type)

_SSIZE_T_MEMBER, _READ_ONLY = 19, 1
_MEMBERS_SLOT = 72
_BASE_TYPE, _HAS_VECTORCALL = 1 << 10, 1 << 11
_FLAGS_OFFSET = 168  # of tp_flags in a PyTypeObject


class Instance(ctypes.Structure):
    """With no `entry`, Python calls `__call__` as usual."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("references", "type", "entry", "signature"))


class _Member(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("offset", ctypes.c_ssize_t),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Slot(ctypes.Structure):
    _fields_ = (("slot", ctypes.c_int), ("value", ctypes.c_void_p))


class _Spec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("size", ctypes.c_int),
        ("item_size", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.c_void_p),
    )


_members = (_Member * 2)(_Member(b"__vectorcalloffset__", _SSIZE_T_MEMBER, Instance.entry.offset, _READ_ONLY))
_slots = (_Slot * 2)(_Slot(_MEMBERS_SLOT, ctypes.addressof(_members)))
_spec = _Spec(b"kscript_cpu.NativeCallable", ctypes.sizeof(Instance), 0, _BASE_TYPE, ctypes.addressof(_slots))

if TYPE_CHECKING:

    class NativeCallable: ...

else:
    NativeCallable = python_function("PyType_FromSpec", ctypes.py_object, ctypes.c_void_p)(ctypes.addressof(_spec))


def native_calls(cls: _Class) -> _Class:
    """Let instances of a subclass of `NativeCallable` take an entry, which leaves to `__call__` what it cannot do."""
    flags = ctypes.c_ulong.from_address(id(cls) + _FLAGS_OFFSET)
    if flags.value != cls.__flags__ or object.__basicsize__ != Instance.entry.offset:
        raise ImportError("kscript needs a standard 64-bit build of CPython, and not the free-threaded one")
    flags.value |= _HAS_VECTORCALL
    return cls


def share_entry(source: NativeCallable, follower: NativeCallable) -> None:
    """Send the calls of `follower` where those of `source` go. It must keep `source` alive."""
    leading, following = Instance.from_address(id(source)), Instance.from_address(id(follower))
    following.signature = leading.signature
    following.entry = leading.entry
