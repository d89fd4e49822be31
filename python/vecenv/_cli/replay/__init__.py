"""`vecenv replay`."""
