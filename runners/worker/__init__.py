"""The process that hosts a compiler, in the compiler's own interpreter."""
