# For 1 node(s) of 1 GPU(s) with 80 GB each. More GPUs are data parallel.
model:
  hf-model: Qwen/Qwen2.5-VL-7B-Instruct
  max-pixels: 1003520  # 1,280 tokens an image
lora:
  lora-rank: 16
  lora-alpha: 32
  lora-modules-to-save: [projector]
  component-lr: {projector: 1e-5}
training:
  bf16: true
  num-workers: 6
  seq-length: 8192
  global-batch-size: 8
  train-epochs: 1
  lr: 1e-4
  lr-decay-style: cosine
  lr-warmup-fraction: 0.03
