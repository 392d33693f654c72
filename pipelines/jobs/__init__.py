"""What `optimize` and `evaluate` do, for the commands and for the Python calls alike."""
