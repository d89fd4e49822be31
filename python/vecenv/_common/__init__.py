"""What more than one process uses. Nothing here imports another part of the package."""
