"""The pytest plugin, which runs a corpus."""
