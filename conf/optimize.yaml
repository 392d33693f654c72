# python -m pipelines.optimize task=vqa
defaults:
  - scoring
  - method: search # how the experience is learned
  - student@disambiguator: null # a second model, maybe text-only, that may rewrite where the student is unsure
  - _self_

start: null # an experience to continue from, and to beat: champion, a run or a file
strategies: [] # strategies to compete with what is learned, such as your own from --config-dir
lessons: null # a text file with your own glossary or rules, one a line; each is tested like the teacher's
rounds: 3 # the teacher's reflections on one group of errors, or in one chain of the paper's loop; 0 leaves the teacher out
search:
  portable: false # learn only what any chat endpoint can run
  max_calls_per_request: null # the most calls that the experience may take for one request
abstain:
  reply: null # what to say instead of an unsure answer, such as a question back; by default Unanswerable
  wrong_cost: null # decline where that pays, if a wrong answer loses so many times what a right one earns
  max_error: null # or decline enough for at most this share of the answers to be wrong, with 95% confidence
