# For 1 node(s) of 8 GPU(s) with 80 GB each. The data should be the target's own replies: megamm label --generate.
model:
  hf-model: Qwen/Qwen3-VL-8B-Instruct
  max-pixels: 1310720  # 1,280 tokens an image
draft:
  draft-layers: 5
  draft-block-size: 16
  draft-anchors: 512
training:
  bf16: true
  num-workers: 6
  seq-length: 8192
  global-batch-size: 16
  train-epochs: 6
  lr: 6e-4
  lr-decay-style: cosine
  lr-warmup-fraction: 0.04
  recompute-granularity: full  # A pack of short samples has up to 16 slots for each of its tokens.
layout:
  use-distributed-optimizer: true
  overlap-grad-reduce: true
  overlap-param-gather: true
