# python -m pipelines.evaluate strategies=[direct,cot,instantial] experience=FILE
defaults:
  - scoring
  - student@disambiguator: null # the model that rewrites or reasons; by default the student, or an experience's own second model
  - student@decider: null # the model for the second turn of describe_then_text_*, by default the student
  - _self_
  - experiment: null # the settings of one of the papers' tables

strategies: [] # names from conf/strategy, such as [direct,cot]; [direct] when there is nothing else to score
experience: null # a file, a run or an alias, or [several,of,them]; a text file is for the empirical strategies
adapter: null # a folder that finetune wrote, or [several,folders]
predictions: null # a file of answers that were made elsewhere, or [several,files]
baseline: null # an earlier run's folder or id, to compare with row by row; a regression exits with status 3
keep_seen: false # also score the images that an experience or adapter learned from
reasoning:
  budget: null # steps of the instantial strategies, 10 by default
  max_tokens: null # room for one reply of reasoning
arms: {} # the paper's protocol: by name, the rounds and ablations of a chain for each seed
