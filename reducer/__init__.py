"""Shrinks a failing model to the smallest one that fails the same way."""
