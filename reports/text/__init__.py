"""Writes reports for a terminal, or in Markdown."""
