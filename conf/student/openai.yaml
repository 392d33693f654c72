# student=openai student.name=gpt-6.2-sol student.reasoning_effort=low
_target_: evaluate.models.HostedModel
name: null # the model's name at the endpoint
base_url: null # the address, usually ending in /v1; by default OpenAI's own
api_key_env: null # the name of the variable that holds the key
api_version: null # Azure's
reasoning_tokens: null # the most tokens that it may think for; by default 4096 if it is known to think, else 0
reasoning_effort: null # how hard it thinks, as the service names it: none, low, medium, high and so on
extra_body: null # more parameters for every request, such as {top_k:1}
images: true # whether it takes images
image_size: 1024 # the longer side that a larger image is scaled down to
image_tokens: 1500 # the most tokens that an image is expected to count for
prompt_price: null # for a million tokens
completion_price: null # for a million tokens, thoughts included
cached_price: null # for a million prompt tokens from the service's cache; by default prompt_price
cache_write_price: null # for a million that it writes there; by default 1.25 times prompt_price
concurrency: 8 # the most requests in flight
timeout: 120 # seconds for one request
retries: 5 # after a rate limit, a server error, a time-out or a dropped connection
