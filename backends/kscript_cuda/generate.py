"""A lowered program as PTX, and as the plan that tells the host how to launch it. The plan is JSON; `plan` reads it."""

from dataclasses import astuple
from typing import Any

from kscript.ir.launches import BLOCK_AXES, launch_at
from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import Allocate, Assert, Body, Buffer, Expr, For, If, Let, LoopKind, Stmt, Var
from kscript.ir.program import ArrayArgument, Program
from kscript.ir.traverse import variables
from kscript.runtime.faults import fault_to_json
from kscript.runtime.interface import Binary
from kscript.target import Target
from kscript_cuda.emit import DeviceModule
from kscript_cuda.formulas import encode
from kscript_llvm.abi import Fault, Status
from kscript_llvm.compile import assembly


def generate(program: Program, target: Target) -> Binary:
    with deep_recursion():
        module = DeviceModule(program, target)
        details = _Planner(module).details()
        return Binary(assembly(module.finish(), target).encode(), details)


def source(program: Program, target: Target, kind: str) -> str:
    if kind in ("ptx", "asm"):
        return generate(program, target).code.decode()
    if kind != "llvm":
        raise ValueError(f"unknown kind of source {kind!r}; the kinds are 'lowered', 'llvm' and 'ptx'")
    module = DeviceModule(program, target)
    _Planner(module).details()
    return module.finish().text


class _Planner:
    """Variables and buffers become numbered slots."""

    def __init__(self, module: DeviceModule) -> None:
        self._module = module
        self._slots: dict[Buffer | Var, int] = {}
        self._shared_bytes: dict[str, int] = {}
        self._read_by_host: set[int] = set()

    def details(self) -> dict[str, Any]:
        program = self._module.program
        return {
            "arguments": list(map(self._argument, program.arguments)),
            "checks": self._steps(program.checks),
            "results": [[self._slot(each.buffer), list(map(self._formula, each.shape))] for each in program.results],
            "body": self._steps(program.body),
            "entries": self._shared_bytes,
            "read_by_host": sorted(self._read_by_host),
            "faults": [fault_to_json(each.failure, each.message, each.span) for each in self._module.faults],
            "lines": [[name, *astuple(span)] for (name, _), span in self._module.lines.items()],
        }

    def _slot(self, name: Buffer | Var) -> int:
        return self._slots.setdefault(name, len(self._slots))

    def _formula(self, expr: Expr) -> Any:
        formula = encode(expr, self._slot)
        self._read_by_host.update(map(self._slot, variables(expr)))
        return formula

    def _argument(self, argument: ArrayArgument | Var) -> int | list[int]:
        if isinstance(argument, Var):
            return self._slot(argument)
        return [self._slot(argument.buffer), *map(self._slot, (*argument.shape, *argument.byte_strides))]

    def _steps(self, body: Body) -> list[Any]:
        return list(map(self._step, body))

    def _step(self, stmt: Stmt) -> list[Any]:
        formula = self._formula
        match stmt:
            case Let(var, value):
                return ["let", self._slot(var), formula(value)]
            case Assert(condition, message, failure, values, span):
                status = (
                    Status.DECLINED if failure == "decline" else self._module.status_of(Fault(failure, message, span))
                )
                return ["check", formula(condition), int(status), list(map(formula, values))]
            case Allocate(buffer, body):
                size = formula(buffer.shape[0])
                return ["allocate", self._slot(buffer), buffer.name, size, buffer.dtype.bytes, self._steps(body)]
            case If(condition, then, otherwise):
                return ["if", formula(condition), self._steps(then), self._steps(otherwise)]
            case For(kind=LoopKind.THREAD):
                return self._launch(stmt)
            case For(var, start, stop, body):
                return ["for", self._slot(var), formula(start), formula(stop), self._steps(body)]
        raise TypeError(f"the host cannot run this {type(stmt).__name__}")

    def _launch(self, outermost: For) -> list[Any]:
        launch = launch_at(outermost)
        entry = self._module.add(launch)
        buffers = [self._slot(each) for each in entry.parameters if isinstance(each, Buffer)]
        scalars = [[self._slot(each), each.dtype.name] for each in entry.parameters if isinstance(each, Var)]
        maps = [
            [self._slot(buffer), buffer.dtype.bytes, list(map(self._formula, shape)), list(box)]
            for (buffer, box), shape in entry.maps.items()
        ]
        self._shared_bytes[entry.name] = entry.shared_bytes
        grid = [[self._formula(loop.stop) for loop in launch.along(axis)] for axis in BLOCK_AXES]
        return ["launch", entry.name, grid, list(entry.block), maps, buffers, scalars, entry.can_fail]
