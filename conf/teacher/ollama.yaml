defaults:
  - /student/ollama@_here_
