"""A case goes in, and a verdict comes out."""
