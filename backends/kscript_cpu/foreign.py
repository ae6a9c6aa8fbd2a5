"""The native routine that lets the entry read other libraries' tensors, and subclasses, as it reads numpy's arrays."""

import ctypes

from kscript.runtime import dlpack
from kscript.runtime.dlpack import Tensor
from kscript_cpu.records import (
    ALIGNED,
    C_CONTIGUOUS,
    KNOWN_TYPES,
    MAX_KNOWN_TYPES,
    WORD_BYTES,
    WRITEABLE,
    Array,
    KnownType,
    Object,
    Parameter,
    words,
)
from kscript_cpu.routines import Cell, Flag, Routine, Word
from kscript_llvm.builder import ModuleBuilder


class _Loan(ctypes.Structure):
    """A numpy array over another object's memory, in the list of those that a call must let go of."""

    _fields_ = words("next", "array")


def room_to_adapt(parameter: Word) -> Word:
    """The bytes for an `Array` record, followed by its strides, or for a `_Loan`."""
    return parameter[Parameter.rank].get() * WORD_BYTES + ctypes.sizeof(Array)


def refuse_if(routine: Routine, condition: Flag) -> None:
    """Python repeats the check, and explains it."""
    with routine.when(condition):
        routine.call("PyErr_Clear")
        routine.give()


def _describe(routine: Routine, known: Word) -> None:
    parameter, value, array, _ = routine.params
    with routine.when(known[KnownType.attribute].get().differs(0)):
        attribute = routine.call("PyObject_GetAttr", value, known[KnownType.attribute].get())
        routine.call("Py_DecRef", attribute)
        refuse_if(routine, attribute.differs(routine.external("False")))
        answer = routine.call(
            "PyObject_VectorcallMethod", known[KnownType.method].get(), routine.local(value).address, 1, 0
        )
        routine.call("Py_DecRef", answer)
        refuse_if(routine, answer.differs(routine.external("False")))
    tensor = routine.stack(ctypes.sizeof(Tensor))
    refuse_if(routine, routine.call(known[KnownType.describe].get(), value, tensor, returns="i32").differs(0))
    rank, item = parameter[Parameter.rank].get(), parameter[Parameter.item_bytes].get()
    wrong_type = tensor[Tensor.dtype].get() - parameter[Parameter.dlpack_type].get()
    device = parameter[Parameter.device_type].get()
    mismatch = wrong_type | tensor[Tensor.rank].get() - rank | tensor[Tensor.device_type].get() - device
    data, steps = tensor[Tensor.data].get() + tensor[Tensor.byte_offset].get(), tensor[Tensor.strides].get()
    routine.give_if((mismatch | data & item - 1).differs(0) | data.equals(0) | (rank > 0) & steps.equals(0))
    with routine.when(device.differs(dlpack.CPU)):
        stream, current_stream = routine.local(0), known[KnownType.current_stream].get()
        routine.give_if(tensor[Tensor.device_id].get().differs(0) | current_stream.equals(0))
        status = routine.call(current_stream, device, 0, stream.address, returns="i32")
        refuse_if(routine, (status | stream.get()).differs(0))  # Only Python orders work across streams.

    shape, strides = tensor[Tensor.shape].get(), array + ctypes.sizeof(Array)
    dense_step, gaps = routine.local(1), routine.local(0)
    with routine.count(0, rank) as from_end:
        axis = rank - from_end - 1
        length, step = shape.word(axis).get(), steps.word(axis).get()
        strides.word(axis).set(step * item)
        gaps.add(((length > 1) & step.differs(dense_step.get())).pick(1, 0))
        dense_step.set(dense_step.get() * length)
    is_dense = gaps.get().equals(0) | dense_step.get().equals(0)
    for field, word in (
        (Array.data, data),
        (Array.rank, rank),
        (Array.shape, shape),
        (Array.strides, strides),
        (Array.dtype, parameter[Parameter.dtype].get()),
        (Array.flags, is_dense.pick(C_CONTIGUOUS, 0) | ALIGNED | WRITEABLE),
    ):
        array[field].set(word)
    routine.give(array)


def _borrow(routine: Routine) -> None:
    _, value, loan, loans = routine.params
    view = routine.call("PyMemoryView_FromObject", value)
    refuse_if(routine, view.equals(0))
    array = routine.call("PyArray_FromAny", view, 0, 0, 0, 0, 0)
    routine.call("Py_DecRef", view)
    refuse_if(routine, array.equals(0))
    loan[_Loan.array].set(array)
    loan[_Loan.next].set(loans.word().get())
    loans.word().set(loan)
    routine.give(array)


def _view_on_gpu(routine: Routine, known: Word) -> None:
    view = routine.call("PyObject_GetAttr", routine.params[1], known[KnownType.cuda_view].get())
    refuse_if(routine, view.equals(0))
    routine.call("Py_DecRef", view)  # The value keeps it.
    routine.give(view.equals(routine.external("None")).pick(0, view))


def return_loans(routine: Routine, loans: Cell) -> None:
    with routine.forever() as returning:
        loan = loans.get()
        routine.jump_if(loan.equals(0), returning.done)
        loans.set(loan[_Loan.next].get())
        routine.call("Py_DecRef", loan[_Loan.array].get())


def define_adapt(module: ModuleBuilder) -> Routine:
    """Gives an `Array` record for a value of a `KnownType`, made in the room that is passed if need be, or else 0.

    The last parameter is the address of a list for `return_loans`.
    """
    routine = Routine(module, "adapt", 4)
    (parameter, value, *_), size = routine.params, MAX_KNOWN_TYPES * ctypes.sizeof(KnownType)
    table = routine.address_of(module.variable(KNOWN_TYPES, f"global [{size} x i8] zeroinitializer, align 8"))
    with routine.count(0, MAX_KNOWN_TYPES) as index:
        known = table.record(KnownType, index)
        with routine.when(known[KnownType.type].get().equals(value[Object.type].get())):
            with routine.when(known[KnownType.describe].get().differs(0)):
                _describe(routine, known)
            is_for_gpu = parameter[Parameter.device_type].get().differs(dlpack.CPU)
            with routine.when(known[KnownType.cuda_view].get().differs(0)):
                routine.give_if(~is_for_gpu)
                _view_on_gpu(routine, known)
            routine.give_if(is_for_gpu)
            routine.give_if(known[KnownType.lends].get().equals(0), value)
            _borrow(routine)
    routine.give()
    return routine
