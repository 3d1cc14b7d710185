"""The stored formats of entries and results, and what a verdict means for them."""
