# @package _global_
# python -m pipelines.evaluate experiment=budgets data.path=rows.csv
# Visual-O1, Tables 6 and J. Add experience=mine.txt for a hand-written experience. Summaries begin after round 3.
strategies: [direct, empirical]
seeds: 10
arms:
  budget 1: {rounds: 1, no_summary: true}
  budget 2: {rounds: 2, no_summary: true}
  budget 3: {rounds: 3, no_summary: true}
  budget 4: {rounds: 4, no_summary: true}
  budget 5: {rounds: 5, no_summary: true}
  budget 1, summarised: {rounds: 1}
  budget 2, summarised: {rounds: 2}
  budget 3, summarised: {rounds: 3}
  budget 4, summarised: {rounds: 4}
  budget 5, summarised: {rounds: 5}
