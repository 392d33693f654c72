"""How lessons are found, written, tested and merged. The loop that does so is `optimize.learning.lessons`."""
