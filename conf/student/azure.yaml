# student=azure student.name=DEPLOYMENT student.base_url=https://RESOURCE.openai.azure.com
defaults:
  - /student/openai@_here_
  - _self_

api_key_env: AZURE_OPENAI_API_KEY
api_version: "2024-10-21"
