defaults:
  - /student/vllm@_here_
