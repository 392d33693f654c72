"""The steps of the `optimize` command. `pipelines/optimize.py` takes them in order."""
