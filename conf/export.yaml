# python -m pipelines.export run=latest format=python to=experience.py
defaults:
  - store
  - student: smolvlm_500m # for format=mlflow: the experience's own, unless student or student.name is given
  - student@disambiguator: null # for format=mlflow, the experience's second model
  - _self_

run: latest # or champion, another alias, a run's id, or to overrule its verdict the id of a candidate
experience: null # a file, in place of a run
task: null # whose latest run or alias; by default that of the latest run
format: json # or yaml (to edit), text (to paste), python, mlflow
to: null # the file or folder to write; by default experience.json, .yaml, .txt, .py or experience-model/
