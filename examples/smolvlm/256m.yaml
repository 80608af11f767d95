# For 1 node(s) of 1 GPU(s) with 80 GB each.
model:
  hf-model: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze: [vision]
training:
  bf16: true
  seq-length: 8192
  global-batch-size: 8
  train-epochs: 1
  lr: 5e-5
  lr-decay-style: cosine
  lr-warmup-fraction: 0.03
