# python -m pipelines.evaluate experience=FILE data.split=test
defaults:
  - run
  - _self_

strategies: [] # [direct] when there is nothing else to score
experience: null
predictions: null
keep_seen: false # also score the images that the experience learned from
