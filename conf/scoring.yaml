defaults:
  - answering
  - teacher: smolvlm_500m # the model that writes lessons from the student's mistakes
  - student@judge: smolvlm_500m # the model that scores replies, with metric=judge, task=synthesis or users' comments
  - _self_

seeds: 3 # how many chains of the paper's loop run side by side, with method=paper or arms
reflection:
  form: auto # how the teacher writes: free, guided (it fills in a form), or auto, which is guided for a small teacher
  attempts: 3 # how often the teacher is asked for a usable reply before its round is given up
  max_tokens: 120 # the paper's experience, or the lessons in one prompt, are summarised if they are longer than this
ablation:
  no_synthesis: false # answer the rewritten request alone, without the original
  no_reflection: false # use no teacher, and no reflection in the instantial strategies
  one_sample: false # every round of a chain uses the same row
  no_teacher_image: false # the teacher sees no photo
  no_summary: false # never summarise an experience
gate:
  tolerance: 0.02 # the largest loss on the general rows or a slice that counts as safe; 0.02 is 2 points
  slices: [] # columns whose rows must not get worse: [site] checks each value of site, and [site:north] only one
report:
  photos: true # whether the report and MLflow show photos
