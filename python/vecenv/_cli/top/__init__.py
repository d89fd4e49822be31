"""`vecenv top`."""
