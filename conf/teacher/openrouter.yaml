defaults:
  - /student/openrouter@_here_
