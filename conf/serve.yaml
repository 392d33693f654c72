# python -m pipelines.serve experience=champion student=vllm student.name=my-model capture=traffic.jsonl
defaults:
  - store
  - student: smolvlm_500m # the model that answers; by default the experience's own, unless you set student or student.name
  - student@disambiguator: null # the experience's second model, which you must name again if it is hosted
  - _self_

experience: null # a file, a run's folder or id, or an alias such as champion; without one, requests pass through unchanged
host: 127.0.0.1 # the address to listen on; anything but loopback needs key_env or pass_keys
port: 8100 # the port to listen on; 0 takes a free one
key_env: null # the environment variable that holds the proxy's own key, which every client must then send
pass_keys: false # send each client's own API key to the endpoint, in place of the student's
capture: null # a .jsonl file to record the answered questions about photos in, as rows to learn from
limits:
  body_mb: 32 # the largest request in MB; a larger one gets status 413
  requests: 128 # the most requests that may be open at once; a further one gets status 429
  reply_tokens: 1024 # the most tokens in a local student's reply, if the request sets no limit
