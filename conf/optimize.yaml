# python -m pipelines.optimize task=vqa
defaults:
  - scoring
  - method: search
  - _self_

rounds: 3
search:
  portable: false
  max_calls_per_request: null
