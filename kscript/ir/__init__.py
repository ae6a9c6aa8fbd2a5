"""The immutable block IR: types, nodes, traversal, equality, verification and printing."""
