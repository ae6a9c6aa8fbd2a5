"""The command line: `kscript compile | run | tune | bench | info`."""

import argparse
import io
import sys
import time
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import kscript as ks
from kscript.graph.model import Model, Port, shapes_at
from kscript.graph.plan import Plan, Spec
from kscript.runtime.arguments import Array
from kscript.runtime.container import MAGIC
from kscript.runtime.files import replace_file

_SHORTEST_SEARCH = 2.0  # seconds for one kernel, which is what starting the workers leaves worthwhile
_INTERRUPTED = 130


def _bar(steps: Sequence[Any], action: str = "compiling") -> Iterable[Any]:
    from tqdm import tqdm  # slow to import, and a saved model runs without it

    bar: Iterable[Any] = tqdm(steps, action, unit="kernel", leave=False, disable=None)
    return bar


def _is_saved(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)).startswith((MAGIC, b"PK\x03\x04"))


def _model(options: argparse.Namespace) -> Model:
    if not _is_saved(options.model):
        return ks.from_onnx(options.model).build(options.target or "cpu", _bar)
    model = ks.load(options.model)
    if not isinstance(model, Model):
        raise ValueError(f"{options.model} holds a kernel and not a model; call it from Python with ks.load")
    if options.target not in (None, model.target.kind):
        raise ValueError(
            f"{options.model} is compiled for {model.target.kind}; give the ONNX file to change the target"
        )
    return model


def _read_arrays(path: str) -> Array | dict[str, Array]:
    try:
        with open(path, "rb") as file:
            loaded: Any = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (EOFError, ValueError, zipfile.BadZipFile):
        raise ValueError(f"{path} is not a .npy or .npz file of numbers") from None


def _converted(port: Port, array: Array) -> Array:
    """To the input's type, where that loses no more than a float's last digits."""
    dtype = Spec((), port.dtype).numpy
    return array.astype(dtype) if np.can_cast(array.dtype, dtype) or array.dtype.kind == dtype.kind == "f" else array


def _made_up(spec: Spec) -> Array:
    """Random floats, or else zeros, which are valid as indices."""
    return np.asarray(np.random.default_rng(0).random(spec.shape) * ("float" in spec.dtype)).astype(spec.numpy)


def _inputs(model: Model, options: argparse.Namespace) -> list[Array]:
    """The arrays in the files that were given, or else made-up ones."""
    ports = {port.name: port for port in model.inputs}
    if options.inputs and options.size:
        raise ValueError("--size is for made-up inputs; input files have sizes of their own")
    if not options.inputs:
        is_unspecified = model.plans and not options.size
        shapes = (
            [x.shape for x in model.plans[0].inputs] if is_unspecified else shapes_at(model.inputs, dict(options.size))
        )
        return [_made_up(Spec(shape, port.dtype)) for shape, port in zip(shapes, model.inputs, strict=True)]
    given: dict[str, Array] = {}
    for text in options.inputs:
        name, _, path = text.partition("=")
        if name not in ports or not path:
            name, path = next((port for port in ports if port not in given), f"input {len(given) + 1}"), text
        found = _read_arrays(path)
        given |= found if isinstance(found, dict) else {name: found}
    return model.bind(**{name: _converted(ports[name], x) if name in ports else x for name, x in given.items()})


def _describe(plan: Plan) -> str:
    shapes = ", ".join("x".join(map(str, spec.shape)) or "scalar" for spec in plan.inputs)
    weights = sum(map(len, plan.constants.values()))
    memory = f"{weights / 1e6:.1f} MB of weights, {plan.arena_bytes / 1e6:.1f} MB of arena"
    return f"for {shapes}: {len(plan.launches)} launches of {len(plan.kernels)} kernels, {memory}"


def _destination(options: argparse.Namespace) -> Path:
    path: Path = options.output or options.model.with_suffix(".ks")
    if path.exists() and path.stat().st_size and not _is_saved(path):
        raise ValueError(f"{path} exists and is not a compiled model, so it is left alone; choose another --output")
    return path


def _compile(options: argparse.Namespace) -> None:
    start, path, model = time.perf_counter(), _destination(options), _model(options)
    plan = model.plan_for(_inputs(model, options), _bar)
    model.save(path)
    print(f"Compiled {model.__name__} in {time.perf_counter() - start:.1f} s {_describe(plan)}.\nWrote {path}")


def _run(options: argparse.Namespace) -> None:
    model = _model(options)
    if options.output and options.output.suffix not in (".npz", *[".npy"] * (len(model.outputs) == 1)):
        raise ValueError(f"--output takes a .npz file, or a .npy file for a lone output, but got {options.output}")
    arrays = _inputs(model, options)
    if arrays and not options.inputs:
        print("No input files were given, so the inputs are made up.", file=sys.stderr)
    model.plan_for(arrays, _bar)
    made = model(*arrays)
    outputs = dict(zip(model.outputs, made if isinstance(made, tuple) else [made], strict=True))
    for name, array in outputs.items():
        print(f"{Port(name, array.dtype.name, array.shape)}\n{np.array2string(array, precision=4, threshold=20)}")
    if options.output:
        buffer = io.BytesIO()
        if options.output.suffix == ".npy":
            np.save(buffer, made)
        else:
            np.savez(buffer, **outputs)
        replace_file(options.output, [buffer.getbuffer()])
        print(f"Wrote {options.output}")


