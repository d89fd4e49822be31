"""The vector env, as its caller sees it."""
