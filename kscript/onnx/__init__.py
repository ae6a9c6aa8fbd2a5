"""ONNX networks as graphs. This needs the `onnx` extra."""

from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import ModelProto

    from kscript.onnx.network import Network
    from kscript.runtime.files import FilePath


def from_onnx(source: "FilePath | bytes | IO[bytes] | ModelProto") -> "Network":
    """Read an ONNX network from a path, bytes, an open file or an `onnx.ModelProto`. `ks.build` compiles it."""
    from kscript.onnx.network import read_network  # only now, since the onnx package is an extra

    return read_network(source)
