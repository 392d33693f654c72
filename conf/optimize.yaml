# python -m pipelines.optimize task=vqa
defaults:
  - run
  - teacher: smolvlm_500m
  - method: search
  - _self_

rounds: 3
seeds: 3
reflection:
  form: auto # guided for a small local teacher, else free
  attempts: 3
  max_tokens: 120 # a longer experience is summarised
search:
  portable: false
  max_calls_per_request: null
budget:
  student_calls: null
gate:
  tolerance: 0.02
  slices: []
