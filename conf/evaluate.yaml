# python -m pipelines.evaluate strategies=[direct,cot,instantial] experience=FILE
defaults:
  - scoring
  - student@disambiguator: null # the model that rewrites or reasons; by default the student, or the experience's own second model
  - student@decider: null # the model for the second turn of the describe_then_text_* strategies; by default the student
  - _self_
  - experiment: null # a preset that runs the comparison in one of the papers' tables

strategies: [] # the strategies to score, from conf/strategy, such as [direct,cot]; by default [direct] if there is nothing else to score
experience: null # a file, a run's folder or id, an alias, or [several,of,them]; a plain text file is advice for the empirical strategies
adapter: null # a LoRA adapter folder that finetune wrote, or [several,folders]
predictions: null # a file of answers that were made elsewhere, or [several,files]
baseline: null # an earlier run's folder or id, to compare with row by row; a regression exits with status 3
keep_seen: false # also score the photos that an experience or adapter learned from
reasoning:
  budget: null # the number of reasoning steps in the instantial strategies; by default 10
  max_tokens: null # the most tokens in one reply of reasoning
arms: {} # named variants of the paper's loop, each with its rounds and ablations; each is run once per seed
