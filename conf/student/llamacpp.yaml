# student=llamacpp student.name=NAME, after you start: llama-server -m MODEL.gguf --mmproj MMPROJ.gguf
defaults:
  - /student/openai@_here_
  - _self_

base_url: http://localhost:8080/v1 # llama-server's usual address
concurrency: 4 # the most requests in flight; match the server's --parallel
timeout: 600 # seconds allowed for one request, including its wait for a free slot
