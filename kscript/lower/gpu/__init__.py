"""Lowering for a GPU: from loops that have a serial meaning to launches in which every thread runs the same code."""
