# python -m pipelines.export run=latest format=python to=experience.py
defaults:
  - store
  - student: smolvlm_500m # for format=mlflow, the model that answers; by default the experience's own, unless you set student or student.name
  - student@disambiguator: null # for format=mlflow, the experience's second model
  - _self_

run: latest # latest, an alias such as champion, or a run's id; a candidate's id exports that candidate whatever the verdict
experience: null # an experience file or a run's folder, in place of run
task: null # the task whose latest run or alias is meant; by default the task of the latest run
format: json # json, yaml (to edit), text (to paste), python or mlflow
to: null # the file or folder to write; by default experience.json, .yaml, .txt, .py or experience-model/
