"""Property tests for kernels and schedules."""
