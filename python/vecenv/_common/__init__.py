"""What every process uses. Nothing here imports another part of the package."""
