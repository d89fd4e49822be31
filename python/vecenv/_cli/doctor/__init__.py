"""`vecenv doctor`. `_command.py` is its entry, and `_examination.py` orders an env's checks."""
