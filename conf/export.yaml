# python -m pipelines.export run=latest to=experience.json
defaults:
  - store
  - _self_

run: latest
format: json
to: experience.json
