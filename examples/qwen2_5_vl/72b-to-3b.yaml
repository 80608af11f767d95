# For 1 node(s) of 8 GPU(s) with 80 GB each. The teacher takes about 38 GB of each.
model:
  hf-model: Qwen/Qwen2.5-VL-3B-Instruct
  max-pixels: 1003520  # 1,280 tokens an image
  freeze: [vision]
distillation:
  teacher-model: Qwen/Qwen2.5-VL-72B-Instruct
  kd-ratio: 0.8
training:
  bf16: true
  num-workers: 6
  seq-length: 8192
  global-batch-size: 16
  train-epochs: 1
  lr: 1e-5
  lr-decay-style: cosine
  lr-warmup-fraction: 0.03
layout:
  tensor-model-parallel-size: 4
  sequence-parallel: true
  use-distributed-optimizer: true
  overlap-grad-reduce: true
