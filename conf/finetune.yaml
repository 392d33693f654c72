# python -m pipelines.finetune augmentation=noised steps=50
defaults:
  - answering
  - _self_
  - experiment: null # a preset with the settings of one of the papers' tables

augmentation: none # how the training samples are made: none, extra, ambiguous or noised
samples: 512 # how many samples an augmentation makes; the paper uses 10000
steps: null # the number of optimiser steps; by default one pass over the samples
lora:
  rank: 16 # the rank of the adapter's matrices
  alpha: 32 # the adapter is scaled by alpha / rank
  dropout: 0.05 # the dropout on the adapter's input
  learning_rate: 2e-4 # the peak learning rate
  batch_size: 1 # samples per forward pass
  accumulation: 4 # forward passes per optimiser step
  checkpointing: null # whether to recompute activations to save memory; by default only on a GPU
  save_every: 20 # steps between checkpoints; a stopped run resumes from the last one
