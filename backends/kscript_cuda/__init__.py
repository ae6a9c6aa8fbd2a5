"""The CUDA back end: PTX from the shared emitter, launches through pycuda, and a simulator that checks them."""
