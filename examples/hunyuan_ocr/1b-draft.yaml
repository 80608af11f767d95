# For 1 node(s) of 8 GPU(s) with 80 GB each. The data should be the target's own replies: megamm label --generate.
model:
  hf-model: tencent/HunyuanOCR
draft:
  draft-layers: 5
  draft-block-size: 16
  draft-anchors: 16
  draft-init: target
training:
  bf16: true
  num-workers: 6
  seq-length: 8192
  global-batch-size: 16
  train-epochs: 2
  lr: 1e-4
  lr-decay-style: cosine
  lr-warmup-fraction: 0.04
layout:
  use-distributed-optimizer: true
  overlap-grad-reduce: true
  overlap-param-gather: true
