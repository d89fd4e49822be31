"""Starting workers, and watching their time and memory."""
