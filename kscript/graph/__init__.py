"""Graphs of array operations: traced or imported, optimised, fused into kernels and run."""
