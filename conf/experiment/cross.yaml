# @package _global_
# python -m pipelines.evaluate experiment=cross data.path=rows.csv disambiguator=openai disambiguator.name=gpt-6.2-sol
# Visual-O1, Tables 3 and E: another model disambiguates for the student.
strategies: [direct, instantial]
seeds: 10
arms:
  empirical, 3 rounds: {rounds: 3}
