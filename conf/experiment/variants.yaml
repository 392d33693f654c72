# @package _global_
# python -m pipelines.evaluate experiment=variants data.path=rows.csv
# Visual-O1, Tables G and H. Add experience=FILE to use a learned experience.
strategies: [direct, empirical, empirical_joint, instantial, instantial_turns, instantial_explicit]
