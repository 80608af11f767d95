# For 16 node(s) of 8 GPU(s) with 80 GB each.
model:
  hf-model: Qwen/Qwen3-VL-235B-A22B-Instruct
  max-pixels: 1310720  # 1,280 tokens an image
  freeze: [vision]
training:
  bf16: true
  num-workers: 6
  seq-length: 8192
  global-batch-size: 256
  train-epochs: 1
  lr: 5e-6
  lr-decay-style: cosine
  lr-warmup-fraction: 0.03
  recompute-granularity: full
layout:
  tensor-model-parallel-size: 2
  sequence-parallel: true
  expert-model-parallel-size: 16
  pipeline-model-parallel-size: 8
  decoder-last-pipeline-num-layers: 11
  use-distributed-optimizer: true
