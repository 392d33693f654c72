# python -m pipelines.ask image=photo.jpg instruction="the far one, what shade"
defaults:
  - store
  - task: vqa # the experience's own, if one is given
  - student: smolvlm_500m # the model that answers: the experience's own, unless student or student.name is given
  - student@disambiguator: null # the experience's second model, if it has one and that is not local
  - _self_

experience: null # a file, a run or an alias; by default the one that ships for the task
image: null # a file, or [several,files]
instruction: null # what to ask, as it is typed
to: null # where a picture goes; by default a new file in the working directory
cache_dir: artifacts/runs/cache # where encoded images are kept
