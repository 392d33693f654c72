defaults:
  - /student/azure@_here_
