"""Running on this machine: JIT, native call entry and thread pool."""
