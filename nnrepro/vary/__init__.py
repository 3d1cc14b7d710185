"""Looks for the inputs on which a model fails, for `--vary`."""
