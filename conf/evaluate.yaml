# python -m pipelines.evaluate strategies=[direct,cot,instantial] experience=FILE
defaults:
  - scoring
  - student@disambiguator: null # the student itself
  - student@decider: null # the same, for describe_then_text_*
  - _self_
  - experiment: null

strategies: [] # [direct] when there is nothing else to score
experience: null # an experience.json, or a text file for the empirical strategies
adapter: null # a folder, or [several,folders]
predictions: null
keep_seen: false # also score the images that an experience or adapter learned from
reasoning:
  budget: null # steps of the instantial strategies, 10 by default
  max_tokens: null # room for one reply of reasoning
arms: {} # the paper's protocol: by name, the rounds and ablations of a chain for each seed
