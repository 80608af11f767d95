# For 2 node(s) of 8 GPU(s) with 80 GB each.
model:
  hf-model: google/gemma-4-31B-it
  freeze: [vision]
training:
  bf16: true
  num-workers: 6
  seq-length: 8192
  global-batch-size: 32
  train-epochs: 1
  lr: 5e-6
  lr-decay-style: cosine
  lr-warmup-fraction: 0.03
  recompute-granularity: full
layout:
  use-torch-fsdp2: true
