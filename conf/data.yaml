defaults:
  - task: vqa
  - _self_

metric: null # the task's own
seed: 0 # of the splits, the built-in set and the learning
cache_dir: artifacts/runs/cache
data:
  path: null # the built-in set
  images: null
  limit: null
  split: all
  ambiguous: null
  columns: {} # your names for ours: data.columns.image=photo
  allow_outside: false # whether a row may name a file outside the image folder
