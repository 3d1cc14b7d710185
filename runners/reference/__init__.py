"""The jobs that say what a model should compute. They run in nnrepro's own interpreter."""
