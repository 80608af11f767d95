# For 2 node(s) of 8 GPU(s) with 80 GB each.
model:
  hf-model: Qwen/Qwen3-VL-32B-Instruct
  max-pixels: 1310720  # 1,280 tokens an image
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
  tensor-model-parallel-size: 4
  sequence-parallel: true
  pipeline-model-parallel-size: 2
  use-distributed-optimizer: true
  overlap-grad-reduce: true
  overlap-param-gather: true
