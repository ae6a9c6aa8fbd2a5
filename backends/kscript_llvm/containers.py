"""Accesses to lists and dicts: calls of the routines that the CPU back end adds to the module."""

from typing import TYPE_CHECKING

from kscript.ir.build import cast
from kscript.ir.containers import ACCESSES, Access
from kscript.ir.dtypes import BOOL, FLOAT64, INT64, DType
from kscript.ir.equality import equal
from kscript.ir.nodes import Call, Cast, Checked, Expr, If, Load, Store
from kscript.ir.traverse import operands, surely_read
from kscript_llvm.abi import Fault
from kscript_llvm.builder import global_name
from kscript_llvm.memory import FULL
from kscript_llvm.values import ELEMENT, Value, vector_type

if TYPE_CHECKING:
    from kscript_llvm.expressions import ExpressionEmitter

ROUTINE_PREFIX = "kscript_container_"


def _wide(dtype: DType) -> DType:
    """Elements are kept as 64-bit words."""
    return FLOAT64 if dtype.is_float else INT64


def _word(emitter: "ExpressionEmitter", value: Value, is_key: bool = False) -> Value:
    if value.dtype is not FLOAT64:
        return value
    number = emitter.function.value(f"fadd double {value.ref}, 0.0") if is_key else value.ref  # -0.0 is the key 0.0
    return Value(INT64, emitter.function.value(f"bitcast double {number} to i64"))


def _fault(access: Access, handle: Load, place: Value | None) -> Fault:
    name = handle.buffer.name
    if access.failure == "key":
        key = "{}" if place is not None and place.dtype is INT64 else "this key"
        return Fault("key", f"{key} is not in {name}", handle.span)
    if access.failure == "index":
        return Fault("index", f"index {{}} is out of range for the list {name}", handle.span)
    return Fault("memory", f"{name} cannot grow any further", handle.span)


def _in_one_lane(emitter: "ExpressionEmitter", call: Call, handle: Value, args: list[Value]) -> Value:
    function, access, cell = emitter.function, ACCESSES[call.name], call.args[0]
    assert isinstance(cell, Load)
    value = _word(emitter, args.pop()) if access.takes_value else None
    places = [_word(emitter, place, is_key=True) for place in args]
    routine = global_name(ROUTINE_PREFIX + access.routine)
    word = Value(INT64, function.call("i64", routine, *(each.typed for each in (handle, *places))))
    missing = Value(BOOL, function.value(f"icmp eq i64 {word.ref}, 0"))
    if access.failure:
        emitter.check(missing, _fault(access, cell, args[0] if args else None), lambda: places)
    if access.use == "word":
        return emitter.ops.negate(missing) if call.name == "dict_has" else word
    address, wide = function.value(f"inttoptr {word.typed} to ptr"), _wide(call.dtype)
    if access.changes:
        if value is not None:
            function.store("i64", value.ref, address)
        return handle
    if value is None:
        return Value(wide, function.load(ELEMENT[wide], address))
    found = function.choose(missing.ref, lambda: value.ref, lambda: function.load("i64", address), "i64")
    return Value(wide, function.value(f"bitcast i64 {found} to {ELEMENT[wide]}"))


def access(emitter: "ExpressionEmitter", call: Call) -> Value:
    return emitter.value(cast(emitter.bound(_in_all_lanes(emitter, call)), call.dtype))


def _in_all_lanes(emitter: "ExpressionEmitter", call: Call) -> Value:
    """In vector code, each running lane takes its turn."""
    function, ops = emitter.function, emitter.ops
    handle, *args = (emitter.value(cast(arg, _wide(arg.dtype))) for arg in call.args)
    if emitter.lanes == 1:
        return _in_one_lane(emitter, call, handle, args)
    dtype = BOOL if call.name == "dict_has" else _wide(call.dtype)
    lanes, running = emitter.lanes if max(each.lanes for each in (handle, *args)) > 1 else 1, emitter.mask.lanes
    type, result = vector_type(ELEMENT[dtype], lanes), "zeroinitializer"
    for lane in range(lanes):

        def take(lane: int = lane) -> str:
            with emitter.under(FULL):
                return _in_one_lane(emitter, call, ops.lane(handle, lane), [ops.lane(arg, lane) for arg in args]).ref

        runs = ops.any(running) if lanes == 1 else ops.lane(running, lane)
        one = function.choose(runs.ref, take, lambda: "zeroinitializer", ELEMENT[dtype])
        result = (
            one if lanes == 1 else function.value(f"insertelement {type} {result}, {ELEMENT[dtype]} {one}, i32 {lane}")
        )
    return Value(dtype, result, lanes)


def _is_harmless(value: Expr, read: list[Load]) -> bool:
    """Whether computing `value` where it is not needed costs little and cannot fail."""
    if isinstance(value, Load):
        return any(equal(value, load) for load in read)
    return not isinstance(value, (Call, Checked)) and all(_is_harmless(part, read) for part in operands(value))


def append_without_branch(emitter: "ExpressionEmitter", branch: If) -> bool:
    """`if c: items.append(x)` always writes past the end, and counts the cell only if `c` holds.

    A filter's condition is often one that the processor cannot predict. False if `branch` is anything else.
    """
    match branch:
        case If(condition, (Store(value=Call("list_append", (Load() as handle, value))),), ()) if emitter.lanes == 1:
            if not _is_harmless(value, list(surely_read(condition))):
                return False
        case _:
            return False
    count = Cast(INT64, condition)
    args = [emitter.value(cast(arg, _wide(arg.dtype))) for arg in (count, value)]
    _in_one_lane(emitter, Call("list_append_some", (handle, count, value), INT64), emitter.value(handle), args)
    return True
