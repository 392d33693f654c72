defaults:
  - /student/smolvlm_500m@_here_
