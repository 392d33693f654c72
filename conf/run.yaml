defaults:
  - data
  - store
  - _self_

max_failed_share: 0.1 # the share of failed rows that stops a run
budget:
  student_calls: null # a hard cap on distinct requests to the student, cached or not
  teacher_calls: null # the same for the teacher
  tokens: null # a hard cap on the tokens of all models
  money: null # a hard cap on the cost; it needs each endpoint's prices
refresh: null # true asks all again, and false trusts the cache; by default an endpoint's test rows are asked again
dry_run: false # print the plan and its cost, and call nothing
output_dir: null # by default a folder under artifacts/runs, named after the settings and the data
ray:
  address: null # auto, or HOST:PORT of a cluster; by default one is started on loopback
