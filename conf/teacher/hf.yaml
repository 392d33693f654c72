defaults:
  - /student/hf@_here_
