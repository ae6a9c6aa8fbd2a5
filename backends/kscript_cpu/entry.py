"""The native entry: one vectorcall function, that serves every kernel from its `Signature`.

It takes the calls whose arguments are plain arrays and numbers and for which a variant is already routed. Anything
else, errors included, goes to the object's own `__call__`.
"""

import ctypes

import numpy as np

from kscript.target import Target
from kscript_cpu.callable import Instance
from kscript_cpu.execute import define_execute, define_run, pass_to_python
from kscript_cpu.foreign import define_adapt, refuse_if, return_loans, room_to_adapt
from kscript_cpu.records import (
    ARGUMENT_COUNT_MASK,
    C_CONTIGUOUS,
    ENTRY,
    TYPE_TAG_MASK,
    WORD_BYTES,
    WRITEABLE,
    Argument,
    Array,
    Extent,
    Form,
    NumpyType,
    Object,
    Pair,
    Parameter,
    Route,
    Signature,
)
from kscript_cpu.routines import Cell, Flag, Routine, Word
from kscript_llvm.builder import ModuleBuilder

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def _define_bind(module: ModuleBuilder) -> Routine:
    """Put keywords and defaults in their places. Gives 0 unless each parameter gets one value."""
    routine = Routine(module, "bind", 5)
    signature, args, given, keywords, bound = routine.params
    routine.give_if(given > signature[Signature.positional_count].get())
    keyword_count, used = routine.local(0), routine.local(0)
    with routine.when(keywords.differs(0)):
        keyword_count.set(keywords[Object.payload].get())
    routine.call("memcpy", bound, args, given * WORD_BYTES)
    with routine.count(given, signature[Signature.parameter_count].get()) as index:
        parameter = signature[Signature.parameters].get().record(Parameter, index)
        bound.word(index).set(parameter[Parameter.default].get())
        with routine.count(0, keyword_count.get()) as position:
            name = (keywords + Object.first_item.offset).word(position).get()
            with routine.when(name.equals(parameter[Parameter.name].get())):
                bound.word(index).set(args.word(given + position).get())
                used.add(1)
        routine.give_if(bound.word(index).get().equals(0))
    routine.give(used.get().equals(keyword_count.get()).pick(1, 0))
    return routine


def _define_unbox(module: ModuleBuilder) -> Routine:
    """Store a number in its parameter's type. Gives 0 for one that is out of range or of an unusual kind."""
    routine = Routine(module, "unbox", 3)
    parameter, number, destination = routine.params
    code, kind, form = routine.code, number[Object.type].get(), parameter[Parameter.form].get()
    value = destination.word()
    value.set(number[Object.payload].get())
    is_real = kind.equals(routine.external("float")) | kind.equals(routine.external("numpy.float64"))
    is_narrow = kind.equals(routine.external("numpy.float32")) | kind.equals(routine.external("numpy.float16"))
    with routine.when(is_narrow):
        code.store("double", code.call_external("double", "PyFloat_AsDouble", ("i64", str(number))), value.pointer)
    with routine.when(~(is_real | is_narrow)):
        with routine.when(kind.differs(routine.external("numpy.int64"))):
            with routine.when(kind.differs(routine.external("int")) & kind.differs(routine.external("bool"))):
                is_whole = routine.call("PyType_IsSubtype", kind, routine.external("numpy.integer"), returns="i32")
                routine.give_if(is_whole.equals(0))
            overflow = routine.local(0)
            value.set(routine.call("PyLong_AsLongLongAndOverflow", number, overflow.address))
            with routine.when(value.get().equals(-1)):
                refuse_if(routine, (overflow.get() | routine.call("PyErr_Occurred")).differs(0))
        whole = value.get()
        routine.give_if((whole < parameter[Parameter.lowest].get()) | (whole > parameter[Parameter.highest].get()))
        routine.give_if(form.equals(Form.INTEGER), 1)
        code.store("double", code.value(f"sitofp i64 {whole} to double"), value.pointer)
    routine.give_if(form.equals(Form.FLOAT64), 1)
    routine.give_if(form.differs(Form.FLOAT32))
    real = code.load("double", value.pointer)
    size = code.call_external("double", "llvm.fabs.f64", ("double", real))
    too_large = Flag(code, code.value(f"fcmp ogt double {size}, {_LARGEST_FLOAT32!r}"))
    routine.give_if(too_large & Flag(code, code.value(f"fcmp one double {size}, 0x7FF0000000000000")))
    code.store("float", code.value(f"fptrunc double {real} to float"), value.pointer)
    routine.give(1)
    return routine


