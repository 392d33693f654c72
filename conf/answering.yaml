defaults:
  - run
  - student: smolvlm_500m
  - _self_

prompt:
  system: null
  template: null
  frames: true
  max_tokens: null
