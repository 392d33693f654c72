defaults:
  - run
  - student: smolvlm_500m # the model that answers
  - _self_

prompt:
  system: null # a file with the system text that you use today
  template: null # a file with the prompt that you use today, with {instruction} where the user's words go
  frames: true # whether another answer frame may replace your template
  short_frames: false # also try frames that ask for one word if you have a system text or your references are sentences
  max_tokens: null # the most tokens in an answer; by default chosen from the task, your prompt and your references
