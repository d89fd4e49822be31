"""The `vecenv` command."""
