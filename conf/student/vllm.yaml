# student=vllm student.name=Qwen/Qwen2.5-VL-7B-Instruct
defaults:
  - /student/openai@_here_
  - _self_

base_url: http://localhost:8000/v1
concurrency: 32
