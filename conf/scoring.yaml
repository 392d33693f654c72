defaults:
  - answering
  - teacher: smolvlm_500m
  - student@judge: smolvlm_500m # only with metric=judge or task=synthesis
  - _self_

seeds: 3
reflection:
  form: auto # guided for a small local teacher, else free
  attempts: 3
  max_tokens: 120 # a longer experience is summarised
ablation:
  no_synthesis: false
  no_reflection: false
  one_sample: false
  no_teacher_image: false
  no_summary: false
gate:
  tolerance: 0.02
  slices: []
report:
  photos: true
