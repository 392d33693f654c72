defaults:
  - data
  - store
  - student: smolvlm_500m
  - judge: smolvlm_500m # only with metric=judge
  - _self_

prompt:
  system: null
  template: null
  frames: true
  max_tokens: null
max_failed_share: 0.1
output_dir: null # a folder under artifacts/runs, named after the settings and the data
ray:
  address: null
