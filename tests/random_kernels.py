"""Whole random kernels, as text. Every choice comes from one `random.Random`, which hypothesis can drive and shrink."""

import textwrap
from contextlib import contextmanager

from hypothesis import strategies as st

from random_expressions import Array, Dim, Expressions, Loop


class Writer(Expressions):
    """A kernel is a few stages. Each is a loop nest that makes a new array or changes one that exists."""

    def __init__(self, random, rich):
        super().__init__(random, rich)
        self.lines, self.depth, self.returned = [], 0, []

    def write(self, *lines):
        self.lines += [textwrap.indent(line, "    " * self.depth) for line in lines]

    @contextmanager
    def under(self, header, *loops):
        """Write a compound statement. The loops and locals that it brings end with it."""
        self.write(header)
        outer = self.loops, dict(self.locals)
        self.loops, self.depth = [*self.loops, *loops], self.depth + 1
        yield
        (self.loops, self.locals), self.depth = outer, self.depth - 1

    @contextmanager
    def nest(self, loops, whole=True):
        """Loops in some spelling. Unless they must be `whole`, they may skip iterations."""
        if len(loops) > 1 and self.chance(0.5):
            names, sizes = ", ".join(loop.name for loop in loops), ", ".join(str(loop.size) for loop in loops)
            with self.under(f"for {names} in ks.grid({sizes}):", *loops):
                yield
        elif loops:
            header = f"for {loops[0].name} in {self.iterations(loops[0].size, whole)}:"
            with self.under(header, loops[0]), self.nest(loops[1:], whole):
                yield
        else:
            yield

    def iterations(self, size, whole):
        if self.chance(0.85 if whole else 0.6):
            return f"range({size})"
        choices = [f"range({size} - 1, -1, -1)", f"reversed(range({size}))"]
        if not whole:
            choices += [f"range(1, {size})", f"range(2, {size} - 1)", f"range(0, {size}, 2)", f"range(1, {size}, 3)"]
            for outer in self.loops:
                ends = f"{outer.name} + 1" if outer.size == size else f"min({outer.name}, {size})"
                choices += [f"range({ends})", f"range({outer.name}, {size})"] * 2
        return self.pick(choices)

    def new_loops(self, count, prefix="i"):
        """Often the sizes of the latest array, so that stages feed each other."""
        made = [array for array in self.arrays if array.is_made]
        sizes = [size for dim in made[-1].dims for _, size in dim.terms] if made and self.chance(0.8) else []
        sizes = [*sizes, *(self.pick(self.sizes) for _ in range(count))][:count]
        if self.chance(0.2):
            self.random.shuffle(sizes)
        return [Loop(self.fresh(prefix), size) for size in sizes]

    def target(self, loops, dtype, is_last):
        """An array with a cell for each iteration, and that cell. Nothing may read it until it is in `arrays`."""
        dims = tuple(Dim(((1, loop.size),)) for loop in loops)
        array = Array(self.fresh("out" if is_last else "t"), dtype, dims, is_made=True)
        shape = f"({''.join(f'{dim}, ' for dim in dims)})"
        if self.chance(0.85 if is_last else 0.15):
            self.parameters.append(array)
        else:
            self.write(f"{array.name} = " + self.pick(["ks.alloc_buffer", "np.empty"]) + f"({shape}, ks.{dtype})")
            self.returned += [array.name] * is_last
        return array, f"{array.name}[{', '.join(loop.name for loop in loops) or '()'}]"

    def padded_map(self, is_last):
        """A producer with a border, for a stencil to read."""
        loops, dtype = self.new_loops(self.pick([1, 2, 2])), self.dtype()
        loops = [Loop(loop.name, f"{loop.size} + 2") if isinstance(loop.size, str) else loop for loop in loops]
        array, cell = self.target(loops, dtype, is_last)
        with self.nest(loops):
            self.write(f"{cell} = {self.value(dtype)}")
        self.arrays.append(array)

    def map(self, is_last):
        loops = self.new_loops(self.pick([1, 2, 2, 3]))
        targets = [self.target(loops, self.dtype(), is_last) for _ in range(self.pick([1, 1, 1, 2]))]
        with self.nest(loops):
            for array, cell in targets:
                self.statements(self.pick([0, 1, 2, 3] if self.rich else [0, 0, 0, 0, 1]))
                self.write(f"{cell} = {self.value(array.dtype)}")
                self.locals[cell] = array.dtype
        self.arrays += [array for array, _ in targets]

    def update(self, cell, dtype):
        term = self.typed(dtype)
        if self.chance(0.5):
            term = f"{term} * {self.typed(dtype, depth=0)}"
        operators = ["+"] * 5 + ["min", "max", "*"] + ["&", "|", "^"] * ("float" not in dtype)
        match self.pick(operators):
            case "min" | "max" as name:
                return f"{cell} = {name}({cell}, {term})"
            case operator if self.chance(0.9):
                return self.pick([f"{cell} {operator}= {term}", f"{cell} = {term} {operator} {cell}"])
        return f"{cell} = {cell} * 3 + {term}"  # which only looks like a reduction

    def reduction(self, is_last):
        outer, dtype = self.new_loops(self.pick([0, 1, 1, 2, 2])), self.dtype(numeric=True)
        inner = [Loop(self.fresh("k"), self.pick(self.sizes)) for _ in range(self.pick([1, 1, 1, 2]))]
        (array, cell), start = self.target(outer, dtype, is_last), self.pick([0, 0, 1, 5])
        match self.pick(["fill", "local", "apart", "block"]):
            case "fill":
                with self.nest(outer):
                    self.write(f"{cell} = {start if self.chance(0.8) else self.value(dtype, 0)}")
                    with self.nest(inner, whole=False):
                        self.maybe_guarded(self.update(cell, dtype))
            case "local":
                with self.nest(outer):
                    self.write(f"{(total := self.fresh('acc'))} = ks.{dtype}({start})")
                    with self.nest(inner, whole=False):
                        self.maybe_guarded(self.update(total, dtype))
                    self.write(f"{cell} = {total}" + self.pick(["", f" + {self.typed(dtype)}"]))
            case "apart":
                with self.nest(outer):
                    self.write(f"{cell} = {start}")
                with self.nest(self.random.sample(outer + inner, len(outer + inner)), whole=False):
                    self.maybe_guarded(self.update(cell, dtype))
            case "block":
                self.explicit_block(array, outer, inner, start)
        self.arrays.append(array)

    def repeated_sum(self, is_last):
        """A total that ignores a loop around it, as the norms in a matrix of cosines do."""
        outer, dtype = self.new_loops(self.pick([1, 2, 2])), self.dtype(numeric=True)
        (array, cell), total = self.target(outer, dtype, is_last), self.fresh("acc")
        with self.nest(outer):
            self.write(f"{total} = ks.{dtype}({self.pick([0, 5])})")
            self.loops.remove(ignored := self.pick(outer))
            with self.nest([Loop(self.fresh("k"), self.pick(self.sizes))], whole=False):
                self.maybe_guarded(self.update(total, dtype))
            self.loops += [ignored] * self.chance(0.3)
            self.write(*[f"{total} += {self.typed(dtype)}"] * self.chance(0.4))
            self.loops = list(outer)
            self.write(f"{cell} = {total} + {self.typed(dtype)}")
        self.arrays.append(array)

    def explicit_block(self, array, outer, inner, start):
        loops = self.random.sample(outer + inner, len(outer + inner))
        names, axes = (", ".join(prefix + loop.name for loop in loops) for prefix in ("", "v"))
        header = f"for {names} in ks.grid({', '.join(str(loop.size) for loop in loops)}):"
        cell = f"{array.name}[{', '.join(f'v{loop.name}' for loop in outer) or '()'}]"
        renamed = [Loop(f"v{loop.name}", loop.size) for loop in loops]
        with self.under(header), self.under(f'with ks.block("{array.name}"):', *renamed):
            self.write(f'{axes} = ks.axis.remap("{"".join("SR"[loop in inner] for loop in loops)}", [{names}])')
            self.write("with ks.init():", f"    {cell} = {start}", f"{cell} += {self.typed(array.dtype)}")

    def maybe_guarded(self, line):
        self.write(*([f"if {self.condition()}:", f"    {line}"] if self.chance(0.12) else [line]))

    def arg_extreme(self, is_last):
        outer, dtype = self.new_loops(self.pick([0, 1, 1])), self.dtype(numeric=True)
        inner = Loop(self.fresh("k"), self.pick(self.sizes))
        (array, cell), best, at = self.target(outer, "int64", is_last), self.fresh("best"), self.fresh("at")
        with self.nest(outer):
            self.write(f"{best}, {at} = ks.{dtype}({self.pick([0, 2, 100])}), -1")
            with self.under(f"for {inner.name} in range({inner.size}):", inner):
                value, beats = self.typed(dtype), self.pick([">", ">", "<", ">="])
                self.write(f"if {value} {beats} {best}:", f"    {best} = {value}", f"    {at} = {inner.name}")
            self.write(f"{cell} = {at}")
        self.arrays.append(array)

    def softmax(self, is_last):
        row, column = self.new_loops(2)
        dtype = self.pick(["float32", "float64"])
        (array, cell), top, total = self.target([row, column], dtype, is_last), self.fresh("top"), self.fresh("total")
        score = f"{self.new_input([row, column], dtype, plain=True).name}[{row.name}, {column.name}]"
        with self.nest([row]):
            each = f"for {column.name} in range({column.size}):"
            self.write(f"{top} = ks.{dtype}(-math.inf)", each, f"    {top} = max({top}, {score})")
            self.write(f"{total} = 0.0", each, f"    {total} += ks.exp({score} - {top})")
            self.write(each, f"    {cell} = ks.exp({score} - {top}) / {total}")
        self.arrays.append(array)

    def in_place(self, is_last):
        """Recurrences, scatters, histograms, and writes that overlap or leave gaps."""
        with self.nest(self.new_loops(self.pick([1, 2, 2, 3])), whole=False):
            for _ in range(self.pick([1, 1, 2])):
                array = self.readable(None)
                cell, other = self.cell(array), self.cell(array)
                if self.chance(0.15):
                    self.write(f"if {self.condition()}:", f"    {self.pick(['break', 'continue'])}")
                self.returned += [array.name] * (is_last and array not in self.parameters)
                if "bool" in array.dtype or self.chance(0.3):
                    self.maybe_guarded(f"{cell} = {self.value(array.dtype)}")
                elif self.chance(0.5):
                    self.maybe_guarded(f"{cell} = {other} + {self.typed(array.dtype)}")
                else:
                    self.maybe_guarded(self.update(cell, array.dtype))

    def sparse_rows(self, is_last):
        (row,), entry = self.new_loops(1), Loop(self.fresh("p"), self.pick(self.sizes))
        starts = Array(self.fresh("starts"), self.pick(["int32", "int64"]), (Dim(((1, row.size),), 1),))
        self.parameters.append(starts)
        array, cell = self.target([row], dtype := self.dtype(numeric=True), is_last)
        with self.nest([row]):
            self.write(f"{cell} = 0")
            with self.under(
                f"for {entry.name} in range({starts.name}[{row.name}], {starts.name}[{row.name} + 1]):", entry
            ):
                data = self.new_input([entry], dtype, plain=True)
                self.write(f"{cell} += {data.name}[{entry.name}] * {self.typed(dtype, depth=0)}")
        self.arrays.append(array)

    def statements(self, count, in_loop=False):
        """Scalar code that computes locals."""
        deepest = 6 if self.rich else len(self.loops[:3]) + 1
        for _ in range(count):
            own = [name for name in self.locals if name.isidentifier()]
            kinds = ["assign"] * 3 + ["if"] * 2 + ["for", "while", "swap"] + ["jump"] * 2 * in_loop
            match self.pick(["new", *kinds] if own and self.depth < deepest else ["new"]):
                case "new":
                    name, dtype = self.fresh("v"), self.dtype()
                    self.write(
                        self.pick([f"{name}: ks.{dtype} = {self.value(dtype)}", f"{name} = {self.typed(dtype)}"])
                    )
                    self.locals[name] = dtype
                case "assign":
                    name = self.pick(own)
                    operator = self.pick(["", "|", "^"] if "bool" in self.locals[name] else ["", "+", "-", "*"])
                    self.write(f"{name} {operator}= {self.typed(self.locals[name])}")
                case "swap":
                    first, second = self.pick(own), self.pick(own)
                    self.write(
                        f"{first}, {second} = ks.{self.locals[first]}({second}), ks.{self.locals[second]}({first})"
                    )
                case "if":
                    for header in self.pick([["if"], ["if", "else"], ["if", "elif", "else"]]):
                        with self.under("else:" if header == "else" else f"{header} {self.condition()}:"):
                            self.statements(self.pick([1, 2]), in_loop)
                case "for":
                    with self.nest([Loop(self.fresh("j"), self.pick(self.sizes))], whole=False):
                        self.statements(self.pick([1, 2]), in_loop=True)
                case "while":
                    self.write(f"{(trips := self.fresh('trips'))} = 0")
                    with self.under(f"while {trips} < 4 and {self.condition()}:"):
                        self.write(f"{trips} += 1")
                        self.statements(self.pick([1, 2]), in_loop=True)
                case "jump":
                    self.write(f"if {self.condition()}:", f"    {self.pick(['break', 'continue'])}")

    def kernel(self):
        stages = [self.map] * 5 + [self.reduction] * 5 + [self.in_place, self.padded_map] * 2
        stages += [self.arg_extreme, self.softmax, self.sparse_rows, self.repeated_sum]
        count = self.pick([1, 1, 2] if self.rich else [1, 2, 2, 3, 3, 4])
        for position in range(count):
            self.pick(stages)(position == count - 1)
        unread = [a.name for a in self.arrays if a not in self.parameters and a.name not in self.read]
        self.returned = list(dict.fromkeys(self.returned + unread))
        self.write(*[f"return {', '.join(self.returned)}"] * bool(self.returned))
        return self.signature() + textwrap.indent("\n".join(self.lines), "    ") + "\n"

    def signature(self):
        symbols = [size for size in self.sizes if isinstance(size, str)]
        told = {dim.terms[0][1] for array in self.parameters for dim in array.dims if len(dim.terms) == 1}
        parameters = [f"{a.name}: ks.{a.dtype}[{', '.join(map(str, a.dims)) or '()'}]" for a in self.parameters]
        parameters += [f"like_{size}: ks.int8[{size}]" for size in symbols if size not in told]
        parameters += [f"{name}: {kind}" for name, kind in self.scalars.items()]
        return f'M, N, K = ks.sizes("M N K")\ndef random_kernel({", ".join(parameters)}):\n'


def random_kernel(random, rich):
    """A `rich` kernel has every type, operator and statement. The others have more stages, to be scheduled."""
    return Writer(random, rich).kernel()


def kernel_texts(rich):
    return st.randoms(use_true_random=False).map(lambda random: random_kernel(random, rich))
