# python -m pipelines.finetune augmentation=noised steps=50
defaults:
  - answering
  - _self_
  - experiment: null # the settings of one of the papers' tables

augmentation: none # how the training samples are made: none, extra, ambiguous or noised
samples: 512 # how many an augmentation makes; the paper has 10000
steps: null # optimiser steps; by default one pass over the samples
lora:
  rank: 16 # of the adapter's matrices
  alpha: 32 # the adapter is scaled by alpha / rank
  dropout: 0.05 # on the adapter's input
  learning_rate: 2e-4 # at its peak
  batch_size: 1 # samples in a forward pass
  accumulation: 4 # forward passes in a step
  checkpointing: null # recompute activations to save memory; by default on a GPU
  save_every: 20 # steps between the checkpoints that a stopped run resumes from
