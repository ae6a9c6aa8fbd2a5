"""The Python front end: from source to IR, and the reference meaning of the same source."""
