"""Runs PTX on the CPU, with threads as numpy lanes, and reports what a GPU would get wrong in silence."""
