# For 1 node(s) of 8 GPU(s) with 80 GB each.
model:
  hf-model: google/gemma-4-12B-it
training:
  bf16: true
  num-workers: 6
  seq-length: 8192
  global-batch-size: 16
  train-epochs: 1
  lr: 1e-5
  lr-decay-style: cosine
  lr-warmup-fraction: 0.03
  recompute-granularity: full
layout:
  use-torch-fsdp2: true
