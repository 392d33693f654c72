# python -m pipelines.ask image=photo.jpg instruction="the far one, what shade"
defaults:
  - task: vqa # the experience's own, if one is given
  - student: smolvlm_500m # the experience's own, unless student or student.name is given
  - _self_

experience: null # the one that ships for the task
image: null # a file, or [several,files]
instruction: null
to: null # where a picture goes; by default a new file in the working directory
cache_dir: artifacts/runs/cache
