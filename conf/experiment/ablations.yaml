# @package _global_
# python -m pipelines.evaluate experiment=ablations data.path=rows.csv
# Visual-O1, Tables 5 and I. For its instantial rows, run strategies=[instantial] with ablation.no_synthesis=true
# and with ablation.no_reflection=true.
strategies: [direct]
seeds: 10
arms:
  whole: {}
  no synthesis: {no_synthesis: true}
  no reflection: {no_reflection: true}
  one sample: {one_sample: true}
  no teacher image: {no_teacher_image: true}
