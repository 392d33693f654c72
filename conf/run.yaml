defaults:
  - data
  - store
  - _self_

max_failed_share: 0.1
budget:
  student_calls: null
  teacher_calls: null
  tokens: null
  money: null # needs each endpoint's prices
refresh: false # ask again, whatever the cache holds
dry_run: false # print the plan and its cost, and call nothing
output_dir: null # a folder under artifacts/runs, named after the settings and the data
ray:
  address: null
