"""The reference meaning of a kernel: its source, run by Python."""
