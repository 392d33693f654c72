defaults:
  - data
  - store
  - _self_

max_failed_share: 0.1 # the run stops if the calls fail on more than this share of the rows
budget:
  student_calls: null # a hard cap on distinct requests to the student, including cached ones
  teacher_calls: null # the same cap for the teacher
  tokens: null # a hard cap on the tokens of all models together
  money: null # a hard cap on the cost; you must set each endpoint's prices
refresh: null # true asks everything again, and false always uses the cache; by default an endpoint is asked again only for the test rows
dry_run: false # print the plan and its cost, and call no model
output_dir: null # the run's folder; by default one under artifacts/runs, named after the settings and the data
ray:
  address: null # an existing Ray cluster, as auto or HOST:PORT; by default the run starts its own on loopback
