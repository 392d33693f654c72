"""Chooses how the student is given the lessons that were kept."""
