"""The native routines that run a variant on described arguments, and turn its status and results into Python's."""

import ctypes

from kscript_cpu.records import RUN, WORD_BYTES, Argument, Array, Call, Code, Form, Object, Result, Signature
from kscript_cpu.routines import Routine, Word
from kscript_llvm.abi import Status
from kscript_llvm.builder import ModuleBuilder


def _release_gil_if_large(routine: Routine, call: Word, signature: Word, elements: Word) -> None:
    with routine.when(elements >= signature[Signature.large].get()):
        call[Call.thread_state].set(routine.call("PyEval_SaveThread"))


def _define_new_result(module: ModuleBuilder) -> Routine:
    """A scalar result lives in its word of `Call.results`. For an array that word holds the numpy object."""
    routine = Routine(module, "new_result", 3)
    call, index, shape = routine.params
    signature = call[Call.signature].get()
    result, slot = signature[Signature.results].get().record(Result, index), call[Call.results].get().word(index)
    data = routine.local(slot.address)
    with routine.when(result[Result.form].get().equals(Form.ARRAY)):
        dtype, rank = result[Result.dtype].get(), result[Result.rank].get()
        routine.call("Py_IncRef", dtype)
        array = routine.call("PyArray_NewFromDescr", routine.external("numpy.ndarray"), dtype, rank, shape, 0, 0, 0, 0)
        routine.give_if(array.equals(0))
        slot.set(array)
        data.set(array[Array.data].get())
        size = routine.local(1)
        with routine.count(0, rank) as axis:
            size.set(size.get() * shape.word(axis).get())
        call[Call.elements].add(size.get())
    # Results come in order and before the kernel's body, so Python is needed no more after the last.
    with routine.when((index + 1).equals(signature[Signature.result_count].get())):
        _release_gil_if_large(routine, call, signature, call[Call.elements].get())
    routine.give(data.get())
    return routine


def _define_box(module: ModuleBuilder) -> Routine:
    routine = Routine(module, "box", 3)
    result, slots, objects = routine.params
    form, source = result[Result.form].get(), result[Result.source].get()
    with routine.when(form.equals(Form.PARAMETER)):
        routine.call("Py_IncRef", objects.word(source).get())
        routine.give(objects.word(source).get())
    slot = slots.word(source).address
    value = slot.word().get()
    routine.give_if(form.equals(Form.ARRAY), value)
    for wanted, function in ((Form.INTEGER, "PyLong_FromLongLong"), (Form.BOOL, "PyBool_FromLong")):
        with routine.when(form.equals(wanted)):
            routine.give(routine.call(function, value))
    with routine.when(form.equals(Form.FLOAT64)):
        real = routine.code.load("double", slot.word().pointer)
        routine.code.ret(routine.code.call_external("i64", "PyFloat_FromDouble", ("double", real)))
    routine.give(routine.call("PyArray_Scalar", slot, result[Result.dtype].get(), 0))
    return routine


def _give_results(routine: Routine, box: Routine, signature: Word, slots: Word, objects: Word) -> None:
    results, count = signature[Signature.returned].get(), signature[Signature.returned_count].get()
    with routine.when(signature[Signature.returns_tuple].get().equals(0)):
        with routine.when(count.equals(0)):
            routine.call("Py_IncRef", routine.external("None"))
            routine.give(routine.external("None"))
        routine.give(routine.call(box, results, slots, objects))
    items = routine.call("PyTuple_New", count)
    routine.give_if(items.equals(0))
    with routine.count(0, count) as index:
        boxed = routine.call(box, results.record(Result, index), slots, objects)
        (items + Object.first_item.offset).word(index).set(boxed)
    routine.give_if(routine.call("PyErr_Occurred").equals(0), items)
    routine.call("Py_DecRef", items)
    routine.give()


