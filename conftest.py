"""Makes `pytest corpus` work in a checkout."""

pytest_plugins = ["nnrepro.corpus.plugin"]
