"""Automatic schedules: rules over access patterns and a model of the machine."""
