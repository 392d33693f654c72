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
