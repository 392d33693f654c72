# python -m pipelines.serve experience=champion student=vllm student.name=my-model capture=traffic.jsonl
defaults:
  - store
  - student: smolvlm_500m # the model that answers: the experience's own, unless student or student.name is given
  - student@disambiguator: null # the experience's second model, if it has one and that is not local
  - _self_

experience: null # a file, a run's folder or id, or an alias such as champion; without one, requests pass through
host: 127.0.0.1 # the address to listen on; any other than loopback needs key_env or pass_keys
port: 8100 # the port to listen on; 0 takes a free one
key_env: null # the name of the variable that holds the proxy's own key, which every client must then send
pass_keys: false # send each client's own key to the endpoint, and never the student's
capture: null # a .jsonl file to which the answered questions about photos are added, as rows
limits:
  body_mb: 32 # a larger request gets status 413
  requests: 128 # the most open requests; one more gets status 429
  reply_tokens: 1024 # the longest reply of a local student, where the request sets no limit
