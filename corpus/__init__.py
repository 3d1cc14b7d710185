"""The regression corpus, with one folder for each entry."""
