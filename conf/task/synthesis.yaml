_target_: evaluate.tasks.synthesis.Synthesis
generator:
  name: null # the image model's name at the endpoint, such as gpt-image-2.6-flare
  base_url: null # the address, usually ending in /v1; by default OpenAI's own
  api_key_env: null # the environment variable that holds the API key
  api_version: null # the API version, for Azure only
  size: 1024x1024 # WIDTHxHEIGHT, or auto
  edits: false # send the reference image too, to the edits endpoint
  extra_body: null # more parameters for every request, such as {quality:low}
  image_price: null # the price of one image
  concurrency: 4 # the most requests in flight
  timeout: 300 # seconds allowed for one request
  retries: 5 # how often to retry after a rate limit, a server error, a time-out or a dropped connection
