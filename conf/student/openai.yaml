_target_: evaluate.models.HostedModel
name: null
base_url: null # OpenAI's own
api_key_env: null # the name of the variable that holds the key
api_version: null
reasoning_tokens: null
images: true
image_size: 1024
image_tokens: 1500
prompt_price: null # for a million tokens
completion_price: null
concurrency: 8
timeout: 120
retries: 5
