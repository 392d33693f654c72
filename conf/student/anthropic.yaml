# student=anthropic student.name=claude-opus-5-5
defaults:
  - /student/openai@_here_
  - _self_

base_url: https://api.anthropic.com/v1 # Anthropic's OpenAI-compatible address
api_key_env: ANTHROPIC_API_KEY # the environment variable that holds the API key
reasoning_tokens: 4096 # the most tokens that it may think for; the newer models think by default
