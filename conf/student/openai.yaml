# student=openai student.name=gpt-6.2-sol student.reasoning_effort=low
_target_: evaluate.models.HostedModel
name: null # the model's name at the endpoint
base_url: null # the address, usually ending in /v1; by default OpenAI's own
api_key_env: null # the environment variable that holds the API key
api_version: null # the API version, for Azure only
reasoning_tokens: null # the most tokens that it may think for; by default 4096 if it is known to think, else 0
reasoning_effort: null # how hard it thinks, as the service names it: none, low, medium, high and so on
extra_body: null # more parameters for every request, such as {top_k:1}
images: true # whether the model takes images
image_size: 1024 # larger images are scaled down to this longer side, in pixels
image_tokens: 1500 # the most tokens that one image is expected to cost
prompt_price: null # the price per million prompt tokens
completion_price: null # the price per million completion tokens, including thoughts
cached_price: null # the price per million prompt tokens read from the service's cache; by default prompt_price
cache_write_price: null # the price per million prompt tokens written to that cache; by default 1.25 times prompt_price
concurrency: 8 # the most requests in flight
timeout: 120 # seconds allowed for one request
retries: 5 # how often to retry after a rate limit, a server error, a time-out or a dropped connection
