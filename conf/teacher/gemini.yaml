defaults:
  - /student/gemini@_here_
