"""Writing a file so that a reader finds either the old contents or the new."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]


def replace_file(path: FilePath, chunks: Iterable[bytes | memoryview], durable: bool = True) -> None:
    """With `durable`, that holds after a power cut too. A link is followed, and an old file's permissions stay."""
    final = os.path.realpath(path)
    partial = os.path.join(os.path.dirname(final), f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            with suppress(FileNotFoundError):
                os.chmod(partial, os.stat(final).st_mode & 0o777)
            file.writelines(chunks)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(partial, final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            os.unlink(partial)
