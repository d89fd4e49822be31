"""Saves an env's state, and restores it in another process. checkpoints.py is the way in.

A layer is the env or one of its wrappers. A path is the attribute names and keys that lead from the
outermost layer to a value. The baseline describes what the factory made, as a tree of nodes.
"""
