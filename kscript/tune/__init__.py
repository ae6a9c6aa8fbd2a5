"""`ks.tune`. A campaign sends errands to an executor, whose tasks pass them on to worker processes."""
