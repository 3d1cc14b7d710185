"""One file a compiler, and the worker process that hosts them."""
