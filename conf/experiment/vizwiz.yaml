# @package _global_
# python -m pipelines.evaluate experiment=vizwiz data.path=val.json
# Scores that compare with published VizWiz ones. On test.json it writes the submission file.
strategies: [direct]
task:
  unanswerable: true
