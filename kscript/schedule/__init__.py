"""Schedule primitives, handles and traces."""
