"""Writes reports as HTML pages that load nothing."""
