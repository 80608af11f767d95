# For 8 node(s) of 8 GPU(s) with 80 GB each.
model:
  hf-model: meta-llama/Llama-4-Scout-17B-16E-Instruct
  freeze: [vision]
training:
  bf16: true
  num-workers: 6
  seq-length: 8192
  global-batch-size: 128
  train-epochs: 1
  lr: 5e-6
  lr-decay-style: cosine
  lr-warmup-fraction: 0.03
  recompute-granularity: full
layout:
  expert-model-parallel-size: 8
  pipeline-model-parallel-size: 4
  use-distributed-optimizer: true
