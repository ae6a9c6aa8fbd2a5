"""Integer reasoning about indices: polynomials, intervals and integer sets."""
