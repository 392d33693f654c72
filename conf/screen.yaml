# python -m pipelines.screen data.path=rows.csv teacher=openai teacher.name=gpt-6.2-sol teacher.reasoning_effort=low
defaults:
  - run
  - teacher: smolvlm_500m # the model that labels the rows
  - _self_

draft_answers: false # have the teacher answer the rows that have no answer
