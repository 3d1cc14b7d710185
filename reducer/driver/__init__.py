"""Takes one `reduce` from the user's model to its output folder."""
