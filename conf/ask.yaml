# python -m pipelines.ask experience=FILE image=photo.jpg instruction="the far one, what shade"
defaults:
  - student: smolvlm_500m # the experience's own, unless student or student.name is given
  - _self_

experience: null
image: null
instruction: null
cache_dir: artifacts/runs/cache
