"""How lessons are found, written, tested and merged. The loop that does so is in `loop.py`."""
