"""The steps of the `evaluate` command. `pipelines/evaluate.py` takes them in order."""
