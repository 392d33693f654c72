# student=vllm student.name=Qwen/Qwen3-VL-8B-Instruct
defaults:
  - /student/openai@_here_
  - _self_

base_url: http://localhost:8000/v1 # vLLM's usual address
concurrency: 32 # the most requests in flight
repetition_penalty: 1.0 # 1.0 means no penalty; vLLM would otherwise use the one from the model's repository
