"""The graph that both kinds of model become, and the edits to it."""
