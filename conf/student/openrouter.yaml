# student=openrouter student.name=qwen/qwen3-vl-8b-instruct
defaults:
  - /student/openai@_here_
  - _self_

base_url: https://openrouter.ai/api/v1 # OpenRouter's address
api_key_env: OPENROUTER_API_KEY # the environment variable that holds the API key
