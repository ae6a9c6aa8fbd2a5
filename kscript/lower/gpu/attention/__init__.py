"""Attention in one launch: a softmax between two products on tensor cores, whose scores stay in registers."""
