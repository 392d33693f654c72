# student=ollama student.name=llava:7b
defaults:
  - /student/openai@_here_
  - _self_

base_url: http://localhost:11434/v1
concurrency: 2
timeout: 600 # the first request loads the model
