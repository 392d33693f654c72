"""Runs transformers models so that no image and no shared prefix is computed twice."""