def _bench(options: argparse.Namespace) -> None:
    model = _model(options)
    arrays = _inputs(model, options)
    print(f"{model.__name__} on {model.target.kind} {_describe(model.plan_for(arrays, _bar))}\n")
    layers = model.profile(*arrays)
    total = sum(layer.seconds for layer in layers)
    rows = [("Layer", "Kernel", "Result", "ms", "Share")]
    rows += [
        (name, kernel, "x".join(map(str, shape)), f"{seconds * 1e3:.3f}", f"{seconds / total:.1%}")
        for name, kernel, shape, seconds in layers
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<>>", widths, strict=True)))
    timing = ks.benchmark(model, *arrays)
    print(f"\nA call takes {timing.median * 1e3:.3f} ms ± {timing.spread * 1e3:.3f} (min {timing.min * 1e3:.3f} ms)")


def _budgets(model: Model, plan: Plan, arrays: Sequence[Array], budget: float) -> dict[int, float]:
    """Seconds for each of the kernels that take longest, in proportion to their time."""
    times: Counter[int] = Counter()
    for launch, layer in zip(plan.launches, model.profile(*arrays), strict=True):
        times[launch.kernel] += layer.seconds  # type: ignore[assignment]
    chosen = dict(times.most_common())
    while len(chosen) > 1 and budget * min(chosen.values()) < _SHORTEST_SEARCH * sum(chosen.values()):
        chosen.popitem()
    return {kernel: budget * seconds / sum(chosen.values()) for kernel, seconds in chosen.items()}


def _tune(options: argparse.Namespace) -> None:
    from tqdm import tqdm

    path, model = _destination(options), _model(options)
    arrays = _inputs(model, options)
    plan = model.plan_for(arrays, _bar)
    kernels = list(plan.kernels)
    for number, seconds in _bar(list(_budgets(model, plan, arrays, options.budget).items()), "tuning"):
        launch, kernel = next(each for each in plan.launches if each.kernel == number), kernels[number].kernel
        examples = [_made_up(operand.spec) for operand in launch.operands]
        tuning = ks.tune(kernel, *examples, target=model.target, budget=seconds, progress=False).tuning
        kernels[number] = ks.build(kernel, model.target)
        tqdm.write(f"{launch.label}: {tuning}")
        if tuning.interrupted:
            break
    model.plans[model.plans.index(plan)] = replace(plan, kernels=tuple(kernels))
    model.save(path)
    print(f"Wrote {path}")


def _info(options: argparse.Namespace) -> None:
    if options.model is None:
        target = ks.Target("cpu")
        print(f"kscript {ks.__version__} on {target.triple}, {target.cpu}")
        print(f"{target.vector_bytes}-byte vectors, {ks.get_num_threads()} threads")
        return
    thing: Any = ks.load(options.model) if _is_saved(options.model) else ks.from_onnx(options.model)
    if isinstance(thing, ks.Compiled):
        print(f"{thing!r}\n\n{thing.kernel.script()}")
        return
    print("Inputs:", *thing.inputs, sep="\n  ")
    print("Outputs:", *thing.outputs, sep="\n  ")
    if isinstance(thing, Model):
        others = "Other shapes are compiled on first use." if thing.source else "It takes no other shapes."
        print(f"Compiled for {thing.target.kind}:", *map(_describe, thing.plans), others, sep="\n  ")
    else:
        print("Operators:", *(f"{name} x{count}" for name, count in thing.operators.most_common()), sep="\n  ")


def _named_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected a name and a whole number, such as batch=8, but got {text!r}")
    return name.strip(), int(size)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("kscript", description="Compile and run ONNX networks.")
    parser.add_argument("--version", action="version", version=f"kscript {ks.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    saved = "the compiled model to write (default: MODEL with the suffix .ks)"
    for run, summary, output in (
        (_compile, "compile a network into one file", saved),
        (_run, "run a model and show its outputs", "a .npy or .npz file for the outputs"),
        (_tune, "search for faster schedules, and save the result", saved),
        (_bench, "time a model and each of its layers", None),
    ):
        command = commands.add_parser(run.__name__[1:], help=summary, description=summary)
        command.set_defaults(run=run)
        command.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file or a compiled model")
        command.add_argument("inputs", nargs="*", metavar="INPUT", help="FILE.npy, NAME=FILE.npy or FILE.npz")
        command.add_argument("-t", "--target", choices=("cpu", "cuda", "cuda-sim"), help="default: cpu")
        sizes = "a named dimension for made-up inputs, such as batch=8 (default: 1)"
        command.add_argument(
            "-s", "--size", type=_named_size, action="append", default=[], metavar="NAME=N", help=sizes
        )
        if output:
            command.add_argument("-o", "--output", type=Path, metavar="FILE", help=output)
        if run is _tune:
            command.add_argument("-b", "--budget", type=float, default=60, metavar="SECONDS", help="default: 60")
    info = commands.add_parser("info", help="describe a network, a compiled file or this machine")
    info.set_defaults(run=_info)
    info.add_argument("model", type=Path, nargs="?", metavar="MODEL")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and (not hasattr(options, "inputs") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.inputs = [*getattr(options, "inputs", ()), *rest]  # argparse leaves over those that follow an option
    try:
        options.run(options)
    except OSError as error:
        print(f"kscript: {f'{error.filename}: {error.strerror}' if error.filename else error}", file=sys.stderr)
    except (ks.Error, ImportError, IndexError, MemoryError, TypeError, ValueError) as error:
        print(f"kscript: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
    except KeyboardInterrupt:
        return _INTERRUPTED
    else:
        return 0
    return 1
