# python -m pipelines.ask image=photo.jpg instruction="the far one, what shade"
defaults:
  - store
  - task: vqa # the task; if you give an experience, its own task is used
  - student: smolvlm_500m # the model that answers; by default the experience's own, unless you set student or student.name
  - student@disambiguator: null # the experience's second model, which you must name again if it is hosted
  - _self_

experience: null # a file, a run's folder or id, or an alias; by default the experience that ships for the task
image: null # a file, or [several,files]
instruction: null # the request, as a user would type it
to: null # where to save a mask or a generated image; by default a new file in the working directory
cache_dir: artifacts/runs/cache # where encoded images are cached
