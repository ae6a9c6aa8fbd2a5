"""Listing, removing, exporting and importing tuning records."""

import json
import os

from kscript.driver import records
from kscript.driver.kernel import Kernel
from kscript.driver.records import FORMAT_VERSION, Record
from kscript.errors import FormatError
from kscript.runtime.files import FilePath, replace_file
from kscript.schedule.trace import Trace

_FORMAT = "kscript tuning records"
_MOST_BYTES = 256 << 20


def _checked(kernel: Kernel | None) -> Kernel | None:
    if kernel is not None and not isinstance(kernel, Kernel):
        raise TypeError(f"expected a kernel, or None for all of them, but got {kernel!r}")
    return kernel


def tuning_records(kernel: Kernel | None = None) -> list[Record]:
    """The stored results of `ks.tune`, for one kernel or all, on every machine."""
    return records.select(kernel=records.fingerprint(kernel)) if _checked(kernel) and kernel else records.select()


def clear_tuning(kernel: Kernel | None = None) -> int:
    """Remove the records of one kernel or of all, and count them. Plain calls go back to the automatic schedule."""
    return records.delete(_checked(kernel))


def export_tuning(path: FilePath, kernel: Kernel | None = None) -> int:
    """Write the records of one kernel or of all as JSON, and count them."""
    found = [record._asdict() for record in tuning_records(kernel)]
    document = {"format": _FORMAT, "version": FORMAT_VERSION, "records": found}
    replace_file(path, [json.dumps(document, indent=1).encode(), b"\n"])
    return len(found)


def _read(data: bytes) -> list[Record]:
    if len(data) > _MOST_BYTES:
        raise FormatError(f"it is larger than {_MOST_BYTES >> 20} MiB")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise FormatError(f'it lacks "format": "{_FORMAT}"')
    if (version := document.get("version")) != FORMAT_VERSION:
        raise FormatError(f"it has format version {str(version)[:20]}, and this release reads {FORMAT_VERSION}")
    if not isinstance(document.get("records"), list):
        raise FormatError('it lacks the list "records"')
    found = []
    for number, fields in enumerate(document["records"], 1):
        if (record := Record.checked(fields)) is None:
            raise FormatError(f"record {number} has a field that is missing, unknown or of the wrong type")
        try:
            Trace.from_json(record.trace)
        except FormatError as error:
            raise FormatError(f"in record {number}, {error.message}") from None
        found.append(record)
    return found


def import_tuning(path: FilePath) -> int:
    """Add the records that `export_tuning` wrote, and count those that are new or better. A bad file adds none."""
    with open(path, "rb") as file:
        data = file.read(_MOST_BYTES + 1)
    try:
        return records.store(_read(data))
    except FormatError as error:
        raise FormatError(f"cannot import {os.fspath(path)}: {error.message}") from None
