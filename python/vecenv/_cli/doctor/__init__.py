"""`vecenv doctor`. command.py is its entry, and examination.py orders an env's checks."""