def _define_measure(module: ModuleBuilder) -> Routine:
    """The extent and `layout_code` of an array that is not dense. Gives 0 for an output that may overlap itself."""
    routine = Routine(module, "measure", 3)
    parameter, array, extent = routine.params
    rank, item = parameter[Parameter.rank].get(), parameter[Parameter.item_bytes].get()
    shape, strides, data = array[Array.shape].get(), array[Array.strides].get(), array[Array.data].get()
    is_written = (parameter[Parameter.flags].get() & WRITEABLE).differs(0)
    extent[Extent.low].set(data)
    extent[Extent.high].set(data + item)
    code = routine.local(1)
    with routine.count(0, rank) as axis:
        last, stride = shape.word(axis).get() - 1, strides.word(axis).get()
        extent.word((stride < 0).pick(0, 1)).add(last * stride)
        distance = abs(stride)
        code.set(code.get() * 4 + ((last > 0) & (distance <= item)).pick(stride // item + 2, 0))
        with routine.when(is_written & (last > 0)):
            # No two cells coincide if each axis steps past all that the axes with smaller strides span.
            reach = routine.local(item)
            with routine.count(0, rank) as other:
                step = abs(strides.word(other).get())
                with routine.when(other.differs(axis) & (step <= distance)):
                    reach.add((shape.word(other).get() - 1) * step)
            routine.give_if(distance < reach.get())
    routine.give(code.get())
    return routine


def _define_same_view(module: ModuleBuilder) -> Routine:
    routine = Routine(module, "same_view", 3)
    rank, one, other = routine.params
    with routine.count(0, rank) as axis:
        for field in (Argument.shape, Argument.byte_strides):
            routine.give_if(one[field].get().word(axis).get().differs(other[field].get().word(axis).get()))
    routine.give(one[Argument.data].get().equals(other[Argument.data].get()).pick(1, 0))
    return routine


def _define_reach(module: ModuleBuilder) -> Routine:
    """The bytes that an array spans along the axes whose strides are not multiples of `period`."""
    routine = Routine(module, "reach", 3)
    parameter, argument, period = routine.params
    reach = routine.local(parameter[Parameter.item_bytes].get())
    with routine.count(0, parameter[Parameter.rank].get()) as axis:
        step = abs(argument[Argument.byte_strides].get().word(axis).get())
        last = (argument[Argument.shape].get().word(axis).get() - 1).at_least(0)
        reach.add((step % period).equals(0).pick(0, last * step))
    routine.give(reach.get())
    return routine


def _define_interleave(module: ModuleBuilder) -> Routine:
    """Whether two arrays keep to different parts of one of the first's strides, as the halves of a matrix's rows do."""
    reach, routine = _define_reach(module), Routine(module, "interleave", 5)
    parameter, other_parameter, argument, other_argument, distance = routine.params
    with routine.count(0, parameter[Parameter.rank].get()) as axis:
        period = abs(argument[Argument.byte_strides].get().word(axis).get())
        with routine.when(period > 0):
            start = (distance % period + period) % period
            end = start + routine.call(reach, other_parameter, other_argument, period)
            routine.give_if((routine.call(reach, parameter, argument, period) <= start) & (end <= period), 1)
    routine.give()
    return routine


class _EntryWriter:
    def __init__(self, module: ModuleBuilder, execute: Routine) -> None:
        self._bind, self._unbox, self._measure = _define_bind(module), _define_unbox(module), _define_measure(module)
        self._adapt, self._same_view = define_adapt(module), _define_same_view(module)
        self._interleave = _define_interleave(module)
        self._routine = routine = Routine(module, ENTRY, 4, exported=True, plain=False)
        self._slow = routine.code.fresh()
        self._signature = signature = routine.params[0][Instance.signature].get()
        self._layout, self._elements, self._aliases, self._loans = (routine.local(0) for _ in range(4))

        count = signature[Signature.parameter_count].get()
        self._arguments = routine.stack(count * (ctypes.sizeof(Argument) + ctypes.sizeof(Extent) + WORD_BYTES))
        self._extents = self._arguments.record(Argument, count)
        self._objects = self._bound_objects(count)
        with routine.count(0, count) as index:
            self._describe(index)
        with routine.count(0, signature[Signature.pair_count].get()) as index:
            self._check_overlap(signature[Signature.pairs].get().record(Pair, index))
        self._try_routes(execute)
        self._call_python()

    def _leave_if(self, condition: Flag) -> None:
        self._routine.jump_if(condition, self._slow)

    def _bound_objects(self, count: Word) -> Cell:
        routine, signature = self._routine, self._signature
        _, args, flagged_count, keywords = routine.params
        given, objects = flagged_count & ARGUMENT_COUNT_MASK, routine.local(args)
        irregular = given - count | given - signature[Signature.positional_count].get() | keywords
        with routine.when(irregular.differs(0)):
            bound = self._extents.record(Extent, count)
            self._leave_if(routine.call(self._bind, signature, args, given, keywords, bound).equals(0))
            objects.set(bound)
        return objects

    def _describe(self, index: Word) -> None:
        routine = self._routine
        parameter = self._signature[Signature.parameters].get().record(Parameter, index)
        value = self._objects.get().word(index).get()
        argument, extent = self._arguments.record(Argument, index), self._extents.record(Extent, index)
        has_numpy_type = value[Object.type].get().equals(parameter[Parameter.numpy_type].get())

        def array() -> None:
            self._describe_array(parameter, self._as_array(parameter, value), argument, extent)

        def scalar() -> None:
            argument[Argument.data].set(has_numpy_type.pick(value + Object.payload.offset, extent))
            with routine.when(value[Object.type].get().differs(parameter[Parameter.numpy_type].get())):
                self._leave_if(routine.call(self._unbox, parameter, value, extent).equals(0))

        routine.branch(parameter[Parameter.form].get().equals(Form.ARRAY), array, scalar)

    def _as_array(self, parameter: Word, value: Word) -> Word:
        routine = self._routine
        array = routine.local(value)
        with routine.when(value[Object.type].get().differs(parameter[Parameter.numpy_type].get())):
            room = routine.stack(room_to_adapt(parameter))
            array.set(routine.call(self._adapt, parameter, value, room, self._loans.address))
            self._leave_if(array.get().equals(0))
        return array.get()

    def _describe_array(self, parameter: Word, array: Word, argument: Word, extent: Word) -> None:
        routine = self._routine
        rank, flags, needed = array[Array.rank].get(), array[Array.flags].get(), parameter[Parameter.flags].get()
        tag = array[Array.dtype].get()[NumpyType.tag].get() & TYPE_TAG_MASK
        data, shape = array[Array.data].get(), array[Array.shape].get()
        argument[Argument.data].set(data)
        argument[Argument.shape].set(shape)
        argument[Argument.byte_strides].set(array[Array.strides].get())
        wrong_type, wrong_rank = tag - parameter[Parameter.type_tag].get(), rank - parameter[Parameter.rank].get()
        self._leave_if((wrong_type | wrong_rank | (flags & needed) - needed).differs(0))
        size = routine.local(1)
        with routine.count(0, rank) as axis:
            size.set(size.get() * shape.word(axis).get())
        self._elements.add(size.get())
        extent[Extent.low].set(data)
        extent[Extent.high].set(data + size.get() * parameter[Parameter.item_bytes].get())
        with routine.when((flags & C_CONTIGUOUS).equals(0)):
            code = routine.call(self._measure, parameter, array, extent)
            self._leave_if(code.equals(0))
            self._layout.add(code * parameter[Parameter.salt].get())

    def _check_overlap(self, pair: Word) -> None:
        routine = self._routine
        indices = pair[Pair.first].get(), pair[Pair.second].get()
        one, other = (self._extents.record(Extent, index) for index in indices)
        overlap = (one[Extent.low].get() < other[Extent.high].get()) & (
            other[Extent.low].get() < one[Extent.high].get()
        )
        with routine.when(overlap):
            parameters = [self._signature[Signature.parameters].get().record(Parameter, index) for index in indices]
            arguments = [self._arguments.record(Argument, index) for index in indices]
            distance = other[Extent.low].get() - one[Extent.low].get()
            apart = routine.local(0)
            with routine.when(distance.differs(0)):
                apart.set(routine.call(self._interleave, *parameters, *arguments, distance))
            with routine.when(apart.get().equals(0)):
                bit = pair[Pair.alias_bit].get()
                self._leave_if(bit.equals(0))
                self._leave_if(routine.call(self._same_view, parameters[0][Parameter.rank].get(), *arguments).equals(0))
                self._aliases.add(bit)

    def _try_routes(self, execute: Routine) -> None:
        routine = self._routine
        following = routine.local(self._signature[Signature.routes].get())
        with routine.forever() as searching:
            route = following.get()
            routine.jump_if(route.equals(0), searching.done)
            following.set(route[Route.next].get())
            mismatch = route[Route.layout].get() - self._layout.get() | route[Route.aliases].get() - self._aliases.get()
            routine.jump_if(mismatch.differs(0), searching.next)
            elements = self._elements.get()
            routine.jump_if(elements > route[Route.most_elements].get(), searching.next)
            code, objects = route[Route.code].get(), self._objects.get()
            outcome = routine.call(execute, self._signature, code, self._arguments, elements, objects)
            with routine.when(outcome.differs(routine.external("NotImplemented"))):
                return_loans(routine, self._loans)
                routine.give(outcome)

    def _call_python(self) -> None:
        routine = self._routine
        routine.code.do(f"br label %{self._slow}")
        routine.code.label(self._slow)
        return_loans(routine, self._loans)
        pass_to_python(routine)


def entry_module(target: Target) -> ModuleBuilder:
    module = ModuleBuilder()
    execute = define_execute(module)
    _EntryWriter(module, execute)
    define_run(module, execute)
    return module
