# student=gemini student.name=gemini-3.8-flash
defaults:
  - /student/openai@_here_
  - _self_

base_url: https://generativelanguage.googleapis.com/v1beta/openai # Gemini's OpenAI-compatible address
api_key_env: GEMINI_API_KEY # the environment variable that holds the API key
reasoning_tokens: 4096 # the most tokens that it may think for; these models think by default
