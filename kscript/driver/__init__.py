"""The public objects, and the one place that picks a back end."""
