defaults:
  - /student/smolvlm_256m@_here_
