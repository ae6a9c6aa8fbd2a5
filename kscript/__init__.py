"""A kernel language with proved schedules, compiled through LLVM."""
