"""Lowered IR to LLVM IR text."""
