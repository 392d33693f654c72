# @package _global_
# python -m pipelines.evaluate experiment=describe data.path=examples.jsonl
# Description then Decision, Tables 1 to 3. Add decider=... for a text-only model in the second turn.
defaults:
  - override /task: matching

task:
  letters: true
strategies:
  [direct, describe_decide, describe_then_qa, describe_then_cot, describe_then_text_qa, describe_then_text_cot]
