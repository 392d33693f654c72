defaults:
  - /student/anthropic@_here_
