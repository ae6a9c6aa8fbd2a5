"""The C header of an exported kernel."""

import re
import unicodedata
from collections.abc import Iterator

from kscript.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType
from kscript.ir.names import Names
from kscript.ir.nodes import Buffer
from kscript.ir.printer import expression
from kscript.target import Target
from kscript_cpu.c_signature import CSignature

THREADS = "kscript_num_threads"

_TYPES = {BOOL: "bool", FLOAT16: "uint16_t", BFLOAT16: "uint16_t", FLOAT32: "float", FLOAT64: "double"}
# The words of C and C++ that Python allows as names, and the macros of compilers and standard headers that look alike.
_RESERVED = """
    I EOF NAN NULL alignas alignof and_eq asm auto bitand bitor bool case catch char compl complex concept const
    const_cast consteval constexpr constinit decltype default delete do double dynamic_cast enum errno explicit export
    extern false float friend goto imaginary inline int linux long mutable namespace new noexcept noreturn not_eq
    nullptr operator or_eq private protected public register reinterpret_cast requires restrict short signed sizeof
    static static_assert static_cast stderr stdin stdout struct switch template this thread_local throw true typedef
    typeid typename typeof union unix unsigned using virtual void volatile xor xor_eq
"""
_RESERVED_FORMS = re.compile(r"_[_A-Z].*|.*_(t|MAX|MIN|WIDTH)|(co|M)_.*")

_TEMPLATE = """\
/* Made by kscript for {machine}. Link {file}.o with -pthread -lm. */
#ifndef {guard}
#define {guard}

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Arrays are dense and row-major, and the caller allocates them all.
{arrays}
 * Gives 0, or else a status for {symbol}_error. Any thread may call it. */
int {symbol}({parameters});

const char *{symbol}_error(int status);

/* The most threads that a kernel uses. While it is 0, that is KSCRIPT_NUM_THREADS or the CPUs of this process. */
extern int64_t {threads};

#ifdef __cplusplus
}}
#endif

#endif
"""


def _identifier(name: str) -> str:
    plain = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    return re.sub(r"[^A-Za-z0-9_]", lambda found: f"u{ord(found[0]):04x}", plain)


def file_stem(signature: CSignature) -> str:
    return _identifier(signature.name)


def symbol(signature: CSignature) -> str:
    """Has a prefix, since a kernel called `exp` or `select` would otherwise replace the C library's."""
    return f"ks_{file_stem(signature)}"


def _c_type(dtype: DType) -> str:
    return _TYPES.get(dtype, f"{dtype.name}_t")


def _array_notes(signature: CSignature) -> Iterator[str]:
    for array in signature.arrays:
        role = "result" if array in signature.results else "written" if array in signature.written else "read"
        same = "".join(f", may be {output.name} itself" for source, output in signature.in_place if source is array)
        note = f"{array.name}: {array.dtype}[{', '.join(map(expression, array.shape))}], {role}{same}"
        yield " *   " + re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)", " ", " ".join(note.split()))


def header(signature: CSignature, target: Target) -> str:
    names, parameters = Names(_RESERVED.split()), []
    for value in signature.values:
        name = _identifier(value.name)
        name = names.fresh(f"arg_{name}_" if _RESERVED_FORMS.fullmatch(name) or not name[:1].isidentifier() else name)
        if isinstance(value, Buffer):
            parameters.append(f"{'const ' * (value not in signature.written)}{_c_type(value.dtype)} *{name}")
        else:
            parameters.append(f"{_c_type(value.dtype)} {name}")
    return _TEMPLATE.format(
        machine=" ".join(filter(None, (target.triple, target.cpu))),
        file=file_stem(signature),
        guard=f"KSCRIPT_{file_stem(signature)}_H",
        symbol=symbol(signature),
        arrays="\n".join(_array_notes(signature)) or " *",
        parameters=", ".join(parameters) or "void",
        threads=THREADS,
    )
