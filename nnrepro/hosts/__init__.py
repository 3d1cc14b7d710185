"""Finds compilers, installs them, and starts workers beside them."""
