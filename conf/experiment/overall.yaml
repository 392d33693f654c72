# @package _global_
# python -m pipelines.evaluate experiment=overall data.path=rows.csv
# Visual-O1, Tables 1, 2 and D. Add task=ris for segmentation.
strategies: [direct, cot, cot_analyze, fudd, instantial]
seeds: 10
arms:
  empirical, 3 rounds: {rounds: 3}
