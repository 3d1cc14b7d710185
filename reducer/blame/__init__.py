"""Finds the compiler's passes that are at fault for a failure, and a way round them."""
