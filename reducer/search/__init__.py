"""Runs the passes to a fixed point, and explains the result."""
