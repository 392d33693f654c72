defaults:
  - /student/openai@_here_
