_target_: evaluate.tasks.synthesis.Synthesis
generator:
  name: null
  base_url: null # OpenAI's own
  api_key_env: null
  api_version: null
  size: 1024x1024
  edits: false # send the reference image too, to the edits endpoint
  image_price: null
  concurrency: 4
  timeout: 300
  retries: 5
