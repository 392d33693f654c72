defaults:
  - /student/llamacpp@_here_
