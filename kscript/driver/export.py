"""`Compiled.export_c`."""

from pathlib import Path

from kscript.driver.compiled import Compiled
from kscript.driver.variants import buffer_at, scheduled_for, unsafe_aliases
from kscript.ir.limits import deep_recursion
from kscript.lower.pipeline import lower
from kscript.runtime.files import FilePath, replace_file
from kscript_cpu.c_signature import c_signature
from kscript_cpu.export import object_file
from kscript_cpu.header import file_stem, header


def export_c(compiled: Compiled, folder: FilePath) -> tuple[Path, Path]:
    function, target, interface = compiled.function, compiled.target, compiled.interface
    with deep_recursion():
        schedules = [scheduled_for(function, target, key) for key in compiled.dense_classes()]
        in_place = tuple(pair for pair in interface.conflicts() if interface.may_coincide(*pair))
        for each in (compiled.kernel.function, *schedules):
            unsafe = unsafe_aliases(each, in_place)
            in_place = tuple(pair for pair in in_place if pair not in unsafe)
        programs = [
            lower(each, target, frozenset(buffer_at(each, at) for pair in in_place for at in pair))
            for each in schedules
        ]
        signature = c_signature(function, in_place)
        code, text = object_file(signature, programs, target), header(signature, target)
    Path(folder).mkdir(parents=True, exist_ok=True)
    object_path, header_path = (Path(folder, file_stem(signature) + suffix) for suffix in (".o", ".h"))
    replace_file(object_path, [code])
    replace_file(header_path, [text.encode()])
    return object_path, header_path
