# @package _global_
# python -m pipelines.finetune experiment=lora augmentation=extra data.path=rows.csv
# Visual-O1, Table 7. Run it for each augmentation, then: evaluate strategies=[direct] adapter=[DIR,DIR,DIR]
augmentation: ambiguous
samples: 10000
lora:
  batch_size: 4
  accumulation: 4
  save_every: 50
