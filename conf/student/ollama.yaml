# student=ollama student.name=qwen3-vl:8b-instruct
defaults:
  - /student/openai@_here_
  - _self_

base_url: http://localhost:11434/v1 # Ollama's usual address
concurrency: 2 # the most requests in flight
timeout: 600 # seconds allowed for one request; the first request also loads the model
