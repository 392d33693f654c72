# python -m pipelines.finetune augmentation=noised steps=50
defaults:
  - answering
  - _self_
  - experiment: null

augmentation: none # or extra, ambiguous, noised
samples: 512 # how many an augmentation makes; the paper has 10000
steps: null # one pass over the samples
lora:
  rank: 16
  alpha: 32
  dropout: 0.05
  learning_rate: 2e-4
  batch_size: 1
  accumulation: 4
  checkpointing: null # on a GPU
  save_every: 20
