defaults:
  - run
  - student: smolvlm_500m # the model that answers
  - _self_

prompt:
  system: null # a file with your system text of today
  template: null # a file with your prompt of today, with {instruction} in it
  frames: true # whether other answer frames may take the place of yours
  short_frames: false # allow frames that ask for one word, even under a system text or with sentence answers
  max_tokens: null # room for an answer; by default it follows from the task, your prompt and your references
