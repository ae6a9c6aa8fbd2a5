"""Kernels by formula."""
