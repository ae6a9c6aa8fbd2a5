"""The CPU back end: loading machine code, the entry from Python, and the thread pool and allocator behind kernels."""
