"""The launches of a lowered program as LLVM kernels. The shared emitter writes all that is not particular to a GPU."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import PurePath

from kscript.errors import Span
from kscript.ir.dtypes import BFLOAT16, BOOL, FLOAT32, INT32, INT64, UINT8
from kscript.ir.launches import AXIS_LIMITS, THREAD_AXES, WIDEST_ACCESS, Launch, shared_bytes_of
from kscript.ir.nodes import Allocate, Binary, Buffer, Call, Cast, Const, Effect, Expr, For, Let, Reduce, Stmt, Var
from kscript.ir.program import ArrayArgument, Program
from kscript.ir.traverse import find, free_names
from kscript.target import Target
from kscript_cuda import effects, tensor_cores
from kscript_cuda.device import MAP_BYTES, MAP_PADDING
from kscript_cuda.functions import exponential, remainder
from kscript_llvm.abi import Fault, Module, Status
from kscript_llvm.builder import FunctionBuilder, ModuleBuilder
from kscript_llvm.indices import Operand, as_index, counter_index
from kscript_llvm.memory import Storage
from kscript_llvm.statements import StatementEmitter
from kscript_llvm.values import ELEMENT, Value, constant

_SHARED_ALIGNMENT = 1024  # a swizzled tile needs it
_ALWAYS_FITS = 256  # threads in a block, however many registers each has
_BAND_ROWS = 16
_GLOBAL = "ptr addrspace(1)"
_FIRST_NODE = 1 << 20  # above the metadata that the builder numbers


TensorMap = tuple[Buffer, tuple[int, ...]]  # an array, and the shape of the boxes that are copied from it


@dataclass(slots=True)
class Entry:
    """A kernel takes `maps`, the address of the fault record, and `parameters`: buffers, then scalars by width.

    Each of `maps` has the shape of its array. If there are any, padding comes first.
    """

    name: str
    parameters: list[Buffer | Var]
    block: tuple[int, ...]
    maps: dict[TensorMap, tuple[Expr, ...]]
    shared_bytes: int = 0
    can_fail: bool = False


@dataclass(slots=True)
class DeviceModule:
    """The kernels of one program. `lines` are the source lines by the file and line that the PTX will name."""

    program: Program
    target: Target
    builder: ModuleBuilder = field(default_factory=ModuleBuilder)
    faults: dict[Fault, int] = field(default_factory=dict)
    lines: dict[tuple[str, int], Span] = field(default_factory=dict)
    _nodes: dict[str, str] = field(default_factory=dict)
    _annotations: list[str] = field(default_factory=list)

    def add(self, launch: Launch) -> Entry:
        block = tuple(prod(_constant(loop.stop) for loop in launch.along(axis)) for axis in THREAD_AXES)
        own = {loop.var for loop in launch.loops}
        name = f"{_ascii(self.program.name).replace('.', '_')}_launch{len(self._annotations)}"
        copies = [effect for effect in find(Effect, launch.body) if effect.name == "copy_tensor"]
        maps = {_map_key(effect): effect.values[: len(effect.values) // 3] for effect in copies}
        extents = [Let(loop.var, loop.stop) for loop in launch.along("blockIdx.x")[not _is_banded(launch) :]]
        used = [each for each in free_names((*extents, *launch.body)) if each not in own]
        entry = Entry(
            name, sorted(used, key=lambda each: -each.dtype.bytes if isinstance(each, Var) else -16), block, maps
        )
        about = (
            f'name: "{name}", unit: {self._unit}, type: !DISubroutineType(types: !{{}}), spFlags: DISPFlagDefinition'
        )
        scope = self._node(f"distinct !DISubprogram({about})")
        types = [f"ptr byval([{size} x i8]) align 16" for size in (MAP_PADDING, *[MAP_BYTES] * len(maps)) if maps]
        types += [_GLOBAL, *map(self._parameter_type, entry.parameters)]
        attributes = f'convergent "no-jump-tables"="true" !dbg {scope}'
        function = self.builder.function(name, "void", types, attributes=attributes)
        notes = f'ptr {function.symbol}, !"kernel", i32 1'
        if prod(block) > _ALWAYS_FITS:  # Otherwise ptxas does better when it is not told.
            notes += f', !"maxntidx", i32 {prod(block)}, !"minctasm", i32 1'
        if maps:
            notes += f', !"grid_constant", !{{{", ".join(f"i32 {n + 2}" for n in range(len(maps)))}}}'
        self._annotations.append(self._node(f"!{{{notes}}}"))
        _KernelEmitter(self, function, entry, scope).kernel(launch)
        return entry

    def finish(self) -> Module:
        version = self._node('!{i32 2, !"Debug Info Version", i32 3}')
        named = {
            "llvm.dbg.cu": self._unit,
            "llvm.module.flags": version,
            "nvvm.annotations": ", ".join(self._annotations),
        }
        lines = [f"{name} = {node}" for node, name in self._nodes.items()]
        lines += [f"!{name} = !{{{nodes}}}" for name, nodes in named.items()]
        return Module(self.builder.text() + "\n".join(lines), tuple(self.faults), needs_optimizer=True)

    def status_of(self, fault: Fault) -> int:
        return Status.FIRST_FAULT + self.faults.setdefault(fault, len(self.faults))

    def location(self, span: Span, scope: str) -> str:
        name = _ascii(PurePath(span.file).name)
        self.lines.setdefault((name, span.line), span)
        inner = self._node(f"!DILexicalBlockFile(scope: {scope}, file: {_file(name)}, discriminator: 0)")
        return f", !dbg {self._node(f'!DILocation(line: {span.line}, scope: {inner})')}"

    @property
    def _unit(self) -> str:
        about = f"language: DW_LANG_Python, file: {_file('kernel')}, emissionKind: DebugDirectivesOnly"
        return self._node(f"distinct !DICompileUnit({about})")

    def _node(self, text: str) -> str:
        return self._nodes.setdefault(text, f"!{_FIRST_NODE + len(self._nodes)}")

    def _parameter_type(self, parameter: Buffer | Var) -> str:
        if isinstance(parameter, Var):
            limits = f" range(i64 0, {1 << 62})" if parameter.role == "size" else ""
            return "i8" if parameter.dtype is BOOL else ELEMENT[parameter.dtype] + limits
        arrays = [each for each in self.program.arguments if isinstance(each, ArrayArgument)]
        argument = next((each for each in arrays if each.buffer is parameter), None)
        # LLVM takes `noalias` to mean that no other thread writes either, so only inputs can have it.
        is_input = argument is not None and not argument.written and not argument.may_alias
        return _GLOBAL + " noalias readonly" * is_input


def _is_banded(launch: Launch) -> bool:
    """Whether blocks take the tiles of a product on tensor cores, which memory could not feed row by row."""
    return len(launch.along("blockIdx.x")) > 1 and any("mma" in each.name for each in find(Effect, launch.body))


def _constant(extent: Expr) -> int:
    assert isinstance(extent, Const)
    return int(extent.value)


def _map_key(copy: Effect) -> TensorMap:
    rank = len(copy.values) // 3
    return copy.cells[2].buffer, tuple(map(_constant, copy.values[rank : 2 * rank]))


def _ascii(name: str) -> str:
    return re.sub(r"[^\w.]|^(?=\d)", "_", name, flags=re.ASCII)


def _file(name: str) -> str:
    return f'!DIFile(filename: "{name}", directory: "")'


class _KernelEmitter(StatementEmitter):
    def __init__(self, module: DeviceModule, function: FunctionBuilder, entry: Entry, scope: str) -> None:
        super().__init__(function, module.target, module.program.fastmath, for_optimizer=False)
        self.memory.vectors_are_aligned = function.hoists_from_branches = True
        self._module = module
        self._entry = entry
        self._scope = scope
        self._maps = dict(zip(entry.maps, function.params[1:], strict=False))
        self._record, *self._arguments = function.params[-len(entry.parameters) - 1 :]

    def kernel(self, launch: Launch) -> None:
        for parameter, ref in zip(self._entry.parameters, self._arguments, strict=True):
            if isinstance(parameter, Buffer):
                self.storages[parameter] = Storage(self._generic(ref), parameter.dtype, 0)
            elif parameter.role == "size":
                self.variables[parameter] = counter_index(ref)
            else:
                value = Value(UINT8 if parameter.dtype is BOOL else parameter.dtype, ref)
                self.variables[parameter] = self.ops.cast(value, parameter.dtype)
        for axis in AXIS_LIMITS:
            if loops := launch.along(axis):
                self._bind_axis(axis, loops, axis == "blockIdx.x" and _is_banded(launch))
        self._lay_out_shared([each.buffer for each in find(Allocate, launch.body) if each.buffer.scope == "shared"])
        self.body(launch.body)

    def _generic(self, pointer: str) -> str:
        return self.function.pure(f"addrspacecast {_GLOBAL} {pointer} to ptr")

    def _bind_axis(self, axis: str, loops: Sequence[For], is_banded: bool) -> None:
        ops, register = self.ops, axis.replace("blockIdx", "ctaid").replace("threadIdx", "tid")
        extents = [_constant(loop.stop) if isinstance(loop.stop, Const) else AXIS_LIMITS[axis] for loop in loops]
        known = self.function.module.metadata(f"i32 0, i32 {min(max(prod(extents), 1), AXIS_LIMITS[axis])}")
        rest = Value(
            INT32, self.function.value(f"{ops.intrinsic(f'nvvm.read.ptx.sreg.{register}', 'i32')}, !range {known}")
        )
        if is_banded:
            rest = self._down_bands(rest, *(ops.cast(self.value(loop.stop), INT32) for loop in loops[-2:]))
        for loop, limit in zip(loops[::-1], extents[::-1], strict=True):
            digit = rest
            if loop is not loops[0]:
                extent = ops.cast(self.value(loop.stop), INT32)
                digit, rest = ops.op("urem", rest, extent), ops.op("udiv", rest, extent)
            self.variables[loop.var] = as_index(ops.convert("zext", digit, INT64), limit)

    def _down_bands(self, number: Value, rows: Value, columns: Value) -> Value:
        """Renumber blocks to go down the columns of a band of rows, so that those that run together share operands."""
        op, band = self.ops.op, self.ops.elementwise("umin", rows, constant(_BAND_ROWS, INT32))
        in_matrix = op("urem", number, op("mul", rows, columns))
        in_band = op("urem", in_matrix, op("mul", band, columns))
        rows_before = op("udiv", op("sub", in_matrix, in_band), columns)
        height = self.ops.elementwise("umin", op("sub", rows, rows_before), band)
        place = op("add", op("mul", op("urem", in_band, height), columns), op("udiv", in_band, height))
        return op("add", op("sub", number, in_band), place)

    def _lay_out_shared(self, buffers: Sequence[Buffer]) -> None:
        """All of it is dynamic, since LLVM would load ahead from an array of known size, and so race.

        A buffer is aligned to the greatest power of two that divides its size.
        """
        sizes = {buffer: shared_bytes_of(buffer) for buffer in buffers}
        for buffer in sorted(sizes, key=lambda buffer: -(sizes[buffer] & -sizes[buffer])):
            definition = f"external addrspace(3) global [0 x i8], align {_SHARED_ALIGNMENT}"
            start = f"addrspacecast (ptr addrspace(3) {self.function.module.variable('shared', definition)} to ptr)"
            pointer = self.function.element("i8", start, self._entry.shared_bytes)
            self.storages[buffer] = Storage(pointer, buffer.dtype, len(self.storages) + 1)
            self._entry.shared_bytes += sizes[buffer]

    def allocate(self, allocation: Allocate) -> None:
        buffer = allocation.buffer
        if buffer not in self.storages:
            count = _constant(buffer.shape[0])
            # With the type of the cells, since LLVM makes vectors of bytes that it then cannot select code for.
            cells = f"[{count} x {'i8' if buffer.dtype is BOOL else ELEMENT[buffer.dtype]}]"
            # To LLVM a branch on an unwritten scalar would mean that anything may happen.
            initial = "zeroinitializer" if count * buffer.dtype.bytes <= 8 else ""
            pointer = self.function.alloca(cells, WIDEST_ACCESS, initial)
            self.storages[buffer] = Storage(pointer, buffer.dtype, len(self.storages) + 1)
        self.body(allocation.body)

    def spread(self, loop: For) -> None:
        raise TypeError(f"loop {loop.name} is {loop.kind.value} inside a launch")

    def statement(self, stmt: Stmt) -> None:
        span = stmt.cells[0].span if isinstance(stmt, (Reduce, Effect)) and stmt.cells else getattr(stmt, "span", None)
        if span is not None:
            self.function.location = self._module.location(span, self._scope)
        if isinstance(stmt, Effect):
            if stmt.name == "copy_tensor":
                tensor_cores.copy_tensor(self, stmt, self._maps[_map_key(stmt)])
            else:
                effects.EMITTERS[stmt.name](self, stmt)
            self.memory.forget()
        else:
            super().statement(stmt)

    def _translate(self, expr: Expr) -> Operand:
        if isinstance(expr, Call) and expr.name == "fmod" and expr.dtype.bits > 16:
            return remainder(self.ops, *map(self.value, expr.args))
        if isinstance(expr, Call) and expr.name in ("exp", "exp2") and expr.dtype is FLOAT32:
            return exponential(self.ops, self.value(expr.args[0]), base_two=expr.name == "exp2")
        if isinstance(expr, Binary) and expr.op in ("shl", "shr") and expr.dtype.bits == 64:
            if not isinstance(expr.right, Const):
                return self._shift(expr)
        if (
            isinstance(expr, Cast)
            and (expr.value.dtype, expr.dtype) == (FLOAT32, BFLOAT16)
            and self.target.capability >= 80
        ):
            single = self.value(expr.value)
            rounding = f'call i16 asm "cvt.rn.bf16.f32 $0, $1;", "=h,f"({single.typed}) memory(none)'
            return Value(BFLOAT16, self.function.pure(rounding, single.ref))
        return super()._translate(expr)

    def _shift(self, expr: Binary) -> Value:
        """LLVM knows that PTX clamps the count, but forgets that it reads only 32 bits of it."""
        value, count = self.value(expr.left), self.value(expr.right)
        clamped = self.ops.convert("trunc", self.ops.elementwise("umin", count, constant(64, count.dtype)), INT32)
        name = "shl.b64" if expr.op == "shl" else "shr.s64" if expr.dtype.kind == "int" else "shr.u64"
        call = f'call i64 asm "{name} $0, $1, $2;", "=l,l,r"({value.typed}, {clamped.typed}) memory(none)'
        return Value(expr.dtype, self.function.pure(call, value.ref, clamped.ref))

    def fail(self, fault: Fault | None, values: Sequence[Value]) -> None:
        """The first thread to fail fills the record. Its exit releases any barrier that waits for it."""
        assert fault is not None
        self._entry.can_fail = True
        function = self.function
        record, status = self._generic(self._record), self._module.status_of(fault)
        claim = function.value(f"cmpxchg ptr {record}, i64 0, i64 {status} monotonic monotonic")
        with function.when(function.value(f"extractvalue {{i64, i1}} {claim}, 1")):
            for number, value in enumerate(values, 1):
                function.store("i64", value.ref, function.element("i64", record, number))
        function.ret()
