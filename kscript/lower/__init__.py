"""From block IR to flat loops that an emitter can translate, one pass a file."""
