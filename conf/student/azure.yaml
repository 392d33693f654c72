# student=azure student.name=DEPLOYMENT student.base_url=https://RESOURCE.openai.azure.com
defaults:
  - /student/openai@_here_
  - _self_

api_key_env: AZURE_OPENAI_API_KEY # the environment variable that holds the API key
api_version: 2025-04-01-preview # Azure's API version; not sent if base_url ends in /openai/v1