def _give_failure(routine: Routine, signature: Word, code: Word, call: Word, status: Word) -> None:
    arguments = routine.params[2]
    with routine.count(0, signature[Signature.result_count].get()) as index:
        result = signature[Signature.results].get().record(Result, index)
        with routine.when(result[Result.form].get().equals(Form.ARRAY)):
            routine.call("Py_DecRef", call[Call.results].get().word(index).get())
    routine.call("PyErr_Clear")
    module = routine.code.module
    module.declare("PyObject_CallFunction", "i64", "i64", "ptr", "...")
    callee = f"i64 {code[Code.fail].get()}", f"ptr {module.string('LLL')}"
    passed = (f"i64 {word}" for word in (status, call, arguments))
    routine.code.ret(routine.code.call("i64 (i64, ptr, ...)", "@PyObject_CallFunction", *callee, *passed))


def define_execute(module: ModuleBuilder) -> Routine:
    """Gives the kernel's results, or null with an exception set, or a borrowed `NotImplemented` if it declines."""
    new_result, box = _define_new_result(module), _define_box(module)
    routine = Routine(module, "execute", 5, plain=False)
    signature, code, arguments, elements, objects = routine.params
    call, count = routine.stack(ctypes.sizeof(Call)), signature[Signature.result_count].get()
    for name in ("allocate", "release", "parallel_for"):
        call[getattr(Call, name)].set(code[getattr(Code, name)].get())
    call[Call.code].set(code)
    call[Call.fault].set(0)
    call[Call.thread_state].set(0)
    call[Call.results].set(0)

    def prepare_results() -> None:
        slots = routine.stack(count * WORD_BYTES)
        with routine.count(0, count) as index:
            slots.word(index).set(0)
        call[Call.new_result].set(routine.address_of(new_result))
        call[Call.signature].set(signature)
        call[Call.results].set(slots)
        call[Call.elements].set(elements)

    routine.branch(count > 0, prepare_results, lambda: _release_gil_if_large(routine, call, signature, elements))
    status = routine.call(code[Code.kernel].get(), arguments, call, returns="i32")
    with routine.when(call[Call.thread_state].get().differs(0)):
        routine.call("PyEval_RestoreThread", call[Call.thread_state].get())
    with routine.when(status.equals(Status.OK)):
        _give_results(routine, box, signature, call[Call.results].get(), objects)
    routine.give_if(status.equals(Status.DECLINED), routine.external("NotImplemented"))
    _give_failure(routine, signature, code, call, status)
    return routine


def define_run(module: ModuleBuilder, execute: Routine) -> None:
    """`execute` on a tuple of arrays that Python has checked. Each scalar comes as an array of rank 0.

    The tuple `values` has the arguments as the caller gave them.
    """
    routine = Routine(module, RUN, 5, exported=True)
    signature, code, arrays, elements, values = routine.params
    count = arrays[Object.payload].get()
    arguments = routine.stack(count * ctypes.sizeof(Argument))
    with routine.count(0, count) as index:
        array, argument = (arrays + Object.first_item.offset).word(index).get(), arguments.record(Argument, index)
        argument[Argument.data].set(array[Array.data].get())
        argument[Argument.shape].set(array[Array.shape].get())
        argument[Argument.byte_strides].set(array[Array.strides].get())
    outcome = routine.call(execute, signature, code, arguments, elements, values + Object.first_item.offset)
    with routine.when(outcome.equals(routine.external("NotImplemented"))):
        routine.call("Py_IncRef", outcome)
    routine.give(outcome)


def pass_to_python(routine: Routine) -> None:
    """End a vectorcall function by giving the call to the object's own `__call__`."""
    owner, *call = routine.params
    method = routine.call("PyObject_GetAttrString", owner, routine.address_of(routine.code.module.string("__call__")))
    routine.give_if(method.equals(0))
    outcome = routine.call("PyObject_Vectorcall", method, *call)
    routine.call("Py_DecRef", method)
    routine.give(outcome)
