"""Decides whether a candidate still shows the bug."""
