"""Automatic schedules for a GPU."""
