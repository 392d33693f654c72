# python -m pipelines.preview data.path=rows.csv
defaults:
  - data
  - store
