# python -m pipelines.optimize task=vqa
defaults:
  - scoring
  - method: search # how the experience is learned
  - _self_

start: null # an experience to continue from, and to beat: champion, a run or a file
strategies: [] # strategies to compete with what is learned, such as your own from --config-dir
rounds: 3 # the teacher's reflections in a chain
search:
  portable: false # learn only what any chat endpoint can run
  max_calls_per_request: null # the most calls that the experience may take for one request
