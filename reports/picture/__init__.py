"""Draws a model as SVG."""
