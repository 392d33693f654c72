"""Finds what there is to learn: the users' labels, and groups of related mistakes."""
