"""`vecenv.evaluate`."""
