"""The regression corpus: one folder an entry, the entry format, and the pytest plugin."""
