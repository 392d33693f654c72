# python -m pipelines.optimize task=vqa
defaults:
  - scoring
  - method: search # how the experience is learned
  - student@disambiguator: null # a second model, which may be text-only, to rewrite requests that the student is unsure about
  - _self_

start: null # an earlier experience to continue from, which the new one must beat: champion, a run or a file
strategies: [] # more strategies to compete with what is learned, such as your own from --config-dir
lessons: null # your own glossary or rules: a text file with one per line, or a table; each is tested like the teacher's lessons
rounds: 3 # how often the teacher may reflect on each group of mistakes, or the rounds in a chain of method=paper; 0 uses no teacher
search:
  portable: false # learn only what any chat endpoint can run: no classifier and no log-probabilities
  max_calls_per_request: null # the most model calls that the experience may make for one request
abstain:
  reply: null # what to say in place of an unsure answer, such as a question back; by default Unanswerable
  wrong_cost: null # what a wrong answer costs if a right one earns 1; the experience declines where answering would lose on average
  max_error: null # instead of wrong_cost: decline enough that at most this share of the answers is wrong, with 95% confidence
