defaults:
  - answering
  - teacher: smolvlm_500m # the model that reflects on the student's mistakes
  - student@judge: smolvlm_500m # the model that scores, with metric=judge or task=synthesis
  - _self_

seeds: 3 # chains of the paper's loop, or example sets of the search
reflection:
  form: auto # free or guided; auto is guided for a small local teacher
  attempts: 3 # how often the teacher is asked before a round is rejected
  max_tokens: 120 # an experience, or a prompt's lessons, are summarised past this length
ablation:
  no_synthesis: false # answer the rewrite alone, without the original
  no_reflection: false # no teacher, and no reflection in the instantial strategies
  one_sample: false # every round of a chain uses the same row
  no_teacher_image: false # the teacher sees no photo
  no_summary: false # an experience is never summarised
gate:
  tolerance: 0.02 # the loss on clear rows that still counts as safe
  slices: [] # columns to give a verdict on: [site] for each value, or [site:north] for one
report:
  photos: true # whether the report and MLflow show photos
